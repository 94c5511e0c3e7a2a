"""Generated logs of offers, in which every action's expected reward is known. A seed draws the rule too."""

import numpy as np
import pandas as pd
from scipy.special import expit, softmax

OFFERS = np.array(["call", "discount", "free_shipping", "no_offer"])
RULES = ("segments", "linear", "curved")
CATEGORIES = {
    "plan": (["basic", "plus", "premium"], [0.5, 0.3, 0.2]),
    "region": (["north", "south", "east", "west", "islands"], [0.3, 0.3, 0.2, 0.15, 0.05]),
    "device": (["phone", "desktop", "tablet", None], [0.5, 0.3, 0.1, 0.1]),
}


def customers(rows, random):
    """A table of customers, and the standardised numbers behind it. A blank income counts as 0."""
    z = random.normal(size=(rows, 6))
    is_blank = random.random(rows) < 0.15
    frame = pd.DataFrame(
        {
            "customer_id": [f"C{number:08d}" for number in random.choice(10**8, rows, replace=False)],
            "age": (45 + 12 * z[:, 0]).round(),
            "income": np.where(is_blank, np.nan, np.exp(10.5 + 0.4 * z[:, 1]).round(-1)),
            "tenure": (36 + 10 * z[:, 2]).round(1),
            "usage": np.exp(0.5 * z[:, 3]).round(3),
            "score": z[:, 4].round(3),
            "distance": (20 + 4 * z[:, 5]).round(2),
        }
    )
    z[is_blank, 1] = 0
    for name, (values, shares) in CATEGORIES.items():
        frame[name] = random.choice(np.array(values, object), rows, p=shares)
    return frame, z


def effects(frame, z, rule, random):
    """What each offer adds to no offer, with a deviation of about 1."""
    groups = [frame["plan"] == "premium", frame["plan"] == "basic", frame["region"].isin(["north", "islands"])]
    groups = np.column_stack([*groups, frame["device"] == "phone", frame["income"].isna()])
    columns = []
    for _ in OFFERS[1:]:
        first, second, third = (z[:, index] * random.choice([-1, 1]) for index in random.permutation(5)[:3])
        group = groups[:, random.integers(5)]
        if rule == "segments":
            effect = 1.5 * (first > random.uniform(-0.5, 0.7)) + 1.5 * group * (second > -0.5)
        elif rule == "linear":
            effect = 0.7 * first + 0.4 * second + group
        else:
            effect = 0.6 * first * second + np.sin(1.5 * third) + 0.7 * group
        columns.append(effect - effect.mean() + random.uniform(-0.3, 0.3))
    return np.column_stack([*columns, np.zeros(len(z))])


def offers(rows, rule, binary, seed, *, sample=0, hidden=0.0, sharpness=1.0, base_rate=0.25):
    """Return a log, each offer's expected reward given what the log shows, and the logging policy's own.

    `sample` draws other customers under the same rule. With `hidden`, something that the log does not show raises
    both the reward and the chance of a call. `sharpness` makes the logging policy less uniform.
    """
    rules = np.random.default_rng([seed, 0])
    random = np.random.default_rng([seed, 1, sample])
    frame, z = customers(rows, random)
    effect = effects(frame, z, rule, rules)
    shared = z @ rules.normal(0, 0.3, 6) + 0.5 * (frame["plan"] == "premium").to_numpy() + 0.3 * np.abs(z[:, 2])
    cause = random.choice([-1.0, 1.0], rows)

    def expected(cause):
        level = (shared + hidden * cause)[:, None]
        if binary:
            return expit(np.log(base_rate / (1 - base_rate)) + 0.6 * level + 0.7 * effect)
        return 10 + 3 * level + 2 * effect

    logits = sharpness * (z[:, :3] @ rules.normal(0, 0.4, (3, 4)) + rules.normal(0, 0.5, 4))
    logits[:, 0] += 1.5 * hidden * cause
    chances = 0.9 * softmax(logits, 1) + 0.025 if sharpness == 1 else softmax(logits, 1)
    action = (chances.cumsum(1) < random.random((rows, 1))).sum(1).clip(max=3)
    taken = np.arange(rows), action
    mean = expected(cause)
    reward = (random.random(rows) < mean[taken]).astype(int) if binary else random.normal(mean[taken], 5).round(2)
    log = frame.assign(offer=OFFERS[action], propensity=chances[taken], reward=reward)
    return log, (expected(1.0) + expected(-1.0)) / 2, float((chances * mean).sum(1).mean())
