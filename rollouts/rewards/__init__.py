"""Rewards in TRL's signature: finding them, calling them, and ranking their failures."""
