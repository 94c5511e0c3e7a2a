"""Upgrade a stored file as it is opened. No other module knows an earlier format."""

import importlib
import pkgutil

from . import pending
from .formats import VERSIONS, check_version
from .types import Json


def upgrade(kind: str, content: Json, source: object) -> None:
    """Bring the content of a config, checkpoint, export or report to today's format, in place."""
    versioned = content.get("litpolicy", {}) if kind == "checkpoint" else content
    check_version(kind, versioned.get("format_version"), source)
    if versioned["format_version"] == 1:
        for module in pkgutil.iter_modules(pending.__path__):
            step = getattr(importlib.import_module(f"{pending.__name__}.{module.name}"), kind, None)
            if step is not None:
                step(content)
    versioned["format_version"] = VERSIONS[kind]
