"""`report.html`: one page that needs no other file and runs no script."""

import base64
import io
import math
from functools import cache
from pathlib import Path
from typing import Any

import jinja2

from litpolicy.lightning_modules.core.algorithm import Algorithm
from litpolicy.runtime.formats import replacing

from .headline import headline, number
from .summary import score_table

WIDTH = 300  # of a curve's plot
HEIGHT = 110
PAD = 5
LAST = ("lr", "grad_norm", "seconds/")


def write_page(folder: Path, report: dict[str, Any], module: Algorithm, command: str | None) -> None:
    """Every value is escaped by the template."""
    results = report["results"]
    record = module.record
    pictures = {name: _png(figure) for name, figure in module.figures.items()}
    pictures |= {file.stem: file.read_bytes() for file in sorted(folder.glob("export/*.png"))}
    page = _template().render(
        report=report,
        title=report["config"].get("name") or report["algorithm"],
        headline=headline(results),
        table=score_table(results, ("val", "test")),
        curves=_curves(record.history, module.default_monitor()[0].removeprefix("val/"), record.best_update),
        pictures={name: base64.b64encode(content).decode() for name, content in pictures.items()},
        examples=record.examples.get("test") or record.examples.get("val") or [],
        command=command,
        size=(WIDTH, HEIGHT),
    )
    with replacing(folder / "report.html") as scratch:
        scratch.write_text(page, "utf-8", errors="replace")


@cache
def _template() -> jinja2.Template:
    environment = jinja2.Environment(autoescape=True, trim_blocks=True, lstrip_blocks=True)
    environment.filters["number"] = number
    return environment.from_string(Path(__file__).with_name("page.html.jinja").read_text("utf-8"))


def _png(figure: Any) -> bytes:
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png", dpi=130)
    return buffer.getvalue()


def _curves(
    history: dict[str, list[tuple[int, dict[str, float]]]], first: str, best: int | None
) -> list[dict[str, Any]]:
    """One plot for each metric that moved, with training and validation together."""
    series: dict[str, dict[str, list[tuple[int, float]]]] = {first: {}}
    for split in ("val", "train"):
        for update, metrics in history.get(split, ()):
            for name, value in metrics.items():
                if math.isfinite(value):
                    series.setdefault(name, {}).setdefault(split, []).append((update, value))
    end = max((points[-1][0] for points in history.values() if points), default=0) or 1
    curves = []
    for name in sorted(series, key=lambda name: name.startswith(LAST)):
        values = [value for points in series[name].values() for _, value in points]
        if not values or ((low := min(values)) == (high := max(values)) and name != first):
            continue
        lines = {
            split: [(_at(x, 0, end, WIDTH), HEIGHT - _at(y, low, high, HEIGHT)) for x, y in points]
            for split, points in sorted(series[name].items())
        }
        kept = best and _at(best, 0, end, WIDTH)
        curves.append({"name": name, "low": low, "high": high, "end": end, "lines": lines, "kept": kept})
    return curves


def _at(value: float, low: float, high: float, size: int) -> float:
    return round(PAD + (size - 2 * PAD) * ((value - low) / (high - low) if high > low else 0.5), 1)
