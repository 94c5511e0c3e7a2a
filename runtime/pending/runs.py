"""Format 1 stored the text arguments of users' classes everywhere, and did not list the secrets that it nulled."""

from litpolicy.runtime.redaction import redacted, remember_texts
from litpolicy.runtime.secrets import NULLED, public_arguments, public_config, secret_keys
from litpolicy.runtime.types import Json

CODE_KEYS = ("rewards", "tools", "environment_factory", "environment")
# Format 1's own keys whose value may hold text. Text under any other key is that of a user's subclass.
TEXT_KEYS = (
    *CODE_KEYS,
    *("action_type", "chat_template", "chat_template_kwargs", "columns", "critic", "database", "decimal"),
    *("encoding", "env_id", "features", "grammar", "ignore", "init_from", "inputs", "known_at_decision"),
    *("level_columns", "lora", "loss_type", "lr_decay", "model_name_or_path", "on_reward_error", "operators"),
    *("optimizer", "over_length", "path", "quantization", "ratio_level", "revision", "reward_normalisation"),
    *("scale_rewards", "schema_style", "stop_strings", "subset", "system_prompt", "target", "time_format"),
    *("trusted_columns",),
)


def config(content: Json) -> None:
    """List the nulled secrets of rewards, tools and environments. Only the arguments that were given are stored."""
    entries = tuple(f"model.init_args.{key}." for key in CODE_KEYS)
    nulled = [place for place, value in secret_keys(content) if value is None and place.startswith(entries)]
    if nulled:
        content[NULLED] = nulled


def checkpoint(content: Json) -> None:
    """Hide the text arguments, and any key among them that the record repeats."""
    for name in {"hyper_parameters", "datamodule_hyper_parameters"} & content.keys():
        _remember(content[name])
        content[name] = public_arguments(content[name], TEXT_KEYS)
    content["litpolicy"]["record"] = redacted(content["litpolicy"]["record"])


def report(content: Json) -> None:
    """Hide the text arguments, and any key among them that a warning repeats."""
    if isinstance(content.get("config"), dict):
        model = content["config"].get("model", {})
        _remember(model.get("init_args", model))
        content["config"] = public_config(content["config"], TEXT_KEYS)
        content["warnings"] = redacted(content.get("warnings", []))


def _remember(value: object) -> None:
    """Remember the arguments of each class within some settings."""
    if isinstance(value, dict) and "class_path" in value:
        remember_texts(value.get("init_args"))
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            _remember(item)
