"""Loggers for TensorBoard and Trackio."""
