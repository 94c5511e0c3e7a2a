"""Upgrade a stored file as it is opened. No other module knows an earlier format."""

import json
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from datetime import date
from pathlib import Path
from typing import Any

import numpy as np
import yaml

from litpolicy.errors import require
from litpolicy.runtime.seeds import derive_seed
from litpolicy.runtime.types import Array, Checkpoint, Json

from .formats import VERSIONS, check_version
from .redaction import redacted, remember_texts
from .secrets import NULLED, public_arguments, public_config, secret_keys

_CODE_KEYS = ("rewards", "tools", "environment_factory", "environment")
# Version 1's own keys whose value may hold text. Text under any other key is that of a user's subclass.
_TEXT_KEYS = (
    *_CODE_KEYS,
    *("action_type", "chat_template", "chat_template_kwargs", "columns", "critic", "database", "decimal"),
    *("encoding", "env_id", "features", "grammar", "ignore", "init_from", "inputs", "known_at_decision"),
    *("level_columns", "lora", "loss_type", "lr_decay", "model_name_or_path", "on_reward_error", "operators"),
    *("optimizer", "over_length", "path", "quantization", "ratio_level", "revision", "reward_normalisation"),
    *("scale_rewards", "schema_style", "stop_strings", "subset", "system_prompt", "target", "time_format"),
    *("trusted_columns",),
)


def upgrade(kind: str, content: Json, source: object) -> None:
    """Bring the content of a config, checkpoint, export or report to today's format, in place."""
    versioned = content.get("litpolicy", {}) if kind == "checkpoint" else content
    check_version(kind, versioned.get("format_version"), source)
    if versioned["format_version"] == 1:
        {"config": _config, "checkpoint": _checkpoint, "export": _export, "report": _report}[kind](content)
    versioned["format_version"] = VERSIONS[kind]


# From version 1 to version 2


def _config(config: Json) -> None:
    config.setdefault("split_version", 1)
    model, data = (_init_args(config.get(section)) for section in ("model", "data"))
    _write_out_settings(model, data)
    stopping = config.get("early_stopping") or {}
    if "restart_drawdown" in data and stopping.get("monitor", "") is None:
        stopping.update(monitor="val/log_return", mode=None)
    if str(stopping.get("monitor")).endswith(("drawdown", "fees")):  # were minimised, whichever task logged them
        stopping["mode"] = stopping.get("mode") or "min"
    if "rewards" in model:
        model["rewards"] = _with_public_paths(model["rewards"])
    # Of rewards, tools and environments only the given arguments are stored, so a null among them was a secret.
    entries = tuple(f"model.init_args.{key}." for key in _CODE_KEYS)
    nulled = [place for place, value in secret_keys(config) if value is None and place.startswith(entries)]
    if nulled:
        config[NULLED] = nulled


def _checkpoint(checkpoint: Checkpoint) -> None:
    stored = checkpoint["litpolicy"]
    stored.setdefault("readers_version", 1)
    stored.setdefault("validation_due", False)
    stored.setdefault("skips_in_a_row", 0)
    stored.setdefault("train_means", {"names": [], "totals": []})
    for name in {"hyper_parameters", "datamodule_hyper_parameters"} & checkpoint.keys():
        _remember_arguments(checkpoint[name])
        checkpoint[name] = public_arguments(checkpoint[name], _TEXT_KEYS)
    stored["record"] = redacted(stored["record"])
    model, data = (checkpoint.get(name, {}) for name in ("hyper_parameters", "datamodule_hyper_parameters"))
    _write_out_settings(model, data)
    if "starting_weights" in stored or "model_name_or_path" in model:
        seed = (stored["shape"] or {}).get("seed")
        stage = _stage(stored["algorithm"], model, "", data, seed, ["."])
        stored.update(split_version=1, rounds_adapters_base=False, rounds_experts=False, unrecorded_stage=vars(stage))
        _write_out_layers(stored.get("fixed_settings") or {})
        stored.setdefault("starting_name", model.get("model_name_or_path"))
        stored.setdefault("hub_commits", {})
        stored.setdefault("date", date.today().isoformat())
        stored.setdefault("health", [])
        stored["prompting"] = {"system_prompt": data.get("system_prompt")}
    if "iql" in checkpoint:
        checkpoint["iql"].update(is_withheld=False, trained_rows={"earlier": {}, "own": {}})
        checkpoint["iql"]["rewards"].setdefault("range", 0.0)
        stored["record"]["examples"] = {}  # they were raw observations, for a table that reports no longer have
    for state in checkpoint.values():
        _data_state(state)


def _export(export: Json) -> None:
    if "layer_sizes" in export:  # an offline policy, whose actions were at first always discrete
        export.update({"action_low": None, "action_high": None, "masked": False, "data": {}} | export)
        export.update(has_values=False, action_parts=None, history_length=1, unlogged_actions=None)
    if "quantization" in export:
        export["rounds_experts"] = False
    _data_state(export.get("data"))


def upgrade_generation_config(settings: Json, export: Json | None) -> None:
    """Take out the limit of a run's answers, which an export without its own `max_new_tokens` kept there."""
    if export is not None and "max_new_tokens" not in export:
        settings.pop("max_new_tokens", None)


def _report(report: Json) -> None:
    """Hide the text arguments of users' classes, and any key that a warning repeats. Say which metrics are shares."""
    if isinstance(report.get("config"), dict):
        model = report["config"].get("model", {})
        _remember_arguments(model.get("init_args", model))
        report["config"] = public_config(report["config"], _TEXT_KEYS)
        report["warnings"] = redacted(report.get("warnings", []))
    is_market = isinstance(report.get("dataset"), dict) and "markets" in report["dataset"]
    report["percent_metrics"] = ["total_return", "max_drawdown", "hit_rate", "fees"] if is_market else []


def _with_public_paths(entry: object) -> object:
    """Name a ready-made reward by its public path, where a config reached it through the module that defined it."""
    if isinstance(entry, list):
        return [_with_public_paths(one) for one in entry]
    if isinstance(entry, dict) and "class_path" in entry:
        return entry | {"class_path": _with_public_paths(entry["class_path"])}
    if isinstance(entry, str):
        return entry.replace("litpolicy.tasks.rewards.models.", "litpolicy.tasks.rewards.")
    return entry


def _init_args(section: object) -> Json:
    return (section.get("init_args") if isinstance(section, dict) else None) or {}


def _write_out_settings(model: Json, data: Json) -> None:
    """State what version 1 did where it had no key. A class is told by its keys, so that subclasses count too."""
    if {"expectile", "max_weight", "policy_update_freq"} <= set(model):  # IQL
        model.setdefault("sparsity", None)
        model.setdefault("plain", True)
    _write_out_layers(model)
    old: Json = {}
    if {"restart_drawdown", "planted_edge"} <= set(data):  # MarketData
        old = {"all_actions": False, "show_costs": False, "evidence_level": None}
    elif "estimate_gamma" in data:  # TransitionData
        old = {"exact_categories": True, "trust_columns": True, "done_means": "terminal"}
        data["columns"] = {"id": None, **(data.get("columns") or {})}
        if data.get("action_type", "auto") == "auto":  # several columns of whole numbers were continuous
            data["action_type"] = "no_parts"
    elif "nguyen" in data:  # SymbolicData
        old = {"keep_totals": True, "errors": None}
    for key, value in old.items():
        data.setdefault(key, value)


def _write_out_layers(model: Json) -> None:
    """State the layers that LoRA adapted by default, which differ from today's in a mixture of experts."""
    if isinstance(model.get("lora"), dict):
        model["lora"] = {"target_modules": "all-linear"} | model["lora"]


def _data_state(state: object) -> None:
    """State how a DataModule read its tables, where its stored state does not say."""
    if not isinstance(state, dict):
        return
    schema = state.get("schema")
    if isinstance(schema, dict) and "max_gap" in schema and schema.get("closures") is None:
        # The first release took every long pause of a market for a gap, and `65.825` for a decimal in any file.
        schema.update(closures=[], decimal=".")
    columns = state.get("raw_columns")
    for column in columns if isinstance(columns, list) else ():
        if "categories" in column:
            column.update(exact=True, spellings={})


def _remember_arguments(value: object) -> None:
    """Remember the texts that each class within some settings was given, so that they are hidden."""
    if isinstance(value, dict) and "class_path" in value:
        remember_texts(value.get("init_args"))
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            _remember_arguments(item)


# Version 1 kept no record of the prompts that a model was trained on.


@dataclass(frozen=True)
class UnrecordedStage:
    """What it takes to read and split a stored run's data again.

    Attributes:
        folders: Where its relative paths may have been meant from, the likeliest first.
        rows: How many rows it read, if that is known.
    """

    data_class: str
    arguments: Json
    reading: Any
    folders: list[str]
    rows: int | None = None
    split_version: int = 1


def stages_behind(export: Path) -> list[UnrecordedStage]:
    """List the stages behind an export of version 1, by its report and those of the exports that it started from."""
    stages: list[UnrecordedStage] = []
    seen = set()
    while export not in seen:
        seen.add(export)
        report = _read(export / "train_report.json", json.loads)
        config = report.get("config", {})
        if report.get("format_version") != 1 or "class_path" not in config.get("data", {}):
            break
        started_in = _read(export.parent / "config.yaml", yaml.safe_load).get("working_folder")
        project = [str(folder) for folder in export.parents[3:4] if export.parent.name.startswith("version_")]
        folders = [folder for folder in (*project, started_in, ".") if folder]
        model, data = config["model"].get("init_args", {}), config["data"].get("init_args", {})
        name = config["data"]["class_path"].removeprefix("litpolicy.datamodules.")
        seed = config.get("seed_everything")
        stages.append(_stage(report["algorithm"], model, name, data, seed, folders, report["dataset"].get("rows")))
        starts = (Path(folder, str(model.get("model_name_or_path"))).resolve() for folder in folders)
        export = next(filter(Path.is_dir, starts), export)
    return stages


def _stage(
    algorithm: str, model: Json, name: str, data: Json, seed: int | None, folders: list[str], rows: int | None = None
) -> UnrecordedStage:
    reading = "starts" if model.get("environment") or model.get("environment_factory") else "rows"
    if algorithm in ("DPO", "RewardModel"):
        reading = "pairs"
    arguments = {key: value for key, value in data.items() if not key.startswith("_")}  # those are Lightning's
    if data.get("seed") is None and not {"database", "nguyen"} & data.keys():
        arguments["seed"] = seed
    return UnrecordedStage(name, arguments, reading, folders, rows)


def _read(file: Path, parse: Callable[[str], Any]) -> Json:
    try:
        return dict(parse(file.read_text("utf-8")))
    except (OSError, ValueError, TypeError, yaml.YAMLError):
        return {}


# Version 1 split text rows by a shuffle of the whole file, with the run's seed.

_TRAIN, _VAL, _TEST, _UNSTATED = 0, 1, 2, -1


@dataclass(frozen=True)
class FirstSplits:
    """The rule that runs of version 1 are split by."""

    seed: int
    reading: str
    has_several_sources: bool

    def order(self, passes: Array) -> Array:
        """Shuffle the rows that have no problem."""
        return np.random.default_rng(derive_seed(self.seed, "rows")).permutation(np.flatnonzero(passes))

    def groups(self, own: Array, examples: Iterable[Json | None], digest: Callable[[str], int]) -> Array:
        """Return each row's group: the one that its task gives it, or else a hash of its prompt as it is written."""
        groups = own.copy()
        for row, example in enumerate(examples):
            if example is not None and (not own[row] or example["prompt"] is None):
                groups[row] = digest(json.dumps(self._group(example), default=str))
        return groups

    def _group(self, example: Json) -> object:
        if self.reading == "starts":
            return example["columns"]
        asked = example["completion"] if example["prompt"] is None else example["prompt"]
        turns = asked if isinstance(asked, list) else [{"role": "user", "content": asked or ""}]
        said = [turn["content"] for turn in turns if turn["role"] != "system"]
        if self.reading in ("pairs", "answers"):
            return [" ".join(text.split()) for text in said]
        return said if self.has_several_sources else asked

    def splits(
        self,
        groups: Array,
        stated: Array,
        sources: Array,
        fractions: dict[str, float],
        assign: Callable[[Array, Array, dict[str, float], int], Array],
    ) -> Array:
        """Choose each row's split by `assign`, the rule for tables, so that each source has its share of each split.

        A group that several sources share goes where one of them has it held out, or else where the smallest puts it.
        """
        seed = derive_seed(self.seed, "splits")
        numbers, sizes = np.unique(sources, return_counts=True)
        if len(numbers) == 1:
            return assign(groups, stated, fractions, seed)
        is_free = stated <= _TRAIN
        splits = np.where(is_free, _UNSTATED, stated)

        def share_with_others(is_mine: Array) -> None:
            for index in (_TEST, _VAL, _TRAIN):
                is_shared = np.isin(groups, groups[is_mine & (splits == index)])
                splits[is_shared & ~is_mine & (splits == _UNSTATED)] = index

        for source in numbers:
            share_with_others(sources == source)
        for source in numbers[np.argsort(sizes, kind="stable")]:
            is_mine = sources == source
            is_open = is_mine & (splits == _UNSTATED)
            if not is_open.any():
                continue
            remaining = dict.fromkeys(fractions, 0.0)
            for name, index in (("val", _VAL), ("test", _TEST)):
                if index not in stated[is_mine]:
                    wanted = fractions[name] * (is_mine & is_free).sum() - (splits[is_mine] == index).sum()
                    remaining[name] = max(0.0, wanted / is_open.sum())
            splits[is_open] = assign(groups[is_open], stated[is_open], remaining, seed)
            share_with_others(is_mine)
        return splits


def stored_split_rule(data: Any, version: int, reading: str) -> FirstSplits | None:
    """Return the rule that a `split_version` stands for in a text DataModule, or None for today's."""
    require(1 <= version <= VERSIONS["splits"], f"split_version must be from 1 to {VERSIONS['splits']}.")
    if version == VERSIONS["splits"]:
        return None
    ignored_the_runs_seed = any(kind.__name__ in ("SQLData", "SymbolicData") for kind in type(data).__mro__)
    return FirstSplits(data.split_seed if ignored_the_runs_seed else data.seed, reading, len(data.sources) > 1)
