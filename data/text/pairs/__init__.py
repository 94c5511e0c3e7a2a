"""Rows that compare answers to one prompt."""
