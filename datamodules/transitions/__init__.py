"""Logs of decisions."""

from .data import TransitionData

__all__ = ["TransitionData"]
