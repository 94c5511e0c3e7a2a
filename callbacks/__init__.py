"""What happens around training, for every algorithm."""

from .checkpoints import Checkpoints
from .early_stopping import EarlyStopping
from .export import Export
from .loggers.trackio import TrackioLogger
from .predictions import Predictions
from .report import Report

__all__ = ["Checkpoints", "EarlyStopping", "Export", "Predictions", "Report", "TrackioLogger"]
