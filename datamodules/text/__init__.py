"""Conversations, pairs and plain text."""

from .data import TextData

__all__ = ["TextData"]
