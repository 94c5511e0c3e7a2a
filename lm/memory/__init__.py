"""Fit a model into memory: estimates, the plan, and shards."""
