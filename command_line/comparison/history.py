"""Read a run's curves without torch, and without reading a checkpoint's weights."""

import math
import pickle
import zipfile
from pathlib import Path

from .stored_run import StoredRun

Curves = dict[str, dict[int, float]]  # each metric's values by update, under a name such as val/loss


class _Inert:
    """Stands for every object of a checkpoint that is not a plain value, such as a tensor."""

    def __init__(self, *arguments: object) -> None:
        pass

    def __setstate__(self, state: object) -> None:
        pass

    def __setitem__(self, key: object, value: object) -> None:
        pass


class _PlainValues(pickle.Unpickler):
    """Reads dicts, lists, numbers and text. It imports and calls nothing that the file names."""

    def find_class(self, module: str, name: str) -> type:
        return _Inert

    def persistent_load(self, key: object) -> None:
        return None


def curves_of(run: StoredRun) -> Curves:
    """Read the curves from the last checkpoint, or else from TensorBoard's events, as far as the report goes."""
    curves: Curves = {}
    for name, update, value in _from_checkpoint(run.folder) or _from_events(run.folder):
        if math.isfinite(value) and update <= run.report["updates"] and name.startswith(("val/", "train/")):
            curves.setdefault(name, {})[update] = value
    return curves


def _from_checkpoint(folder: Path) -> list[tuple[str, int, float]]:
    try:
        with zipfile.ZipFile(folder / "checkpoints" / "last.ckpt") as archive:
            (member,) = (name for name in archive.namelist() if name.endswith("/data.pkl"))
            with archive.open(member) as file:
                history = _PlainValues(file).load()["litpolicy"]["record"]["history"]
    except Exception:  # a missing or damaged file, which unpickling may report as anything
        return []
    return [
        (f"{split}/{name}", update, value)
        for split, points in history.items()
        for update, metrics in points
        for name, value in metrics.items()
    ]


def _from_events(folder: Path) -> list[tuple[str, int, float]]:
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    events = EventAccumulator(str(folder), size_guidance={"scalars": 0}).Reload()
    return [(tag, event.step, event.value) for tag in events.Tags()["scalars"] for event in events.Scalars(tag)]
