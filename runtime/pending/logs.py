"""Keep the way in which a run of format 1 read its log or its table of points."""

from litpolicy.runtime.types import Json


def config(content: Json) -> None:
    """Write out the settings of the data."""
    _data_arguments((content.get("data") or {}).get("init_args") or {})


def checkpoint(content: Json) -> None:
    """Do the same for the data's arguments, and keep the spellings of its categories apart."""
    _data_arguments(content.get("datamodule_hyper_parameters") or {})
    for state in content.values():
        _exact_categories(state)


def export(content: Json) -> None:
    """Keep the spellings of a policy's categories apart."""
    _exact_categories(content.get("data"))


def _data_arguments(arguments: Json) -> None:
    """Tell the class by a key that only it has, which holds for a user's subclass too."""
    if "estimate_gamma" in arguments:
        arguments["columns"] = {"id": None, **(arguments.get("columns") or {})}
        for key, value in {"exact_categories": True, "trust_columns": True, "done_means": "terminal"}.items():
            arguments.setdefault(key, value)
    if "nguyen" in arguments:
        arguments.setdefault("keep_totals", True)


def _exact_categories(state: object) -> None:
    columns = state.get("raw_columns") if isinstance(state, dict) else None
    for column in columns if isinstance(columns, list) else ():
        if "categories" in column:
            column.update(exact=True, spellings={})
