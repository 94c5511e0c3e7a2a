"""Logs of episodes or of single decisions: reading and splitting them, and scoring a policy on them."""
