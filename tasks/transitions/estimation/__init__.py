"""Estimate a policy's return from a log alone."""
