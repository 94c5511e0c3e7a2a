"""Processes, memory and devices."""
