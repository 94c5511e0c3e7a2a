import torch

from litpolicy.lightning_modules.core.gradients import clip_and_step, sum_gradients


def test_only_the_weights_whose_gradients_were_summed_are_stepped():
    chosen, other = (torch.nn.Parameter(torch.ones(2)) for _ in range(2))
    optimizer = torch.optim.SGD([chosen, other], lr=0.5)
    (chosen + other).sum().backward()
    clip_and_step(optimizer, [chosen], sum_gradients([chosen], 1), None)
    assert (chosen.tolist(), other.tolist()) == ([0.5, 0.5], [1, 1])
    assert chosen.grad is other.grad is None
