"""Logs that are tables: the roles of their columns, and the reading of their cells."""
