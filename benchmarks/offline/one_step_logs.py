"""IQL on generated logs of offers: the gain that it finds, and how often its intervals cover the truth.

python benchmarks/run.py one_step_logs gain [FLAG ...]    # whole runs of iql_logs.yaml, with any further flags
python benchmarks/run.py one_step_logs hidden             # the same with a hidden cause, with and without propensities
python benchmarks/run.py one_step_logs coverage           # the estimator alone, on 100 logs of each kind

Seeds below 200 were used to choose the defaults, and none of them is used here.
"""

import argparse
import tempfile
from itertools import product
from pathlib import Path

import numpy as np
import pandas as pd

from litpolicy.lightning_modules import load_policy
from litpolicy.tasks.transitions.estimation.one_step.doubly_robust import DoublyRobust
from litpolicy.tasks.transitions.estimation.one_step.models import Decisions, Models

from harness.processes import report_of, trained
from offline.offers import OFFERS, RULES, offers

ROWS = 30_000
NEW_ROWS = 100_000
KINDS = {  # the generator's settings, and whether the log keeps its propensities
    "noisy rewards": ({"binary": False}, True),
    "hidden cause": ({"binary": False, "hidden": 1.0}, True),
    "estimated propensities": ({"binary": True}, False),
    "rare rewards, heavy weights": ({"binary": True, "base_rate": 0.003, "sharpness": 2.5}, True),
}


def fit(log, rule, flags):
    """Train on a log. Returns the report, the seconds, and the true values on new rows of the same rule."""
    with tempfile.TemporaryDirectory() as folder:
        log.to_csv(Path(folder, "offers.csv"), index=False)
        line = "--config=iql_logs.yaml", f"--data.path={folder}/offers.csv", "--data.one_step=true", *flags
        with trained(*line) as (run, seconds, _):
            report = report_of(run)
            policy = load_policy(run / "export")
    new, expected, logged = offers(NEW_ROWS, **rule, sample=1)
    assert policy.action_names == OFFERS.tolist()
    value = expected[np.arange(NEW_ROWS), policy.act(new)].mean()
    return report, seconds, (value, logged, expected.mean(0).max(), expected.max(1).mean())


def show(name, report, seconds, truth):
    value, logged, single, best = truth
    test = report["results"]["test"]
    print(
        f"{name}: {(value - logged) / (best - logged):.1%} of the gain, and the best single action "
        f"{(single - logged) / (best - logged):.0%}; true {value:.4g}, estimated {test['estimated_return']:.4g} "
        f"({test['estimated_return_low']:.4g} to {test['estimated_return_high']:.4g}), logged {logged:.4g}; "
        f"{report['results']['verdict']}; kept update {report['best_update']}, {seconds:.0f} s",
        flush=True,
    )


def gain(options, flags):
    for seed, (name, binary) in enumerate(product(RULES, (False, True)), options.seed):
        rule = {"rule": name, "binary": binary, "seed": seed}
        if name in options.rules:
            show(f"{name}, {'binary' if binary else 'noisy'}", *fit(offers(ROWS, **rule)[0], rule, flags))


def hidden(options, flags):
    rule = {"rule": "linear", "binary": False, "seed": options.seed + 10, "hidden": 1.0}
    log = offers(ROWS, **rule)[0]
    show("logged propensities", *fit(log, rule, flags))
    show("estimated propensities", *fit(log.drop(columns="propensity"), rule, flags))


def decisions(log, has_propensities):
    columns = log.drop(columns=["customer_id", "offer", "propensity", "reward"])
    observation = pd.get_dummies(columns, dummy_na=True).assign(blank=log["income"].isna()).fillna(36_000)
    propensity = log["propensity"].to_numpy() if has_propensities else None
    action = np.searchsorted(OFFERS, log["offer"].to_numpy())
    return Decisions(observation.to_numpy(float), action, log["reward"].to_numpy(float), propensity, None)


def greedy(models, log):
    """The policy that takes the models' best action in each row of a log."""
    return lambda observations, mask: models.supported_rewards(log.observation).argmax(1)


def coverage(options, flags):
    """Score the policy that is greedy in the reward model, on logs as large as a run's test split.

    To save time, one set of models, which is fitted to a log of that size too, serves several logs.
    """
    for kind, (settings, has_propensities) in KINDS.items():
        results = []
        for seed in range(options.seed, options.seed + options.logs // options.logs_per_fit):
            rule = {"rule": RULES[seed % 3], "seed": seed, **settings}
            train = decisions(offers(ROWS // 10, **rule)[0], has_propensities)
            models = Models(train, len(OFFERS), seed)
            new, expected, logged = offers(NEW_ROWS // 2, **rule, sample=1)
            action = models.supported_rewards(decisions(new, False).observation).argmax(1)
            value = expected[np.arange(len(new)), action].mean()
            for sample in range(2, 2 + options.logs_per_fit):
                test = decisions(offers(ROWS // 10, **rule, sample=sample)[0], has_propensities)
                found = DoublyRobust.of(test, models).assess(greedy(models, test))
                covers = found.estimate.low <= value <= found.estimate.high
                covers_gain = found.gain.low <= value - logged <= found.gain.high
                width = found.estimate.high - found.estimate.low
                results.append((covers, covers_gain, width, found.estimate.value - value))
        covers, covers_gain, width, error = np.array(results).T
        print(
            f"{kind}: the return is covered in {covers.sum():.0f} of {len(covers)} logs and the gain in "
            f"{covers_gain.sum():.0f}; median width {np.median(width):.3g}, mean error {error.mean():.2g}, "
            f"deviation of the error {error.std():.2g}",
            flush=True,
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("measure", choices=("gain", "hidden", "coverage"))
    parser.add_argument("--seed", type=int, default=200)
    parser.add_argument("--rules", nargs="*", default=RULES)
    parser.add_argument("--logs", type=int, default=100)
    parser.add_argument("--logs-per-fit", type=int, default=5)
    options, flags = parser.parse_known_args()
    {"gain": gain, "hidden": hidden, "coverage": coverage}[options.measure](options, flags)


if __name__ == "__main__":
    main()
