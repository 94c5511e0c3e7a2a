"""Symbolic regression: safe expressions, their fit to a table, and the search for the best of them."""
