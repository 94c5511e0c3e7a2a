"""Work that every job pays for and few tests judge, which the tests and their forked processes leave out."""

import os

from matplotlib.figure import Figure

SETTING = "LITPOLICY_TEST_SHORTCUTS"
_DRAW = Figure.draw


def take(monkeypatch, plots=False):
    """Do not wait for the disk. Without `plots`, every figure is still built and saved, but as a blank picture."""
    monkeypatch.setenv(SETTING, "plots" if plots else "blank")
    monkeypatch.setattr(os, "fsync", lambda handle: None)
    monkeypatch.setattr(Figure, "draw", _DRAW if plots else lambda figure, renderer: None)
