import pytest
import torch
from torch import nn

from litpolicy.data.decisions import AllActions, Spaces, Statistics, Transitions
from litpolicy.lightning_modules import IQL
from litpolicy.lightning_modules.iql import expectile_loss, policy_loss, td_target
from litpolicy.runtime.machine import products
from litpolicy.runtime.networks import MLPs, dropout
from litpolicy.tasks.policy.greedy import Policy

SIZE, ACTIONS, BATCH = 12, 5, 64
t = torch.tensor


def model(**settings):
    module = IQL(**{"hidden_dim": 32, "dropout": 0.0, "plain": True, **settings})
    spaces = Spaces([f"x{i}" for i in range(SIZE)], [f"a{i}" for i in range(ACTIONS)])
    module.build(spaces, Statistics(torch.zeros(SIZE), torch.ones(SIZE), 0.0, 1.0, 1.0))
    torch.manual_seed(0)
    for parameter in module.target_q.parameters():  # far enough from Q for some weights to reach their cap
        parameter.add_(torch.randn_like(parameter) * 0.3)
    module.target_q.biases[-1].add_(2)
    return module


def batch():
    states, terminal = torch.randn(2, BATCH, SIZE), torch.rand(BATCH) < 0.3
    return Transitions(states[0], torch.randint(ACTIONS, (BATCH,)), torch.randn(BATCH), states[1], terminal)


def plain(networks, index=0):
    layers = []
    for weight, bias in zip(networks.weights, networks.biases, strict=True):
        layers += [nn.Linear(*weight.shape[1:]), nn.ReLU()]
        layers[-2].load_state_dict({"weight": weight[index].T, "bias": bias[index, 0]})
    return nn.Sequential(*layers[:-1])


def test_worked_values():
    assert expectile_loss(t([2.0]), 0.7) == pytest.approx(2.8)
    assert expectile_loss(t([-2.0]), 0.7) == pytest.approx(1.2)
    assert policy_loss(t([-1.0]), t([0.5]), 3.0, 100.0) == pytest.approx(4.48169)
    assert policy_loss(t([-1.0]), t([2.0]), 3.0, 100.0) == pytest.approx(100)
    assert td_target(t([1.0, 1.0]), t([False, True]), t([10.0, 10.0]), 0.9).tolist() == pytest.approx([10, 1])


def test_losses_and_gradients_equal_torchrl():
    from tensordict import TensorDict
    from tensordict.nn import TensorDictModule
    from torchrl.modules import ProbabilisticActor
    from torchrl.objectives import DiscreteIQLLoss, SoftUpdate

    ours, data = model(), batch()

    def wrapped(networks, key):
        return TensorDictModule(plain(networks), ["observation"], [key])

    peer = DiscreteIQLLoss(
        ProbabilisticActor(
            wrapped(ours.actor, "logits"), ["logits"], distribution_class=torch.distributions.Categorical
        ),
        wrapped(ours.q, "state_action_value"),
        wrapped(ours.value, "state_value"),
        action_space="categorical",
        loss_function="l2",
        temperature=3.0,
        expectile=0.7,
    )
    peer.make_value_estimator(gamma=0.99)
    SoftUpdate(peer, tau=0.005)

    def pairs(networks, parameters):
        leaves = {key[-2:]: value for key, value in parameters.items(True, True)}
        for layer, (weight, bias) in enumerate(zip(networks.weights, networks.biases, strict=True)):
            yield weight, leaves[str(2 * layer), "weight"], lambda x: x.mT
            yield bias, leaves[str(2 * layer), "bias"], lambda x: x[:, 0]

    for networks, parameters in (
        (ours.q, peer.qvalue_network_params),
        (ours.target_q, peer.target_qvalue_network_params),
    ):
        for mine, theirs, shaped in pairs(networks, parameters):
            theirs.data.copy_(shaped(mine))
    ended = data.terminal[:, None]
    after = {"observation": data.next_observation, "reward": data.reward[:, None], "terminated": ended}
    after["done"] = ended | (torch.rand(BATCH, 1) < 0.3)  # timeouts, which must change nothing
    expected = peer(TensorDict({"observation": data.observation, "action": data.action, "next": after}, [BATCH]))
    found = ours.losses(data)

    advantage = ours.target_q(data.observation).amin(0).gather(1, data.action[:, None]) - ours.value(data.observation)
    assert 0 < ((3 * advantage).exp() > 100).float().mean() < 1
    names = {"q_loss": "loss_qvalue", "v_loss": "loss_value", "policy_loss": "loss_actor"}
    for mine, theirs in names.items():
        torch.testing.assert_close(found[mine], expected[theirs], rtol=1e-5, atol=1e-6)
    sum(found[name] for name in names).backward()
    sum(expected[name] for name in names.values()).backward()
    trained = (
        (ours.q, ours.value, ours.actor),
        (peer.qvalue_network_params, peer.value_network_params, peer.actor_network_params),
    )
    for networks, parameters in zip(*trained, strict=True):
        for mine, theirs, shaped in pairs(networks, parameters):
            torch.testing.assert_close(shaped(mine.grad).reshape(theirs.shape), theirs.grad, rtol=1e-5, atol=1e-5)


def test_columns_shaped_n_by_1_do_not_broadcast():
    module, flat = model(), batch()
    tall = flat._replace(action=flat.action[:, None], reward=flat.reward[:, None], terminal=flat.terminal[:, None])
    torch.testing.assert_close(module.losses(tall), module.losses(flat))


def test_dropout_never_reaches_the_advantage():
    module, data = model(dropout=0.5).train(), batch()
    first, second = module.losses(data), module.losses(data)
    assert first["v_loss"] == second["v_loss"]
    assert first["q_loss"] != second["q_loss"]


def test_dropout_drops_its_share_in_every_position_and_keeps_the_mean():
    torch.manual_seed(0)
    result = dropout(torch.ones(50_001, 5), 0.1)
    assert (result == 0).float().mean(0).tolist() == pytest.approx([0.1] * 5, abs=0.006)
    assert result.mean() == pytest.approx(1, abs=0.003)


def test_stacked_networks_equal_separate_ones():
    networks, x = MLPs(3, [SIZE, 8, 8, 2]), torch.randn(7, SIZE)
    torch.testing.assert_close(networks(x), torch.stack([plain(networks, i)(x) for i in range(3)]))


@pytest.mark.skipif(not products.has_onednn(), reason="this CPU has one library for products")
def test_networks_run_one_by_one_through_onednn_equal_stacked_ones(monkeypatch):
    networks, x, results = MLPs(2, [5, 256, 256, 3]), torch.randn(7, 5), []
    for chosen in (False, True):
        monkeypatch.setattr(products, "LIBRARY", "onednn" if chosen else "torch")
        output = networks(x)
        assert ("Stack" in output.grad_fn.name()) == chosen
        results.append([output, *torch.autograd.grad(output.square().sum(), list(networks.parameters()))])
    torch.testing.assert_close(*results)


def test_the_numpy_policy_acts_as_the_network_does():
    module, x = model(), torch.randn(500, SIZE) * 8
    module.scaler.mean.normal_()
    expected = module.actor(module.scaler(x))[0].argmax(1).tolist()
    assert len(set(expected)) > 1
    policy = Policy.of(module.actor, 0, module.scaler.mean, module.scaler.std, module.spaces)
    assert policy.act(x.numpy()).tolist() == expected


def test_exploding_values_are_warned_about_with_the_reward_scale():
    module = model(reward_scale=4.0)
    module.summarise({"value": 300.0})
    assert not module.warnings
    module.summarise({"value": 3000.0})
    assert "scaled by 4" in module.warnings[0]


def test_continuous_losses_equal_the_plain_formulas():
    module, data = IQL(hidden_dim=16, dropout=0.0, plain=True), batch()
    spaces = Spaces([f"x{i}" for i in range(SIZE)], ["a", "b"], [0.0, -4.0], [10.0, 4.0])
    module.build(spaces, Statistics(torch.zeros(SIZE), torch.ones(SIZE), 0.0, 1.0, 1.0))
    module.actor.log_std.data = t([-1.0, 0.5])
    unit = torch.rand(BATCH, 2) * 2 - 1
    found = module.losses(data._replace(action=unit * t([5, 4]) + t([5, 0])))
    q = torch.stack([plain(module.q, twin)(torch.cat([data.observation, unit], 1))[:, 0] for twin in range(2)])
    value, later = (plain(module.value)(x)[:, 0] for x in (data.observation, data.next_observation))
    gaussian = torch.distributions.Normal(plain(module.actor)(data.observation).tanh(), module.actor.log_std.exp())
    weight = (3 * (q.amin(0) - value)).exp().clamp(max=100)
    torch.testing.assert_close(found["policy_loss"], -(weight * gaussian.log_prob(unit).sum(1)).mean())
    torch.testing.assert_close(
        found["q_loss"], (q - data.reward - 0.99 * ~data.terminal * later).square().mean(1).sum()
    )


@pytest.mark.parametrize(
    ("kind", "seen"), [("std", 1.5), ("standard", 1.0), ("returns", 60.0), ("minus_one", 2.0), ("none", 3.0)]
)
def test_reward_normalisations(kind, seen):
    module, data = model(reward_normalisation=kind), batch()
    module.build(module.spaces, Statistics(torch.zeros(SIZE), torch.ones(SIZE), 1.0, 2.0, 3.0, 50.0))
    module.q.weights[-1].data.zero_(), module.q.biases[-1].data.zero_()
    ended = data._replace(reward=torch.full((BATCH,), 3.0), terminal=torch.ones(BATCH))
    assert module.losses(ended)["q_loss"].item() == pytest.approx(2 * seen**2)


def test_a_batch_of_all_actions_is_the_batch_of_each_of_them():
    ours, logged = model(), batch()
    rewards, next_states = torch.randn(BATCH, ACTIONS), torch.randn(BATCH, ACTIONS, SIZE)
    each = Transitions(
        logged.observation.repeat_interleave(ACTIONS, 0),
        torch.arange(ACTIONS).repeat(BATCH),
        rewards.flatten(),
        next_states.flatten(0, 1),
        torch.zeros(BATCH * ACTIONS),
    )
    expected = ours.losses(each) | {"action_agreement": ours.losses(logged)["action_agreement"]}
    torch.testing.assert_close(
        ours.losses(AllActions(logged.observation, logged.action, rewards, next_states)), expected
    )


def test_candidates_are_trained_as_if_each_were_alone():
    together, data = model(sparsity=[1, 2, 3]), batch()
    losses = together.losses(data)
    sum(value for name, value in losses.items() if name.endswith("loss")).backward()
    alone = model()
    alone.load_state_dict(
        {name: value.chunk(3)[1] if value.ndim == 3 else value for name, value in together.state_dict().items()}
    )
    own = alone.losses(data)
    sum(value for name, value in own.items() if name.endswith("loss")).backward()
    torch.testing.assert_close(losses["q_loss/sparsity_2"], own["q_loss"].detach())
    for many, one in zip(together.trained_parameters(), alone.trained_parameters(), strict=True):
        torch.testing.assert_close(3 * many.grad.chunk(3)[1], one.grad, rtol=1e-4, atol=1e-5)
