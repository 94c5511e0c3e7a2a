"""`report.html`: one page that needs no other file and runs no script."""

import base64
import io
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING

import jinja2

from litpolicy.lightning_modules.core.algorithm import Algorithm
from litpolicy.lightning_modules.language.evaluation.thumbnails import PICTURES_OF
from litpolicy.runtime.messages import number
from litpolicy.runtime.storage.formats import replacing
from litpolicy.runtime.storage.redaction import redacted
from litpolicy.runtime.types import Json
from litpolicy.tasks.outcome import Outcome

from .curves import curve_pictures
from .policy_section import PolicySection
from .summary import headline, remarks, score_table, setback

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def write_page(
    folder: Path, report: Json, module: Algorithm, command: str | None, policy: PolicySection | None
) -> None:
    """Write a run's page. The template escapes every value."""
    results = report["results"]
    record = module.record
    pictures = {name: _png(figure) for name, figure in module.figures.items()}
    pictures.update({file.stem: file.read_bytes() for file in sorted(folder.glob("export/*.png"))})
    monitor = module.default_monitor()[0].removeprefix("val/")
    # On a narrow screen only the first columns show. With baselines the splits are rows, and the test is next to those.
    splits = ("val", "test") if results.get("baselines") else ("test", "val")
    page = _template().render(
        report=report,
        title=report["config"].get("name") or report["algorithm"],
        setback=setback(results, module.data),
        headline=headline(results, module.data),
        table=score_table(results, splits, module.data),
        remarks=remarks(results, module.data),
        moved=redacted(record.details_of(Outcome.of(results).split).get("moved", {})),
        curves=curve_pictures(record.history, monitor, record.best_update, module.data.percent_metrics),
        pictures=pictures,
        policy=policy,
        account=module.data.account(),
        examples=redacted(record.examples.get("test") or record.examples.get("val") or []),
        pictures_of=PICTURES_OF,
        command=command,
    )
    with replacing(folder / "report.html") as scratch:
        scratch.write_text(page, "utf-8", errors="replace")


@cache
def _template() -> jinja2.Template:
    environment = jinja2.Environment(autoescape=True, trim_blocks=True, lstrip_blocks=True)
    environment.filters["number"] = number
    environment.filters["base64"] = lambda content: base64.b64encode(content).decode()
    return environment.from_string(Path(__file__).with_name("page.html.jinja").read_text("utf-8"))


def _png(figure: "Figure") -> bytes:
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png", dpi=130)
    return buffer.getvalue()
