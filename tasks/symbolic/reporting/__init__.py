"""Showing a search's results."""
