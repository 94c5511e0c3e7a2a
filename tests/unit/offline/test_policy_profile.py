"""What the report says that a policy does, for policies whose rule is known."""

from xml.etree import ElementTree

import numpy as np
import pandas as pd
import pytest
import torch

from litpolicy.data.decisions import Spaces, Transitions
from litpolicy.runtime.display.plots import as_svg, without_glyph_warnings
from litpolicy.tasks.policy.greedy import Policy
from litpolicy.tasks.policy.inputs import varying_inputs
from litpolicy.tasks.policy.pictures import profile_figures
from litpolicy.tasks.policy.profile import PolicyProfile
from litpolicy.tasks.transitions.raw_columns import CategoryColumn, NumberColumn, encode_rows

ROWS = 600


def normal(size):
    return np.random.default_rng(size).normal(size=(ROWS, size)).astype(np.float32)


def profile(weight, x, *, names=None, actions=None, bias=0, bound=None, mask=None):
    """Profile a linear policy, with weights (actions, inputs), beside a log that always takes action 0."""
    weight = np.array(weight, np.float32)
    count, size = weight.shape
    bounds = (None, None) if bound is None else ([-bound] * count, [bound] * count)
    names = names or [f"x{place}" for place in range(size)]
    spaces = Spaces(names, actions or [f"a{place}" for place in range(count)], *bounds, mask is not None)
    policy = Policy([(weight, np.zeros(count, np.float32) + bias)], np.zeros(size), np.ones(size), spaces)
    logged = torch.zeros(len(x), dtype=torch.long) if bound is None else torch.zeros(len(x), count)
    sample = Transitions(torch.tensor(x), logged, None, None, None, None if mask is None else torch.tensor(mask))
    return PolicyProfile.of(policy, "test", sample)


def texts(figure):
    with without_glyph_warnings():
        picture = ElementTree.fromstring(as_svg(figure.axes[0]))
    return ["".join(node.itertext()) for node in picture.iterfind(".//{*}text")]


def test_importance_is_the_change_in_the_action_and_not_the_size_of_a_weight():
    x = normal(3) * np.float32([1, 1e-4, 1])
    found = profile([[0, 0, 50], [1, 50, 50]], x).as_json()  # x1 hardly varies, and x2 cancels out
    assert found["importance"].pop("x0") == pytest.approx(0.5, abs=0.06)
    assert sum(found["importance"].values()) < 0.02
    assert found["actions"]["log"] == {"a0": 1, "a1": 0}
    assert found["actions"]["policy"]["a1"] == pytest.approx(np.mean(x[:, 0] > 0), abs=0.01)


@pytest.mark.parametrize("seed", range(3))
def test_narrowing_hundreds_of_inputs_finds_what_shuffling_each_finds(seed):
    rng, x = np.random.default_rng(seed), normal(300)
    weight = rng.normal(0, 0.03, 300)
    weight[rng.choice(300, 2, replace=False)] = 1, -0.6
    score = x @ weight
    plain = ((score[:, None] + (np.roll(x, 1, 0) - x) * weight > 0) != (score[:, None] > 0)).mean(0)
    found = list(profile([0 * weight, weight], x).as_json()["importance"].items())[:2]
    assert found == [(f"x{place}", pytest.approx(plain[place], abs=0.005)) for place in np.argsort(-plain)[:2]]


def test_each_dot_stands_at_its_state_in_the_colour_of_its_action():
    figure = profile_figures(profile([[0, 0, 0], [0.5, 0, 1]], normal(3)))["decisions"]
    (axes,), (legend,) = figure.axes, figure.legends
    assert (axes.get_xlabel(), axes.get_ylabel()) == ("x2", "x0")
    (dots,) = axes.collections
    marks = zip(legend.get_texts(), legend.legend_handles, strict=True)
    colour = {text.get_text(): list(bytes.fromhex(mark.get_color()[1:])) for text, mark in marks}["a1"]
    is_coloured = ((255 * dots.get_facecolors()[:, :3]).round() == colour).all(1)
    assert (is_coloured == (dots.get_offsets() @ [1, 0.5] > 0)).all()


def test_raw_columns_are_one_input_each_with_their_blanks_and_unknown_categories():
    rng = np.random.default_rng(0)
    rows = pd.DataFrame({"age": rng.choice([20, 40, np.nan], ROWS), "it is": rng.choice(["New A", "New B"], ROWS)})
    rows = rows.assign(size=rng.choice(["L", "M", "S"], ROWS), member=rng.integers(2, size=ROWS))
    columns = [NumberColumn.of("age", rows["age"]), NumberColumn.of("member", rows["member"])]
    columns += [CategoryColumn.of(name, rows[name], exact=False) for name in ("it is", "size")]
    rows["size"] = rows["size"].replace("S", "XL")
    names = [name for column in columns for name in column.inputs]
    age, member, kind, size = varying_inputs(names, encode_rows(rows, columns))
    assert [each.name for each in (age, member, kind, size)] == ["age", "member", "it is", "size"]
    np.testing.assert_array_equal(age.values, rows["age"])
    assert np.take(kind.categories, kind.values).tolist() == rows["it is"].tolist()
    assert np.take(size.categories, size.values).tolist() == rows["size"].replace("XL", "(unknown)").tolist()


def test_any_one_hot_numbers_are_a_category_but_shares_that_add_up_to_one_are_not():
    rng = np.random.default_rng(0)
    x = np.hstack([rng.dirichlet([1, 1], ROWS), np.eye(3)[rng.integers(3, size=ROWS)]])
    found = varying_inputs(["bonds", "stocks", "cell_10[-1]", "cell_11[-1]", "cell_12[-1]"], x)
    assert [each.name for each in found] == ["bonds", "stocks", "cell[-1]"]
    assert found[2].categories[:3] == ["10", "11", "12"]


def test_each_earlier_action_is_one_input_though_an_episode_starts_without_any():
    taken = np.random.default_rng(0).integers(3, size=(2, ROWS))
    names = [f"action is {side}[-{back}]" for back in (1, 2) for side in ("left", "right")]
    found = varying_inputs(names, np.hstack(np.eye(3)[taken, :2]))
    assert [each.name for each in found] == ["action[-1]", "action[-2]"]
    assert (np.take(found[1].categories, found[1].values) == np.take(["left", "right", "(none)"], taken[1])).all()


@pytest.mark.filterwarnings("error")
def test_users_names_stay_text_and_many_actions_and_categories_are_pooled():
    cities = ["$5 to $x^", "<b>東京</b>", *(f"town {number}" for number in range(18))]
    city = np.random.default_rng(0).integers(-10, 20, ROWS) % 20 * (np.arange(ROWS) % 3 > 0) + (
        np.arange(ROWS) % 6 == 0
    )
    x = np.hstack([np.eye(20, dtype=np.float32)[city], normal(1)])
    actions = ["_hidden", r"\$ or $\bad$", *(f"offer {number}" for number in range(18))]
    names = [*(f"city is {name}" for name in cities), "a\x00" + "long " * 60 + "end"]
    found = profile(np.hstack([np.eye(20), np.eye(20)[:, 2:3] / 2]), x, names=names, actions=actions)
    decisions, bars = map(texts, profile_figures(found).values())
    assert {"city", *cities[:2], *actions[:2], "(9 others)", "(13 others)"} <= set(decisions)
    assert any(text.startswith("a?long") and text.endswith("end") and len(text) < 40 for text in decisions)
    assert {*actions[:2], "(9 others)"} <= set(bars)


def test_a_continuous_action_is_coloured_by_the_number_that_moves_most():
    weight = np.zeros((40, 3))
    weight[:, 0], weight[17] = 0.01, [0.5, 0.5, 0]
    found = profile(weight, normal(3), bound=2.0)
    decisions, ranges = profile_figures(found).values()
    np.testing.assert_array_equal(decisions.axes[0].collections[0].get_array(), found.actions[:, 17])
    assert "a17" in texts(decisions)
    assert {"a17", "The 30 of 40 that differ most from the log"} <= set(texts(ranges))


@pytest.mark.parametrize("bound", [None, 1.0], ids=["numbered", "continuous"])
def test_one_input_is_drawn_against_the_action_itself(bound):
    levels = np.arange(30) / 10 - 1.5
    rule = {"weight": levels[:, None], "bias": -(levels**2) / 2, "actions": list(map(str, range(30)))}
    found = profile(x=normal(1), bound=bound, **({"weight": [[1]]} if bound else rule))
    decisions, histogram = profile_figures(found).values()
    assert np.corrcoef(decisions.axes[0].collections[0].get_offsets().T)[0, 1] > 0.9
    assert [patch.get_data().values.sum() for patch in histogram.axes[0].patches] == pytest.approx([1, 1])


@pytest.mark.parametrize("rows", [1, ROWS])
def test_a_constant_policy_is_called_so(rows):
    found = profile(np.zeros((2, 3)), normal(3)[:rows], bias=np.float32([0, 1]))
    assert found.sentences()[1] == "It takes the same action, 'a1', in all of them."
    assert list(profile_figures(found)) == ["actions"]


def test_each_state_keeps_its_mask():
    mask = np.hstack([np.ones((ROWS, 1), bool), normal(1) > 0])
    found = profile(np.zeros((2, 1)), normal(1), bias=np.float32([0, 1]), mask=mask)
    assert found.as_json()["actions"]["policy"]["a1"] == mask[:, 1].mean()
    assert found.sentences()[1].endswith("never changed its action. It follows the action masks.")
