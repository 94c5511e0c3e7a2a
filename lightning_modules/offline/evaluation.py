"""Score policies in their task: to choose among them in validation, and beside behaviour cloning in the test."""

from dataclasses import dataclass, replace
from typing import Any

import torch

from litpolicy.data.decisions import Act, Evaluation
from litpolicy.datamodules.offline import OfflineData
from litpolicy.runtime.messages import progress
from litpolicy.runtime.types import Metrics

from .choice import CandidatePolicies, Choice
from .networks import Actor
from .scalers import ObservationScaler

CLONING_EPOCH = 200  # the updates that count as an epoch of a large log
CLONING_BATCH = 512


@dataclass(frozen=True)
class PolicyEvaluator:
    """Runs candidates in the task of their data, on the first `share` of a held-out split."""

    data: OfflineData[Any]
    candidates: CandidatePolicies
    share: float = 1.0

    def select(self, means: Metrics) -> tuple[Choice, Evaluation]:
        """Choose by the validation's means. Where the data has a default action, only evidence displaces that."""
        choice = self.candidates.best(means)
        evaluation = self.validate(choice)
        action = self.data.default_action
        if action is None or self.data.is_convincing(evaluation.metrics, len(self.candidates.names)):
            return choice, evaluation
        choice = choice._replace(action=action)
        default = self.validate(choice)
        default.metrics["evidence"] = evaluation.metrics["evidence"]
        return choice, default

    def validate(self, choice: Choice) -> Evaluation:
        """Score a policy on the validation split."""
        return self._run("val", choice, {})

    def test(self, choice: Choice, sizes: list[int], seed: int) -> Evaluation:
        """Score a policy on the test split, beside behaviour cloning with a network of these sizes and this seed."""
        baselines: dict[str, Act] = {}
        if self.data.size("train"):
            clone = clone_behaviour(self.data, self.candidates.scaler, sizes, seed)
            baselines["behaviour_cloning"] = replace(self.candidates, actor=clone).policy(Choice()).act
        evaluation = self._run("test", choice, baselines)
        findings = evaluation.findings | self.candidates.describe(choice)
        if self.data.default_action is not None:
            findings["is_withheld"] = not self.data.has_passed(findings)
        return replace(evaluation, findings=findings)

    def _run(self, split: str, choice: Choice, baselines: dict[str, Act]) -> Evaluation:
        act = self.candidates.policy(choice).act
        evaluation = self.data.evaluate(split, act, baselines, self.share)
        return replace(evaluation, examples=self.data.splits.examples(split, act, self.data.device))


def clone_behaviour(data: OfflineData[Any], scaler: ObservationScaler, sizes: list[int], seed: int) -> Actor:
    """Fit a network to the training split's actions by maximum likelihood, to show what copying the log is worth."""
    count = data.size("train")
    spaces = data.spaces()
    updates = max(50, data.cloning_epochs * min(CLONING_EPOCH, count // CLONING_BATCH))
    with torch.inference_mode(False), torch.enable_grad(), torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        network = Actor(sizes, spaces).to(data.device)
        optimizer = torch.optim.Adam(network.parameters(), lr=1e-3)
        for _ in progress(range(updates), "Behaviour cloning", "update"):
            batch = data.fetch("train", torch.randint(count, (CLONING_BATCH,)))
            log_prob, _ = network.log_prob(scaler(batch.observation), spaces.unit(batch.action), batch.mask)
            torch.autograd.backward(-log_prob.mean())
            optimizer.step()
            optimizer.zero_grad()
    return network
