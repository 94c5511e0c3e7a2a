"""Score policies on the splits of a prepared log, and name the results as the report does."""

from functools import cached_property

import numpy as np

from litpolicy.data.decisions import Act, Evaluation
from litpolicy.runtime.types import Array

from . import wording
from .estimation.episodes import FittedQEvaluation, LoggedEpisodes
from .estimation.estimates import overlap, verdict
from .estimation.one_step import checks
from .estimation.one_step.doubly_robust import DoublyRobust
from .estimation.one_step.models import Decisions, Models
from .prepared import PreparedLog


def _test(
    scorer: FittedQEvaluation | DoublyRobust, policy: Act, baselines: dict[str, Act], method: str, propensities: str
) -> Evaluation:
    """Score a policy beside the log's own and the baselines, and give a verdict."""
    scores = scorer.assess(policy).metrics()
    others = {name: scorer.assess(baseline).metrics() for name, baseline in baselines.items()}
    findings = {
        "evaluation": f"an estimate, by {method}",
        "verdict": verdict(scores),
        "overlap": overlap(scores),
        "propensities": propensities,
        "baselines": {"behaviour": scorer.logged().metrics("estimated_return"), **others},
    }
    return Evaluation(scores, findings)


class EpisodeEstimator:
    """Estimates discounted returns by fitted Q evaluation on the episodes of one split alone."""

    monitor = "val/estimated_return"

    def __init__(self, prepared: PreparedLog, gamma: float, seed: int) -> None:
        self.prepared = prepared
        self.gamma = gamma
        self.seed = seed
        self._scorers: dict[str, FittedQEvaluation] = {}

    def warnings(self) -> list[str]:
        """Say what is to be known before training."""
        rows = self.prepared.rows
        return [wording.ESTIMATE_WARNING] if len(rows["val"]) or len(rows["test"]) else []

    def evaluate(self, split: str, policy: Act, baselines: dict[str, Act]) -> Evaluation:
        """Score a policy beside the log's own. The test adds the baselines and a verdict."""
        if split not in self._scorers:
            self._scorers[split] = FittedQEvaluation(self._rows(split), self.prepared.spaces, self.gamma, self.seed)
        scorer = self._scorers[split]
        if split != "test":
            return Evaluation(scorer.assess(policy).metrics())
        return _test(scorer, policy, baselines, "fitted Q evaluation", "unused")

    def _rows(self, split: str) -> LoggedEpisodes:
        log = self.prepared.log
        rows = self.prepared.rows[split]
        batch = self.prepared.transitions(split)
        return LoggedEpisodes(
            observation=batch.observation.numpy(),
            action=batch.action.numpy(),
            reward=batch.reward.numpy(),
            next_observation=batch.next_observation.numpy(),
            terminal=batch.terminal.numpy(),
            first=log.first[rows],
            mask=None if log.mask is None else log.mask[rows],
            next_mask=None if log.next_mask is None else log.next_mask[rows],
            group=None if log.ids is None else log.group[rows],
        )


class OneStepEstimator:
    """Models the training rows, to give each action's reward to learn from and to score policies doubly robustly."""

    # Two checkpoints differ by less than the noise of a doubly robust estimate, which would choose by luck.
    monitor = "val/modelled_return"

    def __init__(self, prepared: PreparedLog, seed: int) -> None:
        log = prepared.log
        self.prepared = prepared
        self.seed = seed
        self.names = prepared.spaces.actions
        self._log = Decisions(log.observation, prepared.action, log.reward, log.propensity, log.mask, log.ids)
        self._scorers: dict[str, DoublyRobust] = {}

    def warnings(self) -> list[str]:
        """Say what the log cannot show."""
        train = self._rows("train")
        found = [
            wording.PROPENSITY_WARNING if train.propensity is None else None,
            checks.rare_actions(train, self.names),
            checks.too_few_rows(self._rows("test"), len(self.names)),
        ]
        return [warning for warning in found if warning is not None]

    def rewards(self, split: str) -> Array:
        """Estimate the reward (rows, actions) of every action in a split's rows."""
        if not len(self.prepared.rows["train"]):
            return self._scorer(split).predicted
        return self._models.supported_rewards(self._rows(split))

    def evaluate(self, split: str, policy: Act, baselines: dict[str, Act]) -> Evaluation:
        """Score a policy beside the log's own. The test adds the baselines, the best single action and a verdict."""
        scorer = self._scorer(split)
        log = scorer.log
        if split != "test":
            modelled = self.rewards(split)[np.arange(len(log)), policy(log.observation, log.mask)].mean()
            return Evaluation(scorer.assess(policy).metrics() | {"modelled_return": float(modelled)})
        propensities = "estimated" if log.propensity is None else "logged"
        method = f"the doubly robust method with {propensities} propensities"
        if not len(self.prepared.rows["train"]):
            return _test(scorer, policy, baselines, method, propensities)
        means = self._scorer("train").action_means()
        single = _best_single_action(means)
        result = _test(scorer, policy, baselines | {"best_single_action": single}, method, propensities)
        gain = scorer.difference(policy, single)
        result.findings["best_single_action"] = {"action": self.names[means.argmax()], **gain.metrics("gain")}
        return result

    def _rows(self, split: str) -> Decisions:
        return self._log.at(self.prepared.rows[split])

    @cached_property
    def _models(self) -> Models:
        return Models(self._rows("train"), len(self.names), self.seed)

    def _scorer(self, split: str) -> DoublyRobust:
        """Score by the models of the training rows, unless the split has more rows to fit models to."""
        if split not in self._scorers:
            train, scored = self._rows("train"), self._rows(split)
            if len(train) >= len(scored):
                self._scorers[split] = DoublyRobust.of(scored, self._models)
            else:
                self._scorers[split] = DoublyRobust.cross_fitted(scored, len(self.names), self.seed, train)
        return self._scorers[split]


def _best_single_action(means: Array) -> Act:
    """Make the policy that takes, of the allowed actions, the one with the highest mean."""

    def policy(observations: Array, mask: Array | None = None, /) -> Array:
        allowed = np.ones((len(observations), len(means)), bool) if mask is None else mask
        action: Array = np.where(allowed, np.nan_to_num(means), -np.inf).argmax(1)
        return action

    return policy
