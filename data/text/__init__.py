"""Rows of text, from their layouts to their tokens."""
