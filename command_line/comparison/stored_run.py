"""Find finished runs, and read their settings and results from their reports."""

import json
import re
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

import yaml

from litpolicy.errors import UsageError, listing, require, without_credentials
from litpolicy.runtime.storage.migrations import upgrade
from litpolicy.runtime.storage.redaction import HIDDEN
from litpolicy.runtime.types import Json, Metrics

REPORT = "train_report.json"
SEEDS = ("seed_everything", "data.seed")
BOOKKEEPING = ("name", "format_version", "trainer.default_root_dir")  # these change no result


@dataclass(frozen=True)
class StoredRun:
    """A finished run: its folder, as the user named it, and its report.

    Attributes:
        variants: The values that the compared runs' reports hide, by key. They are numbered, and never shown.
    """

    folder: Path
    report: Json
    variants: dict[str, list[str]] = field(repr=False)

    @cached_property
    def settings(self) -> dict[str, str]:
        """Each setting as text, under the name of its flag. Runs whose hidden text differs get different numbers."""
        flat = {"model": self.report["algorithm"], **_flat(self.report["config"])}
        flat["processes"] = self.report.get("processes")
        settings = {key: without_credentials(_as_text(value)) for key, value in flat.items() if key not in BOOKKEEPING}
        written = self._written_settings() if any(HIDDEN in text for text in settings.values()) else {}
        for key in (key for key in written if HIDDEN in settings.get(key, "")):
            variants = self.variants.setdefault(key, [])
            variants.append(_as_text(written[key]))
            settings[key] += f" (text {list(dict.fromkeys(variants)).index(variants[-1]) + 1})"
        return settings

    def _written_settings(self) -> Json:
        """Read config.yaml, which only the run's owner can."""
        try:
            return _flat(dict(yaml.safe_load((self.folder / "config.yaml").read_bytes())))
        except (OSError, ValueError, TypeError, yaml.YAMLError):
            return {}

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


def _flat(config: Json) -> Json:
    flat: Json = {}
    for section, content in config.items():
        if not isinstance(content, dict):
            flat[section] = content
            continue
        if "class_path" in content:
            flat[section] = re.sub(r"^litpolicy\.[\w.]+\.", "", content["class_path"])
            content = content.get("init_args", {})
        flat.update({f"{section}.{key}": value for key, value in content.items()})
    return flat


def _as_text(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value, sort_keys=True, ensure_ascii=False, default=str)


def find_runs(names: list[str]) -> tuple[list[StoredRun], list[str]]:
    """Read the runs that the names lead to. Also returns a notice for each thing that was passed over."""
    runs: dict[Path, StoredRun] = {}
    variants: dict[str, list[str]] = {}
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
                runs[folder.resolve()] = StoredRun(folder, _read(folder), variants)
    return list(runs.values()), notices


def _read(folder: Path) -> Json:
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
    return report
