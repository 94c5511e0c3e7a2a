"""A new offline algorithm, outside the package: conservative Q-learning (Kumar et al. 2020) for discrete actions.

litpolicy fit --config iql_logs.yaml --model cql.CQL
"""

import torch
from torch.nn import functional

from litpolicy.errors import UsageError
from litpolicy.lightning_modules import OfflineAlgorithm


def allowed(values, mask):
    """Give the actions that a mask forbids a value of minus infinity."""
    return values if mask is None else values.masked_fill(~mask, -torch.inf)


class CQL(OfflineAlgorithm):
    """Double Q-learning, with a penalty on the values of actions that the log did not take.

    Args:
        penalty: The weight of that penalty. At 0 this is plain double Q-learning.
    """

    metric_names = ("td_loss", "conservative_loss", "value")

    def __init__(self, penalty: float = 0.01, **settings):
        super().__init__(**settings)
        self.penalty = penalty

    def make_networks(self):
        if not self.spaces.discrete:
            raise UsageError("This CQL takes discrete actions only.")
        self.actor = self.new_actor()  # its outputs are Q values, so its greedy action is the policy
        self.target = self.target_of(self.actor)

    def losses(self, batch):
        state, action, reward, next_state, terminal, mask = self.scaled(batch)
        values = self.actor(state)[0]  # (batch, actions)
        logged_value = values.gather(1, action)[:, 0]

        with torch.no_grad():
            next_action = self.actor(next_state)[0].argmax(1, keepdim=True)
            next_value = self.target(next_state)[0].gather(1, next_action)[:, 0]
            target = reward + self.gamma * (1 - terminal) * next_value

        gap = allowed(values, mask).logsumexp(1) - logged_value
        return {
            "td_loss": functional.smooth_l1_loss(logged_value, target),
            "conservative_loss": self.penalty * gap.mean(),
            "value": logged_value.mean(),
        }
