"""Score policies in their task: to choose among them in validation, and beside behaviour cloning in the test."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from litpolicy.data.decisions import Act, Evaluation
from litpolicy.datamodules.offline import OfflineData
from litpolicy.runtime.messages import progress
from litpolicy.runtime.types import Metrics
from litpolicy.tasks.policy.greedy import Policy
from litpolicy.tasks.policy.layers import copy_layers

from .candidates.choice import Candidate, Choice, shortlist
from .networks import Actor
from .scalers import ObservationScaler

CLONING_EPOCH = 200  # the updates that count as an epoch of a large log
CLONING_BATCH = 512


@dataclass(frozen=True)
class PolicyEvaluator:
    """Runs the policies of some candidates in the task of their data, on the first `share` of a held-out split."""

    data: OfflineData[Any]
    candidates: Sequence[Candidate]
    policies: Sequence[Policy]
    share: float = 1.0

    def select(self, means: Metrics) -> tuple[Choice, Evaluation]:
        """Choose by the validation's means, and then in the task. Only evidence displaces the data's default action."""
        places = shortlist(self.candidates, means)
        acts: list[Act] = [self.policies[place].act for place in places]
        choice = Choice(places[self.data.choose(acts, self.share) if len(acts) > 1 else 0])
        evaluation = self.validate(choice)
        action = self.data.default_action
        if action is None or self.data.is_convincing(evaluation.metrics, len(self.candidates)):
            return choice, evaluation
        choice = choice._replace(action=action)
        default = self.validate(choice)
        default.metrics["evidence"] = evaluation.metrics["evidence"]
        return choice, default

    def validate(self, choice: Choice) -> Evaluation:
        """Score a policy on the validation split."""
        return self._run("val", choice, {})

    def test(self, choice: Choice, scaler: ObservationScaler, sizes: list[int], seed: int) -> Evaluation:
        """Score a policy on the test split, beside behaviour cloning with a network of these sizes and this seed."""
        policy = self.policies[choice.candidate]
        baselines: dict[str, Act] = {}
        if self.data.size("train") and self.data.cloning_epochs:
            clone = clone_behaviour(self.data, scaler, sizes, seed)
            baselines["behaviour_cloning"] = replace(policy, layers=copy_layers(clone, 0)).act
        evaluation = self._run("test", choice, baselines)
        findings = evaluation.findings | choice.describe(self.candidates, policy)
        if self.data.default_action is not None:
            findings["is_withheld"] = not self.data.has_passed(findings)
        return replace(evaluation, findings=findings)

    def _run(self, split: str, choice: Choice, baselines: dict[str, Act]) -> Evaluation:
        act = choice.of(self.policies[choice.candidate]).act
        return self.data.evaluate(split, act, baselines, self.share)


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
