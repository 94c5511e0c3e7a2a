"""A prefix tree with pictures in it, and attention over it with one dense mask."""

import torch

from litpolicy.lm.kernels.attention.tree import Tree

PICTURES = ((100, 240), (370, 400), (405, 410))  # two cross the blocks of both kinds of attention


def tree_with_pictures(device="cpu", **options):
    """A stem of 260 tokens with branches of 70 and 130, and a second root of 60."""
    depth = torch.cat([torch.arange(330), torch.arange(260, 390), torch.arange(60)])
    end = torch.tensor([460] * 260 + [330] * 70 + [460] * 130 + [520] * 60)
    reach = torch.arange(520)
    for start, stop in PICTURES:
        reach[start:stop] = stop - 1
    return Tree(depth.to(device), end.to(device), reach=reach.to(device), **options)


def dense_mask(tree, window):
    index = torch.arange(len(tree.end), device=tree.end.device)
    mask = (index <= index[:, None]) & (index[:, None] < tree.end)
    for start, stop in PICTURES:
        mask[start:stop, start:stop] = True
    return mask if window is None else mask & (tree.depth[:, None] - tree.depth < window)


def dense_attention(module, query, key, value, mask, *, tree, sliding_window=None, softcap=None):
    key, value = (x.repeat_interleave(query.shape[1] // x.shape[1], 1) for x in (key, value))
    scores = query @ key.mT * query.shape[-1] ** -0.5
    scores = scores if softcap is None else (scores / softcap).tanh() * softcap
    weights = scores.masked_fill(~dense_mask(tree, sliding_window), -torch.inf).softmax(-1)
    return (weights @ value).transpose(1, 2), None


def inputs_for(tree):
    generator = torch.Generator().manual_seed(0)
    made = (torch.randn(1, heads, len(tree.end), 16, generator=generator) for heads in (4, 2, 2))
    return [x.to(tree.end.device).requires_grad_() for x in made]


def attended(attention, tree, **options):
    """The output, and the gradients of the queries, keys and values."""
    inputs = inputs_for(tree)
    output, _ = attention(None, *inputs, None, tree=tree, **options)
    return [output, *torch.autograd.grad(output.square().sum(), inputs)]
