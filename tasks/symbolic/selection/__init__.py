"""Choosing among fitted formulas."""
