"""The commands' names and their short help. Nothing here imports a library, so the answer comes at once."""

import difflib
import textwrap

from litpolicy.errors import UsageError, brief

ABOUT = "Train a policy from demonstrations, rewards or logged decisions."
HELP_FLAGS = ("-h", "--help")
HELP_ALL = "--help_all"
CONFIG_COMMANDS = {
    "preview": "Show what will be trained, without loading weights.",
    "fit": "Train, keep the best weights, test them once and export them.",
    "validate": "Score a run's best weights on the validation split.",
    "test": "Score a run's best weights on the test split.",
    "predict": "Write a run's answer for each row of data.path.",
    "chat": "Talk to a run's language model in the terminal.",
    "export": "Write any checkpoint as a model, an adapter or a policy, without training.",
}
COMMANDS = CONFIG_COMMANDS | {"compare": "Show the settings that differ between runs, and their results."}
OTHER_NAMES = {"train": "fit", "eval": "test", "evaluate": "test", "generate": "predict", "diff": "compare"}
EXAMPLES = """examples:
  litpolicy fit --config iql.yaml                        train on generated data
  litpolicy fit --config iql.yaml --data.path bars.csv   train on your own table
  litpolicy fit --config positions.yaml --data.path bars.csv --data.cost_bps 5
  litpolicy fit --config iql_logs.yaml --data.path log.h5 --data.env_id Pendulum-v1
  litpolicy preview --config sft.yaml --data TextData --data.path chat.jsonl
  litpolicy fit --config sft.yaml --data TextData --data.path chat.jsonl
  litpolicy fit --config grpo.yaml --data TextData --data.path prompts.jsonl --model.rewards mine.py:reward
  litpolicy fit --config dpo.yaml --data.path pairs.jsonl
  litpolicy fit --config kto.yaml --data.path thumbs.jsonl
  litpolicy fit --config iql.yaml --ckpt_path last       continue the newest run, or start one
  litpolicy validate --config RUN/config.yaml --ckpt_path last
  litpolicy test --config RUN/config.yaml --data.path test.jsonl --output scores.jsonl
  litpolicy predict --config RUN/config.yaml --data.path new.csv --output actions.csv
  litpolicy predict --config RUN/config.yaml --data.path prompts.jsonl --samples 8
  litpolicy chat --config RUN/config.yaml
  litpolicy export --config RUN/config.yaml --ckpt_path last --output policy
  litpolicy compare runs/sft/version_0 runs/sft/version_1 --output comparison.html
"""

_CONFIG = {"--config FILE": "A shipped config, your own, or RUN/config.yaml. A later one overrides."}
_WEIGHTS = {"--ckpt_path best|last|FILE": "The weights. Unset: the best of the run whose config.yaml is given."}
_DATA = {"--data NAME, --data.path FILE": "The class that reads the data, and the data."}
_SCORING = _CONFIG | _WEIGHTS | _DATA | {"--output FILE": "One line for each scored row: .jsonl, .csv or .parquet."}
_OPTIONS = {
    "preview": _CONFIG | _DATA | {"--rows [0,7]": "The rows to show, counted from 0 in the file."},
    "fit": {
        **_CONFIG,
        **_DATA,
        "--name NAME": "The run's name. Unset: the config file's.",
        "--ckpt_path last|FILE": "Continue the newest run of this name, or a checkpoint.",
        "--seed_everything N": "The run's seed.",
        "--export.repo_id OWNER/NAME": "Upload the export to the Hub.",
    },
    "validate": _SCORING,
    "test": _SCORING,
    "predict": {
        **_CONFIG,
        **_WEIGHTS,
        **_DATA,
        "--output FILE": "Where to write: .jsonl, .csv or .parquet.",
        "--samples N": "Write N sampled answers for each row, in place of the greedy one.",
        "--temperature T": "That of the samples. Unset: the run's own, or else 1.",
    },
    "chat": {
        **_CONFIG,
        **_WEIGHTS,
        "--temperature T": "Sample the answers. Unset: they are greedy.",
        "--data.system_prompt TEXT": "Another system prompt than the run's.",
        "--model.max_new_tokens N": "The most tokens in an answer.",
    },
    "export": {
        **_CONFIG,
        **_WEIGHTS,
        "--output FOLDER": "Where to write: a new or empty folder.",
        "--export.merge_lora true": "Write merged weights, not the adapter.",
        "--export.dtype bfloat16": "Write a language model at half the size. Also float16.",
    },
    "compare": {
        "RUN": "A run's folder, or the folder of all versions of a name. Runs that differ only in seed are pooled.",
        "--output FILE.html": "Also write a page with the runs' curves.",
    },
}
_MORE_KEYS = {
    HELP_ALL: "Every key and class.",
    "--model.help IQL": "The keys of an algorithm.",
    "--data.help MarketData": "The keys of a data set.",
    "--print_config": "The settings, once the configs and flags are applied.",
}


def short_help(arguments: list[str]) -> str | None:
    """Return the help that the arguments ask for, if they ask for it. An unknown command is refused."""
    if arguments[:1] == ["help"]:
        arguments = [*arguments[1:], "--help"]
    command = arguments[0] if arguments else "--help"
    if command in HELP_FLAGS:
        return _overview()
    if command not in COMMANDS and not command.startswith("-"):
        raise UsageError(f"There is no command '{brief(command, 40)}'. {_hint(command.lower())}")
    if command in COMMANDS and any(flag in arguments for flag in HELP_FLAGS):
        return _help_of(command)
    return None


def _hint(word: str) -> str:
    nearest = difflib.get_close_matches(OTHER_NAMES.get(word, word), COMMANDS, 1)
    return f"Did you mean {nearest[0]}?" if nearest else f"The commands are: {', '.join(COMMANDS)}."


def _overview() -> str:
    parts = ["usage: litpolicy COMMAND [options]", ABOUT, _section("commands", COMMANDS), EXAMPLES.rstrip()]
    parts.append(f"`litpolicy COMMAND --help` lists its options, and `litpolicy fit {HELP_ALL}` every key.")
    return "\n\n".join(parts)


def _help_of(command: str) -> str:
    takes = "--config FILE" if command in CONFIG_COMMANDS else "RUN [RUN ...]"
    parts = [f"usage: litpolicy {command} {takes} [options]", COMMANDS[command], _section("options", _OPTIONS[command])]
    if command in CONFIG_COMMANDS:
        parts.append(_section("every key of a config is a flag too, as in --model.lr 1e-3", _MORE_KEYS))
    examples = [line for line in EXAMPLES.splitlines() if line.startswith(f"  litpolicy {command} ")]
    return "\n\n".join([*parts, "\n".join(["examples:", *examples])])


def _section(title: str, entries: dict[str, str]) -> str:
    width = max(map(len, entries)) + 4
    lines = [
        textwrap.fill(text, 110, initial_indent=f"  {name}".ljust(width), subsequent_indent=" " * width)
        for name, text in entries.items()
    ]
    return "\n".join([f"{title}:", *lines])
