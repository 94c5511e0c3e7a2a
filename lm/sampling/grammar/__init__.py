"""Answers held to a grammar: which tokens may come next, in sampling and in training."""
