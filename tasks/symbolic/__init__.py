"""Symbolic regression: safe expressions, their fit to a table, and the Nguyen problems."""
