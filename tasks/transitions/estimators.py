"""Score policies on the held-out rows of a log: by fitted Q evaluation, or doubly robustly where rows are episodes."""

from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from litpolicy.data.decisions import Act, Evaluation
from litpolicy.errors import require
from litpolicy.runtime.types import Array, Json, Metrics

from . import wording
from .estimation.estimates import Interval, overlap, verdict
from .estimation.fqe import FQEInputs
from .estimation.fqe_interval import FQEResult, estimate_return
from .estimation.one_step import checks
from .estimation.one_step.doubly_robust import DoublyRobust
from .estimation.one_step.models import Decisions, Models
from .prepared import PreparedLog


def _findings(scores: Metrics, method: str, propensities: str, logged: Interval, baselines: dict[str, Metrics]) -> Json:
    return {
        "evaluation": f"an estimate, by {method}",
        "verdict": verdict(scores),
        "overlap": overlap(scores),
        "propensities": propensities,
        "baselines": {"behaviour": logged.metrics("estimated_return"), **baselines},
    }


class EpisodeEstimator:
    """Estimates discounted returns by fitted Q evaluation on the episodes of one split alone."""

    monitor = "val/estimated_return"

    def __init__(self, prepared: PreparedLog, gamma: float, seed: int) -> None:
        self.prepared = prepared
        self.gamma = gamma
        self.seed = seed
        self._logged: dict[str, FQEResult] = {}

    def warnings(self) -> list[str]:
        """Say what is to be known before training."""
        rows = self.prepared.rows
        return [wording.ESTIMATE_WARNING] if len(rows["val"]) or len(rows["test"]) else []

    def evaluate(self, split: str, policy: Act, baselines: dict[str, Act]) -> Evaluation:
        """Score a policy beside the log's own. The test adds the baselines and a verdict."""
        if split not in self._logged:
            self._logged[split] = self._estimate(split, None)
        logged = self._logged[split]
        scores = self._estimate(split, policy).beside(logged).metrics()
        if split != "test":
            return Evaluation(scores)
        others = {name: self._estimate(split, other).beside(logged).metrics() for name, other in baselines.items()}
        return Evaluation(scores, _findings(scores, "fitted Q evaluation", "unused", logged.interval(), others))

    def _estimate(self, split: str, policy: Act | None) -> FQEResult:
        """Without a policy, estimate the log's own: when all actions count as one, the fit is what was done."""
        log = self.prepared.log
        spaces = self.prepared.spaces
        rows = self.prepared.rows[split]
        batch = self.prepared.transitions(split)
        starts = rows[log.first[rows]]

        def choose(observations: Array, masks: Array | None, at: Array) -> Tensor:
            if policy is None:
                return _one_action(len(at))
            return spaces.unit(torch.from_numpy(policy(observations, None if masks is None else masks[at])))

        inputs = FQEInputs(
            observation=batch.observation,
            action=_one_action(len(rows)) if policy is None else spaces.unit(batch.action),
            reward=batch.reward,
            terminal=batch.terminal,
            next_observation=batch.next_observation,
            next_action=choose(batch.next_observation.numpy(), log.next_mask, rows),
            first_observation=torch.from_numpy(log.observation[starts]),
            first_action=choose(log.observation[starts], log.mask, starts),
            episode=torch.from_numpy(log.first[rows].cumsum() - 1),
        )
        group = None if log.ids is None else log.group[starts]
        if policy is None:
            return estimate_return(inputs, 1, self.gamma, self.seed, group)
        return estimate_return(inputs, len(spaces.actions) if spaces.discrete else 0, self.gamma, self.seed, group)


def _one_action(rows: int) -> Tensor:
    return torch.zeros(rows, 1, dtype=torch.int64)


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
        action = policy(log.observation, log.mask)
        scores = scorer.assess(action).metrics()
        if split != "test":
            modelled = self.rewards(split)[np.arange(len(action)), action].mean()
            return Evaluation(scores | {"modelled_return": float(modelled)})
        actions = {name: other(log.observation, log.mask) for name, other in baselines.items()}
        single: Json = {}
        if len(self.prepared.rows["train"]):
            means = self._scorer("train").action_means()
            allowed = np.ones((len(log), len(means)), bool) if log.mask is None else log.mask
            actions["best_single_action"] = np.where(allowed, np.nan_to_num(means), -np.inf).argmax(1)
            gain = scorer.difference(action, actions["best_single_action"])
            single["best_single_action"] = {"action": self.names[means.argmax()], **gain.metrics("gain")}
        others = {name: scorer.assess(other).metrics() for name, other in actions.items()}
        propensities = "estimated" if log.propensity is None else "logged"
        method = f"the doubly robust method with {propensities} propensities"
        return Evaluation(scores, _findings(scores, method, propensities, scorer.logged(), others) | single)

    def _rows(self, split: str) -> Decisions:
        return self._log.at(self.prepared.rows[split])

    @cached_property
    def _models(self) -> Models:
        return Models(self._rows("train"), len(self.names), self.seed)

    def _scorer(self, split: str) -> DoublyRobust:
        if split not in self._scorers:
            rows = self.prepared.rows
            rewards = self._log.reward[np.append(rows["train"], rows[split])]
            bounds = float(rewards.min()), float(rewards.max())
            self._scorers[split] = DoublyRobust.of(self._rows(split), self._models_for(split), bounds)
        return self._scorers[split]

    def _models_for(self, split: str) -> list[tuple[Array, Models]]:
        """Pair a split's rows with models that never saw them. If it outnumbers the training rows, halves swap."""
        train = self.prepared.rows["train"]
        scored = self.prepared.rows[split]
        places = np.arange(len(scored))
        if len(train) >= len(scored):
            return [(places, self._models)]
        is_odd = self._rows(split).group_numbers() % 2 == 1
        require(is_odd.any(), "One row, or the rows of one id, are too few to estimate from. Add data.")
        halves = places[~is_odd], places[is_odd]
        return [
            (half, Models(self._log.at(np.append(train, scored[other])), len(self.names), self.seed))
            for half, other in (halves, halves[::-1])
        ]
