"""Attention over prefix trees, and for decoding."""
