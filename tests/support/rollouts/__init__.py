"""Environments, rewards that fail, and TRL's side of the comparisons."""
