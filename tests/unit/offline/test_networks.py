"""The small network, built alone."""

import copy

import torch
from torch import nn

from litpolicy.runtime.networks import MLPs


def test_one_network_and_its_features_agree_with_the_stack():
    networks, x = MLPs(3, [4, 8, 8, 2], activation=torch.tanh), torch.randn(7, 4)
    for index, output in enumerate(networks(x)):
        torch.testing.assert_close(networks.forward_one(x, index), output)
        features = networks.features(x, index)
        assert -1 < features.min() < 0
        torch.testing.assert_close(features @ networks.weights[-1][index] + networks.biases[-1][index], output)


def test_a_target_network_moves_a_share_of_the_way():
    target, goal = MLPs(2, [4, 8, 2]), MLPs(2, [4, 8, 2])
    before = copy.deepcopy(target)
    target.move_towards(goal, 0.25)
    start, end, moved = (nn.utils.parameters_to_vector(one.parameters()) for one in (before, goal, target))
    torch.testing.assert_close(moved, 0.75 * start + 0.25 * end)
