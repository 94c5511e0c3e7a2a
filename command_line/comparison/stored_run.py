"""Find finished runs, and read their settings and results from their reports."""

import json
import re
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from litpolicy.errors import UsageError, listing, require
from litpolicy.runtime.formats import without_secrets
from litpolicy.runtime.migrations import upgrade
from litpolicy.runtime.types import Json, Metrics

REPORT = "train_report.json"
SEEDS = ("seed_everything", "data.seed")
BOOKKEEPING = ("name", "format_version", "trainer.default_root_dir")  # these change no result
_CREDENTIALS = re.compile(r"(?<=://)[^/\s\"]+(?=@)|\bhf_[A-Za-z0-9]{30,}")
_QUERY = re.compile(r"(://[^\s\"?]+\?)[^\s\"]+")


@dataclass(frozen=True)
class StoredRun:
    """A finished run: its folder, as the user named it, and its report."""

    folder: Path
    report: Json

    @cached_property
    def settings(self) -> dict[str, str]:
        """Each setting as text, under the name of its flag, and without secrets."""
        flat: Json = {"model": self.report["algorithm"]}
        for section, content in without_secrets(self.report["config"]).items():
            if not isinstance(content, dict):
                flat[section] = content
                continue
            if "class_path" in content:
                flat[section] = re.sub(r"^litpolicy\.[\w.]+\.", "", content["class_path"])
                content = content.get("init_args", {})
            flat.update({f"{section}.{key}": value for key, value in content.items()})
        flat["processes"] = self.report.get("processes")
        return {key: _as_text(value) for key, value in flat.items() if key not in BOOKKEEPING}

    @property
    def seed(self) -> str:
        """The run's seed, with that of its data if it has its own. Empty for a run from Python that records none."""
        return "/".join(self.settings[key] for key in SEEDS if self.settings.get(key, "null") != "null")

    def numbers(self, *path: str) -> Metrics:
        """Return the numbers under some keys of the report's results. What a run lacks is empty."""
        found = self.report["results"]
        for key in path:
            found = found.get(key) or {}
        return {name: value for name, value in found.items() if isinstance(value, int | float)}


def _as_text(value: object) -> str:
    text = value if isinstance(value, str) else json.dumps(value, sort_keys=True, ensure_ascii=False)
    return _QUERY.sub(r"\1…", _CREDENTIALS.sub("…", text))


def find_runs(names: list[str]) -> tuple[list[StoredRun], list[str]]:
    """Read the runs that the names lead to. Also returns a notice for each thing that was passed over."""
    runs: dict[Path, StoredRun] = {}
    notices = []
    for name in names:
        path = Path(name).expanduser()
        require(path.exists(), f"The run {name} does not exist.")
        if path.is_file() and path.name in ("config.yaml", REPORT, "report.html"):
            path = path.parent
        versions = sorted(path.glob("version_*/"), key=lambda folder: (len(folder.name), folder.name))
        finished = [folder for folder in versions if (folder / REPORT).is_file()]
        unfinished = [folder.name for folder in versions if folder not in finished]
        if finished and unfinished:
            notices.append(f"Left out of {name}, because they have not finished: {listing(unfinished)}.")
        for folder in finished or versions or [path]:
            if folder.resolve() in runs:
                notices.append(f"{folder} is named twice, and counted once.")
            else:
                runs[folder.resolve()] = _read(folder)
    return list(runs.values()), notices


def _read(folder: Path) -> StoredRun:
    file = folder / REPORT
    if not file.is_file():
        is_a_run = folder.name.startswith("version_") or (folder / "config.yaml").is_file()
        require(is_a_run, f"{folder} is not a run. Name a folder such as runs/NAME/version_0, or runs/NAME.")
        raise UsageError(f"{folder} has not finished. Wait for it, or continue it with fit --ckpt_path last.")
    try:
        report = dict(json.loads(file.read_text("utf-8")))
    except (OSError, ValueError, TypeError) as error:
        raise UsageError(f"{file} cannot be read as a report.") from error
    upgrade("report", report, file)
    fields = {"algorithm": str, "updates": int, "config": dict, "dataset": dict, "results": dict}
    lacking = [name for name, kind in fields.items() if not isinstance(report.get(name), kind)]
    require(not lacking, f"{file} is damaged: it lacks {listing(lacking)}.")
    return StoredRun(folder, report)
