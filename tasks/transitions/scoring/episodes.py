"""Score policies on episodes: by playing them in an environment, or else by fitted Q evaluation."""

import math
from collections.abc import Sequence
from functools import cached_property

import numpy as np

from litpolicy.data.decisions import Act, Evaluation
from litpolicy.runtime.seeds import derive_seed
from litpolicy.runtime.types import Array, Json
from litpolicy.tasks.transitions.environment import GymEnvironment, return_metrics
from litpolicy.tasks.transitions.estimation.comparison import PolicyComparison, best_supported, supported_gain
from litpolicy.tasks.transitions.estimation.episodes import FittedQEvaluation, LoggedEpisodes, StatedPolicy
from litpolicy.tasks.transitions.estimation.estimates import Assessment, interval_of_mean
from litpolicy.tasks.transitions.estimation.q_iteration import FittedQIteration
from litpolicy.tasks.transitions.prepared import PreparedLog
from litpolicy.tasks.transitions.settings import LogSettings

from . import wording
from .findings import estimated_test


class EpisodeEstimator:
    """Estimates discounted returns by fitted Q evaluation on held-out episodes."""

    monitor = "val/supported_gain"

    def __init__(self, prepared: PreparedLog, settings: LogSettings) -> None:
        self.prepared = prepared
        self.gamma = 0.0 if settings.one_step else settings.estimate_gamma
        self.seed = derive_seed(settings.seed, "estimate")
        self._rival_name = "reward_model" if settings.one_step else "fitted_q"
        self._scorers: dict[str, FittedQEvaluation] = {}

    def warnings(self) -> list[str]:
        """Say what is to be known before training."""
        rows = self.prepared.rows
        return ([wording.ESTIMATE_WARNING] if len(rows["val"]) or len(rows["test"]) else []) + self.candidate_warnings()

    def candidate_warnings(self) -> list[str]:
        """Say which of the test's rows the user's own rule cannot be scored on."""
        candidate = self.prepared.candidate
        if candidate is None:
            return []
        is_scored = candidate.is_scored[self.prepared.rows["test"]]
        if not is_scored.any():
            return [wording.UNSCORED_CANDIDATE]
        return [] if is_scored.all() else [wording.candidate_cut_short(int((~is_scored).sum()))]

    def choose(self, policies: Sequence[Act], share: float) -> int:
        """Choose by the validation episodes, allowing for the error of each estimate."""
        return best_supported(self._validate(policies))

    def evaluate(self, split: str, policy: Act, baselines: dict[str, Act], share: float) -> Evaluation:
        """Score a policy beside the log's own. The test adds the baselines and a verdict."""
        if split != "test":
            (found,) = self._validate([policy])
            return Evaluation(found.metrics() | {"supported_gain": supported_gain(found)})
        return self.test(policy, baselines | self.rivals)

    def test(self, policy: Act, baselines: dict[str, Act]) -> Evaluation:
        """Score a policy on the test split, beside the log's own and some baselines."""
        result = estimated_test(self._scorer("test"), policy, baselines, "fitted Q evaluation", "unused")
        self.add_candidate(result.findings, policy)
        return result

    def add_candidate(self, findings: Json, policy: Act) -> None:
        """Add the user's own rule to a test's findings, if there is one. It and the policy are fitted to equal rows."""
        candidate = self.prepared.candidate
        rows = self.prepared.rows["test"]
        if candidate is None or not candidate.is_scored[rows].any():
            return
        is_scored = candidate.is_scored[rows]
        scorer = self._scorer("test")
        if not is_scored.all():
            scorer = FittedQEvaluation(scorer.log.at(is_scored), self.prepared.spaces, self.gamma, self.seed)
        rule = StatedPolicy(candidate.action[rows[is_scored]], candidate.next_action[rows[is_scored]])
        findings["baselines"]["candidate"] = scorer.assess(rule).metrics()
        findings["gains"]["candidate"] = scorer.difference(policy, rule).metrics("gain")
        findings["policy_beside_candidate"] = scorer.assess(policy).metrics()

    @cached_property
    def rivals(self) -> dict[str, Act]:
        """Fitted Q iteration on the training episodes. With a discount of 0, that is a reward model's best action."""
        if not len(self.prepared.rows["train"]):
            return {}
        return {self._rival_name: FittedQIteration(self._rows("train"), self.prepared.spaces, self.gamma, self.seed)}

    def _validate(self, policies: Sequence[Act]) -> list[Assessment]:
        """Fit to the training rows, unless the validation split has more rows to fit to."""
        rows = self.prepared.rows
        if len(rows["train"]) < len(rows["val"]):
            return [self._scorer("val").assess(policy) for policy in policies]
        return self._comparison.assess(policies)

    @cached_property
    def _comparison(self) -> PolicyComparison:
        return PolicyComparison(self._rows("train"), self._rows("val"), self.prepared.spaces, self.gamma, self.seed)

    def _scorer(self, split: str) -> FittedQEvaluation:
        if split not in self._scorers:
            self._scorers[split] = FittedQEvaluation(self._rows(split), self.prepared.spaces, self.gamma, self.seed)
        return self._scorers[split]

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


class EnvironmentScorer:
    """Plays policies in an environment. All meet the same episode seeds, so they are compared episode by episode."""

    monitor = "val/return"

    def __init__(self, prepared: PreparedLog, settings: LogSettings, environment: GymEnvironment) -> None:
        self.prepared = prepared
        self.settings = settings
        self.environment = environment
        self._estimator = EpisodeEstimator(prepared, settings)

    def warnings(self) -> list[str]:
        """Say what is to be known of the user's own rule. A measured return needs no caution."""
        return self._estimator.candidate_warnings()

    def choose(self, policies: Sequence[Act], share: float) -> int:
        """Choose the highest return, less its standard error. Of equals, take the middle one."""
        scores = [return_metrics(*self._play("val", policy, share)) for policy in policies]
        lows = np.array([score["return"] - score["return_error"] for score in scores])
        best = np.flatnonzero(lows == lows.max())
        return int(best[len(best) // 2])

    def evaluate(self, split: str, policy: Act, baselines: dict[str, Act], share: float) -> Evaluation:
        """Measure a policy's return. The test adds the baselines and the policy that made the log."""
        returns, lengths = self._play(split, policy, share)
        if split != "test":
            return Evaluation(return_metrics(returns, lengths))
        played = {name: self._play(split, act, share) for name, act in (baselines | self._estimator.rivals).items()}
        logged = self.prepared.log.episode_returns(slice(None))
        findings: Json = {
            "evaluation": f"measured in {self.environment.id}",
            "baselines": {name: return_metrics(*result) for name, result in ({"behaviour": logged} | played).items()},
            "gains": {name: interval_of_mean(returns - other).metrics("gain") for name, (other, _) in played.items()},
        }
        self._estimator.add_candidate(findings, policy)  # a column cannot be played
        return Evaluation(return_metrics(returns, lengths), findings)

    def _play(self, split: str, policy: Act, share: float) -> tuple[Array, Array]:
        episodes = self.settings.test_episodes if split == "test" else self.settings.val_episodes
        return self.environment.play(policy, self.prepared.spaces, split, math.ceil(episodes * share))
