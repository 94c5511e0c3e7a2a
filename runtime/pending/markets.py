"""Upgrade what version 1 stored of markets and of offline algorithms."""

from litpolicy.runtime.types import Json


def config(content: Json) -> None:
    """Write out the settings whose defaults have changed, where the release that stored them had no key."""
    model = (content.get("model") or {}).get("init_args") or {}
    data = (content.get("data") or {}).get("init_args") or {}
    _keep_offline_settings(model, data)
    stopping = content.get("early_stopping") or {}
    if "restart_drawdown" in data and stopping.get("monitor", "") is None:
        stopping.update(monitor="val/log_return", mode=None)


def checkpoint(content: Json) -> None:
    """Add that no test has held the policy back, and that its training rows were not recorded."""
    if "iql" in content:
        _keep_offline_settings(content.get("hyper_parameters", {}), content.get("datamodule_hyper_parameters", {}))
        content["iql"].update(is_withheld=False, trained_rows={"earlier": {}, "own": {}})


def _keep_offline_settings(model: Json, data: Json) -> None:
    """The classes are known by their keys, so that users' subclasses count too."""
    if {"expectile", "max_weight", "policy_update_freq"} <= set(model):
        model.setdefault("sparsity", None)
    if {"restart_drawdown", "planted_edge"} <= set(data):
        for key, value in {"all_actions": False, "show_costs": False, "evidence_level": None}.items():
            data.setdefault(key, value)
