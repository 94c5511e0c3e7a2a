"""Pairs of answers: a generated task, and the words for a result."""
