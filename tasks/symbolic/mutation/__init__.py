"""Improving the best formulas by small changes, each of which is fitted and simplified."""
