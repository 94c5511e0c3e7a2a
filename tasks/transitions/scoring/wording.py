"""Put a policy's measured or estimated return into words."""

from dataclasses import replace

from litpolicy.data.decisions import Spaces
from litpolicy.errors import brief, listing
from litpolicy.runtime.messages import counted, number
from litpolicy.runtime.types import Metrics
from litpolicy.tasks.outcome import Outcome, is_clear_loss, luck
from litpolicy.tasks.transitions.estimation.estimates import overlap

MANY_COMBINATIONS = 256
COMPARED_METRICS = (
    *("return", "return_error", "episode_length"),
    *("estimated_return", "estimated_return_low", "estimated_return_high", "effective_rows"),
)
ESTIMATE_WARNING = (
    "There is no environment to evaluate in, so estimated_return is an estimate, by fitted Q evaluation on held-out "
    "episodes. It is discounted, and can be far off where the policy leaves what the log covers."
)
HIDDEN_CAUSES = (
    "If something that the observations do not hold swayed both the actions and the rewards, such a hidden cause "
    "biases the estimate, and the interval does not allow for that."
)
PROPENSITY_WARNING = f"The log has no propensities, so they are estimated. {HIDDEN_CAUSES}"
UNSCORED_CANDIDATE = "The test split has no rows to score data.columns.candidate on. Raise data.test_fraction."
_VERDICTS = {
    "better": "It is better than the log's",
    "worse": "It is worse than the log's",
    "cannot tell": "The log cannot tell which is better",
}


def action_warnings(spaces: Spaces) -> list[str]:
    """Warn of actions that no training row takes, and of parts with very many combinations."""
    found = []
    if spaces.unlogged:
        names = listing((spaces.actions[action] for action in spaces.unlogged), 8)
        found.append(
            f"These actions have no value, and are chosen only where a mask allows no other: {names}. No training row "
            "takes them."
        )
    if spaces.parts and len(spaces.actions) > MANY_COMBINATIONS:
        found.append(
            f"The parts of an action have {len(spaces.actions):,} combinations, each of which is learned from its own "
            "rows, and slowly. If they are amounts, set data.action_type to continuous."
        )
    return found


def candidate_cut_short(count: int) -> str:
    """Say that the user's own rule is scored without some timeouts."""
    return (
        f"data.columns.candidate has no action for the state after {counted(count, 'timeout')} of the test split, so "
        "the rule and the policy are compared without those steps. A last row without an action can hold it."
    )


def headline(outcome: Outcome, *, one_step: bool) -> str | None:
    """Compare the policy's return with that of the log. Return None if the results hold no return."""
    scores = outcome.scores
    if "return" in scores:
        result = f"the policy's mean return is {number(scores['return'])}"
        if outcome.baselines:
            result += f", against {number(outcome.baselines['behaviour']['return'])} for the log's own"
        rival = _without_candidate(outcome).winning_baseline("return", lambda scores: number(scores["return"]))
        return ". ".join([result, *rival, *_winning_candidate(outcome)])
    if "estimated_return" not in scores:
        return None
    measure = "mean reward" if one_step else "discounted return"
    if "logged_return" not in scores:  # a stored estimate may have no interval, and nothing beside it
        return f"the policy's {measure} is estimated at {number(scores['estimated_return'])}"
    result = (
        f"the policy's {measure} is estimated at {_with_interval(scores, 'estimated_return')}, against "
        f"{number(scores['logged_return'])} for the log's own, with {overlap(scores)} overlap"
    )
    if outcome.split != "test":
        return result
    verdict = outcome.results["verdict"]
    is_at_risk = verdict != "cannot tell" and outcome.results["propensities"] != "logged"
    judged = f"{_VERDICTS[verdict]}{', unless a hidden cause biases the estimate' if is_at_risk else ''}"
    rival = _without_candidate(outcome).winning_baseline(
        "estimated_return", lambda scores: _with_interval(scores, "estimated_return")
    )
    return ". ".join([result, judged, *rival, *_winning_candidate(outcome)])


def remarks(outcome: Outcome) -> list[str]:
    """Say how the test's score was obtained and, for an estimate, how far it can be trusted."""
    results = outcome.results
    if outcome.split != "test" or "evaluation" not in results:
        return []
    lines = [f"The score is {results['evaluation']}. `behaviour` is the policy that made the log."]
    scores = outcome.scores
    if "estimated_gain" not in scores:
        return lines + _candidate_remarks(outcome)
    lines.append(f"Verdict: {results['verdict']}. The gain over the log is {_with_interval(scores, 'estimated_gain')}.")
    single = results.get("best_single_action")
    if single is not None:
        shown = "beats it" if single["gain_low"] > 0 else "is not shown to beat it"
        lines.append(
            f"The best single action on the training rows is '{brief(single['action'], 40)}'. The policy {shown}: its "
            f"gain over that is {_with_interval(single, 'gain')}."
        )
    lines.append(_overlap(scores))
    lines += _candidate_remarks(outcome)
    if results["propensities"] != "logged":
        lines.append(f"The estimate rests on no logged propensities. {HIDDEN_CAUSES}")
    return lines


def _without_candidate(outcome: Outcome) -> Outcome:
    gains = {name: gain for name, gain in outcome.results.get("gains", {}).items() if name != "candidate"}
    return replace(outcome, results=outcome.results | {"gains": gains})


def _winning_candidate(outcome: Outcome) -> list[str]:
    """Say so if the user's own rule beat the policy. That is always an estimate, and may be of fewer rows."""
    gain = outcome.results.get("gains", {}).get("candidate") if outcome.split == "test" else None
    if gain is None or gain["gain"] >= 0:
        return []
    return [f"Your own rule did better, by an estimated {number(-gain['gain'])}", luck(is_clear=is_clear_loss(gain))]


def _candidate_remarks(outcome: Outcome) -> list[str]:
    """Compare the policy with the user's own rule, if that was scored."""
    rule = outcome.baselines.get("candidate")
    if rule is None:
        return []
    lines = [
        f"`candidate` is your own rule. It is estimated at {_with_interval(rule, 'estimated_return')}, with "
        f"{overlap(rule)} overlap. The policy's gain over it is "
        f"{_with_interval(outcome.results['gains']['candidate'], 'gain')}."
    ]
    if "return" in outcome.scores:
        ours = _with_interval(outcome.results["policy_beside_candidate"], "estimated_return")
        lines.append(
            "A column cannot be played in the environment, so that gain compares discounted returns, estimated for "
            f"both by fitted Q evaluation on the test episodes. The policy's is {ours}."
        )
    return lines


def _with_interval(scores: Metrics, name: str) -> str:
    return f"{number(scores[name])} (95% interval {number(scores[f'{name}_low'])} to {number(scores[f'{name}_high'])})"


def _overlap(scores: Metrics) -> str:
    line = f"Overlap is {overlap(scores)}: the estimate rests on {scores['effective_rows']:,.0f} effective rows"
    if scores["uncovered"] >= 0.005:
        line += f", and about {scores['uncovered']:.0%} of the policy's decisions are ones that the log does not make"
    return f"{line}."
