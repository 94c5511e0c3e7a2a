"""Answers outside training: for the rows of `predict`, and for the prompts of `generate` and `chat`."""
