"""Upgrades that are to be folded into `migrations.py`."""
