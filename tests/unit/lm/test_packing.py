import random

import pytest
import torch
from torch.nn.attention.flex_attention import create_block_mask

from litpolicy.lm.kernels import head
from litpolicy.lm.kernels.attention import tree as attention
from litpolicy.lm.packing import Tokens, padded_passes, tree_passes


def random_batch(seed, longest=7):
    """A small alphabet, so that prefixes are shared and sequences repeat; targets anywhere."""
    rng, batch = random.Random(seed), {}
    for index in range(rng.randint(1, 12)):
        tokens = Tokens.of([rng.choice([1, 300])], rng.choices([1, 2, 300], k=rng.randint(1, longest)))
        tokens.is_target[1:] = [rng.random() < 0.6 for _ in tokens.ids[1:]]
        tokens.is_target[rng.randrange(1, len(tokens.ids))] = True
        batch[index] = tokens
    return batch


def context(work, position):
    """The tokens that a position sees."""
    if work.mask is not None:
        row, column = divmod(position, work.ids.shape[1])
        return work.ids[row, : column + 1].tolist()
    seen = [j for j in range(position + 1) if position < work.end[j]]
    assert work.depth[seen].tolist() == list(range(len(seen)))
    return work.ids[0, seen].tolist()


@pytest.mark.parametrize("layout", [tree_passes, padded_passes])
@pytest.mark.parametrize("seed", range(40))
def test_every_target_is_predicted_once_from_exactly_its_own_prefix(layout, seed):
    batch, budget = random_batch(seed), random.Random(seed).choice([1, 5, 12, 1000])
    passes = list(layout(batch, budget))
    assert sorted(index for work in passes for index in work.sequences) == list(batch)
    for work in passes:
        assert work.ids.numel() <= budget or len(work.sequences) == 1
        expected = [batch[i].ids[: p + 1].tolist() for i in work.sequences for p in batch[i].is_target.nonzero()[0]]
        found = [[*context(work, p), t] for p, t in zip(work.predictor.tolist(), work.target.tolist(), strict=True)]
        assert found == expected


@pytest.mark.parametrize("seed", range(20))
def test_each_distinct_token_is_computed_once(seed):
    batch = random_batch(seed)
    (work,) = tree_passes(batch, 1000)
    needed = {tuple(t.ids[:end]) for t in batch.values() for end in range(1, t.is_target.nonzero()[0][-1] + 1)}
    assert work.ids.shape == (1, len(needed))


def long_tree(flex):
    batch = {i: Tokens.of([i % 2] * 290, [i + 2] * (40 + 37 * i)) for i in range(5)}
    (work,) = tree_passes(batch, 10**6)
    return attention.Tree(work.depth, work.end, flex)


@pytest.mark.filterwarnings("ignore:flex_attention called without")
@pytest.mark.parametrize("flex", [False, True])
@pytest.mark.parametrize(("window", "cap"), [(None, None), (50, None), (None, 1.5)])
def test_tree_attention_equals_a_dense_mask(flex, window, cap):
    tree = long_tree(flex)
    index = torch.arange(len(tree.end))
    query, (key, value) = torch.randn(1, 4, len(index), 16), torch.randn(2, 1, 2, len(index), 16)
    mask = (
        (index <= index[:, None]) & (index[:, None] < tree.end) & (tree.depth[:, None] - tree.depth < (window or 1e9))
    )
    scores = query @ key.repeat_interleave(2, 1).mT / 4
    scores = (scores / cap).tanh() * cap if cap else scores
    expected = scores.masked_fill(~mask, -torch.inf).softmax(-1) @ value.repeat_interleave(2, 1)
    found, _ = attention.tree_attention(None, query, key, value, None, tree=tree, sliding_window=window, softcap=cap)
    torch.testing.assert_close(found.transpose(1, 2), expected, rtol=1e-4, atol=1e-5)


def test_flex_blocks_are_those_that_torch_finds_by_brute_force():
    ours = long_tree(True).block_mask(None)
    brute = create_block_mask(ours.mask_mod, None, None, *ours.seq_lengths, device="cpu")
    assert torch.equal(ours.to_dense(), brute.to_dense())
    assert torch.equal(ours.full_kv_num_blocks, brute.full_kv_num_blocks)
    assert ours.full_kv_num_blocks.sum() > 0
    assert ours.sparsity() > 80


def test_attention_over_unrelated_rows_grows_with_their_number_not_its_square():
    def pairs(count):
        (work,) = tree_passes({i: Tokens.of([i], [5] * 200) for i in range(count)}, 10**6)
        return sum(bias().numel() for *_, bias in attention.Tree(work.depth, work.end).blocks(None, torch.float32))

    assert pairs(40) < 12 * pairs(4)


@pytest.mark.parametrize("rows_in_a_chunk", [1, 3, 100])
def test_the_chunked_head_equals_full_logits(monkeypatch, rows_in_a_chunk):
    monkeypatch.setattr(head, "CHUNK_LOGITS", 11 * rows_in_a_chunk)
    layer, states, sizes = torch.nn.Linear(4, 11), torch.randn(20, 4, requires_grad=True), []
    layer.register_forward_hook(lambda _, inputs, output: sizes.append(len(output)))
    predictor, target, weight = torch.randint(12, (30,)), torch.randint(11, (30,)), torch.randn(30)
    options = {"vocabulary": 11, "temperature": 0.7, "entropy": True}
    log_probs, entropy, is_top = head.score_targets(layer, states, predictor, target, **options)
    assert max(sizes) <= rows_in_a_chunk
    assert sum(sizes) == len(predictor.unique())
    full = torch.distributions.Categorical(logits=layer(states)[predictor] / 0.7)
    torch.testing.assert_close(
        (log_probs, entropy, is_top), (full.log_prob(target), full.entropy(), full.mode == target)
    )
    gradients = [torch.autograd.grad(x @ weight, [states, layer.weight]) for x in (log_probs, full.log_prob(target))]
    torch.testing.assert_close(*gradients)
