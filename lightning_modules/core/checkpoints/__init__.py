"""Checkpoint files, whole or in shards, and resuming from them."""
