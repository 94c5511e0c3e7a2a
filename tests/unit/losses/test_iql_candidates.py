"""IQL's candidates and its closed form, against plain versions."""

import numpy as np
import pytest
import torch
from scipy import stats

from litpolicy.data.decisions import Spaces, Statistics, Transitions
from litpolicy.errors import UsageError
from litpolicy.lightning_modules import IQL
from litpolicy.lightning_modules.offline.exact_value import exact_expectile
from litpolicy.lightning_modules.offline.networks import Spread

SIZE, BATCH = 4, 50
DISCRETE = Spaces(list("wxyz"), list("abc"))
CONTINUOUS = Spaces(list("wxyz"), list("ab"), [-1.0, -1.0], [1.0, 1.0])


def model(spaces=DISCRETE, **settings):
    module = IQL(hidden_dim=16, dropout=0.0, **settings)
    module.build(spaces, Statistics(torch.zeros(SIZE), torch.ones(SIZE), 1.0, 2.0, 3.0))
    module.spread.exponent.data.uniform_(-0.3, 0)
    return module


def batch(spaces=DISCRETE):
    action = torch.randint(3, (BATCH,)) if spaces.discrete else torch.rand(BATCH, 2) * 2 - 1
    states = torch.randn(2, BATCH, SIZE)
    return Transitions(states[0], action, torch.randn(BATCH), states[1], torch.rand(BATCH) < 0.3)


def plain_q(networks, critic, state):
    outputs = [networks.forward_one(state, index) for index in (2 * critic, 2 * critic + 1)]
    return torch.stack([output[:, :3] + output[:, 3:] for output in outputs]).detach()


@pytest.mark.parametrize("expectile", [0.1, 0.5, 0.7, 0.99])
def test_the_exact_expectile_is_scipys(expectile):
    torch.manual_seed(0)
    q, chances = torch.randn(30, 6).mul(3).round(), torch.randn(30, 6).mul(3).softmax(1)
    expected = [
        stats.expectile(row, expectile, weights=each) for row, each in zip(q.numpy(), chances.numpy(), strict=True)
    ]
    assert exact_expectile(q, chances, expectile).tolist() == pytest.approx(expected, abs=1e-3)


def test_q_is_fitted_to_the_expectile_of_the_next_states_actions():
    module, data, losses = model(expectile=[0.9, 0.6]), batch(), []
    chances = module.value.forward_one(data.next_observation).softmax(1).detach().numpy()
    for critic, expectile in enumerate((0.6, 0.9)):
        after = plain_q(module.target_q, critic, data.next_observation).amin(0).numpy()
        value = [stats.expectile(q, expectile, weights=each) for q, each in zip(after, chances, strict=True)]
        target = data.reward / 2 + 0.99 * ~data.terminal * torch.tensor(value)
        q = plain_q(module.q, critic, data.observation)[:, range(BATCH), data.action]
        losses.append((q - target).square().mean(1).sum())
    assert module.losses(data)["q_loss"].item() == pytest.approx(np.mean(losses), rel=1e-4)


def test_each_candidate_is_the_optimum_of_its_weighted_cloning_and_has_its_critics_values():
    torch.manual_seed(0)
    module, state = model(expectile=[0.7, 0.9], temperature=[5, 0, 0.5]), torch.randn(400, SIZE) * 2
    cloned = module.actor.forward_one(state).log_softmax(1)
    settings = [(temperature, critic) for temperature in (0, 0.5, 5) for critic in (0, 1)]
    taken = set()
    for candidate, (temperature, critic) in enumerate(settings):
        q = plain_q(module.target_q, critic, state).mean(0)
        expected = (cloned + temperature * q / module.spread()[critic]).argmax(1).tolist()
        policy = module.candidate_policy(candidate)
        assert policy.act(state.numpy()).tolist() == expected
        np.testing.assert_allclose(policy.values(state.numpy()), 2 * q, atol=1e-5)
        assert module.candidates[candidate].name == f"temperature_{temperature:g}, expectile_{(0.7, 0.9)[critic]}"
        taken.add(tuple(expected))
    assert len(taken) > 3


def test_shifted_rewards_give_no_values():
    with pytest.raises(UsageError, match="shifts the rewards"):
        model(reward_normalisation="standard").candidate_policy(0).values(np.zeros(SIZE))


def test_each_continuous_actor_is_weighted_by_its_own_temperature_and_its_critics_spread():
    module, data = model(CONTINUOUS, temperature=[1, 3]), batch(CONTINUOUS)
    assert module.expectile == [0.7, 0.9]
    pair, losses = torch.cat([data.observation, data.action], 1), []
    for candidate, (temperature, critic) in enumerate([(1, 0), (1, 1), (3, 0), (3, 1)]):
        q = torch.minimum(*(module.target_q.forward_one(pair, 2 * critic + twin) for twin in (0, 1)))
        advantage = (q - module.value.forward_one(data.observation, critic))[:, 0] / module.spread()[critic]
        gaussian = torch.distributions.Normal(module.actor.forward_one(data.observation, candidate).tanh(), 1)
        losses.append(-((temperature * advantage).exp().clamp(max=100) * gaussian.log_prob(data.action).sum(1)).mean())
    torch.testing.assert_close(module.losses(data)["policy_loss"], torch.stack(losses).mean())


def test_the_spread_follows_advantages_of_any_scale():
    spread, advantage = Spread(3), torch.randn(200) * torch.tensor([[1e-3], [1.0], [50.0]])
    optimizer = torch.optim.Adam(spread.parameters(), 1e-2, betas=(0.9, 0.9))
    for _ in range(300):
        optimizer.zero_grad()
        spread.loss(advantage).backward()
        optimizer.step()
    torch.testing.assert_close(spread()[:, 0], advantage.abs().mean(1), rtol=0.1, atol=0)


@pytest.mark.parametrize(
    "settings", [{"expectile": []}, {"expectile": [0.5, 1]}, {"temperature": [1, -1]}, {"temperature": [*range(17)]}]
)
def test_a_bad_list_names_its_key(settings):
    with pytest.raises(UsageError, match=f"model.{next(iter(settings))}"):
        IQL(**settings)
