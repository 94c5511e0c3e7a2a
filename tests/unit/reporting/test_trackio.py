"""The Space that Trackio's logger opens."""

import sys
from types import SimpleNamespace

import pytest

from litpolicy.callbacks import TrackioLogger
from litpolicy.errors import UsageError


def test_trackios_space_is_private_unless_asked(hub, monkeypatch):
    opened = []
    run = SimpleNamespace(log=lambda *arguments: None)
    trackio = SimpleNamespace(init=lambda *arguments, **options: opened.append(options) or run, __spec__=True)
    monkeypatch.setitem(sys.modules, "trackio", trackio)
    hub.add("tester/public", {})
    for logger in (TrackioLogger(space_id="tester/new"), TrackioLogger(space_id="tester/public", private=False)):
        logger.log_hyperparams({})
        logger.log_metrics({"loss": 1.0}, 1)
    assert [options["private"] for options in opened] == [True, False]
    with pytest.raises(UsageError, match="tester/public exists and is public"):
        TrackioLogger(space_id="public").log_hyperparams({})
