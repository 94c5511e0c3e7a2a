"""Score policies on a one-step log with discrete actions."""

from collections.abc import Callable, Sequence
from functools import cached_property

import numpy as np

from litpolicy.data.decisions import Act, Evaluation
from litpolicy.runtime.seeds import derive_seed
from litpolicy.runtime.types import Array
from litpolicy.tasks.transitions.estimation.one_step import checks
from litpolicy.tasks.transitions.estimation.one_step.doubly_robust import DoublyRobust
from litpolicy.tasks.transitions.estimation.one_step.models import Decisions, Models
from litpolicy.tasks.transitions.prepared import PreparedLog
from litpolicy.tasks.transitions.settings import LogSettings

from . import wording
from .findings import estimated_test


class OneStepEstimator:
    """Models the training rows, to give each action's reward to learn from and to score policies doubly robustly."""

    # Two checkpoints differ by less than the noise of a doubly robust estimate, which would choose by luck.
    monitor = "val/modelled_return"

    def __init__(self, prepared: PreparedLog, settings: LogSettings) -> None:
        log = prepared.log
        self.prepared = prepared
        self.seed = derive_seed(settings.seed, "estimate")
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
            wording.UNSCORED_CANDIDATE if self.prepared.candidate and not len(self._rows("test")) else None,
        ]
        return [warning for warning in found if warning is not None]

    def rewards(self, split: str) -> Array:
        """Estimate the reward (rows, actions) of every action in a split's rows."""
        if not len(self.prepared.rows["train"]):
            return self._scorer(split).predicted
        log = self._rows(split)
        return self._models.supported_rewards(log.observation, log.mask)

    def choose(self, policies: Sequence[Act], share: float) -> int:
        """Choose what the models expect most of on the validation rows, and of equals the nearest to the log.

        The models' effects are shrunk by cross-validation, so where the log shows none, all policies are equal.
        """
        log = self._rows("val")
        rewards = self.rewards("val")
        return int(np.argmax([_mean_reward(policy, log, rewards) for policy in policies]))

    def evaluate(self, split: str, policy: Act, baselines: dict[str, Act], share: float) -> Evaluation:
        """Score a policy beside the log's own. The test adds the baselines and a verdict."""
        scorer = self._scorer(split)
        log = scorer.log
        if split != "test":
            modelled = _mean_reward(policy, log, self.rewards(split))
            return Evaluation(scorer.assess(policy).metrics() | {"modelled_return": modelled})
        propensities = "estimated" if log.propensity is None else "logged"
        method = f"the doubly robust method with {propensities} propensities"
        candidate = self.prepared.candidate
        if candidate is not None:  # the scorer asks a policy about the test's rows alone
            baselines = baselines | {"candidate": lambda *_: candidate.action[self.prepared.rows[split]]}
        if not len(self.prepared.rows["train"]):
            return estimated_test(scorer, policy, baselines, method, propensities)
        means = self._scorer("train").action_means()
        rivals = {
            "best_single_action": _greedy(lambda rows, _: np.tile(np.nan_to_num(means), (len(rows), 1))),
            "reward_model": _greedy(self._models.supported_rewards),
        }
        result = estimated_test(scorer, policy, baselines | rivals, method, propensities)
        gain = result.findings["gains"]["best_single_action"]
        result.findings["best_single_action"] = {"action": self.names[means.argmax()], **gain}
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


def _mean_reward(policy: Act, log: Decisions, rewards: Array) -> float:
    return float(rewards[np.arange(len(log)), policy(log.observation, log.mask)].mean())


def _greedy(rewards_of: Callable[[Array, Array | None], Array]) -> Act:
    """Make the policy that takes, of the allowed actions, the one with the highest expected reward."""

    def policy(observations: Array, mask: Array | None = None, /) -> Array:
        rewards = rewards_of(observations, mask)
        action: Array = (rewards if mask is None else np.where(mask, rewards, -np.inf)).argmax(1)
        return action

    return policy
