"""The traders that a policy's test is compared with."""

import random

import numpy as np

from litpolicy.runtime.seeds import derive_seed
from litpolicy.runtime.types import Array
from litpolicy.tasks.market.log import behaviour
from litpolicy.tasks.market.market import Market
from litpolicy.tasks.market.prepared import PreparedMarket
from litpolicy.tasks.market.simulator import Rules, Trader

from .logistic import logistic_trader


def baseline_traders(prepared: PreparedMarket) -> dict[str, Trader]:
    """Make the baselines for the test rows, by their names in the report."""
    settings = prepared.settings
    rules = settings.rules
    seed = derive_seed(settings.seed, "rival")
    draw = random.Random(seed).randrange
    count = len(rules.actions)
    smallest_up = rules.actions.index(("up", min(rules.stakes)))
    traders: dict[str, Trader] = {"logistic": logistic_trader(prepared)} if "train" in prepared.splits else {}
    traders["stay_out"] = lambda row, account: 0
    traders["always_up"] = lambda row, account: smallest_up
    traders["random"] = lambda row, account: draw(count)
    traders["behaviour"] = behaviour(rules, settings.behavioral_temperature, seed + 1)
    if prepared.true_probability is not None:
        traders["planted_rule"] = planted_rule(prepared.market, rules, prepared.true_probability)
    return traders


def planted_rule(market: Market, rules: Rules, probability: Array) -> Trader:
    """Make the trader who knows each true probability, and takes the action with the highest expected log return."""
    expected = [np.zeros(len(market))]
    for side, stake in rules.actions[1:]:
        chance = probability if side == "up" else 1 - probability
        ask = market.up_ask if side == "up" else market.down_ask
        gain = rules.gain(ask, won=True)
        expected.append(chance * np.log1p(stake * gain) + (1 - chance) * np.log1p(-stake))
    best: list[int] = np.argmax(expected, axis=0).tolist()
    return lambda row, account: best[row]
