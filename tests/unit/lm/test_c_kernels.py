"""The products and the attention that are compiled from C, against plain ones in double precision."""

import random
import shutil

import pytest
import torch

from litpolicy.lm.kernels.attention import cpu_tree
from litpolicy.lm.kernels.attention.tree import Past, Tree, tree_attention
from litpolicy.lm.packing import Tokens, tree_passes
from litpolicy.runtime.machine import products
from support.lm.trees import attended, dense_attention, inputs_for, tree_with_pictures

pytestmark = pytest.mark.skipif(
    not (shutil.which("cc") and products.has_wide_vectors()), reason="there is no C compiler, or no AVX2"
)


@pytest.fixture(autouse=True)
def at_any_size(monkeypatch):
    monkeypatch.setattr(products, "LIBRARY", "c")
    monkeypatch.setattr(products, "LARGE", 0)
    monkeypatch.setattr(cpu_tree, "NARROWEST", 0)
    threads = torch.get_num_threads()
    yield
    torch.set_num_threads(threads)


@pytest.fixture(params=["cc", "cc -DLANES=16"], ids=["this CPU", "the tiles of AVX-512"])
def compiler(request, monkeypatch):
    monkeypatch.setenv("CC", request.param)
    assert cpu_tree.library() is not None


def laid_out(rng, rows, columns):
    """A matrix that is contiguous, transposed, part of a wider one, strided, or one row repeated."""
    return rng.choice(
        [
            lambda: torch.randn(rows, columns),
            lambda: torch.randn(columns, rows).T,
            lambda: torch.randn(rows, columns + 3)[:, 1:-2],
            lambda: torch.randn(rows, 2 * columns)[:, ::2],
            lambda: torch.randn(columns).expand(rows, columns),
        ]
    )()


def test_products_of_any_shape_and_layout_are_right_on_any_number_of_threads(compiler, monkeypatch):
    monkeypatch.delattr(torch, "addmm")
    rng = random.Random(0)
    torch.manual_seed(0)
    for _ in range(150):
        rows, length, columns = rng.choices([1, 2, 5, 6, 16, 17, 64, 71, 241, 289, 600], k=3)
        left, right, bias = laid_out(rng, rows, length), laid_out(rng, length, columns), torch.randn(columns)
        expected = (left.double() @ right.double()).float()
        torch.set_num_threads(1)
        found = products.times(left, right.T, bias)
        torch.testing.assert_close(found, expected + bias, rtol=1e-5, atol=2e-4)
        torch.set_num_threads(rng.choice([2, 3]))
        assert torch.equal(products.times(left, right.T, bias), found)

        keep = rng.random() < 0.5
        frame = torch.full((rows + 2, columns + 2), 7.0)
        inside = frame[1:-1, 1:-1].fill_(1 if keep else torch.nan)
        products.add_product(inside, left, right, keep=keep)
        torch.testing.assert_close(inside, expected + keep, rtol=1e-5, atol=2e-4)
        inside.fill_(7)
        assert (frame == 7).all()


def test_factors_that_do_not_fit_are_refused():
    with pytest.raises(RuntimeError, match="cannot be multiplied"):
        products.times(torch.ones(3, 40), torch.ones(5, 30))


def plain_attention(query, key, value, tree, window):
    index = torch.arange(len(tree.end))
    sees = (index <= index[:, None]) & (index[:, None] < tree.end) & (tree.depth[:, None] - tree.depth < window)
    key, value = (x.double().repeat_interleave(query.shape[1] // x.shape[1], 1) for x in (key, value))
    scores = query.double() @ key.mT * query.shape[-1] ** -0.5
    return (scores.masked_fill(~sees, -torch.inf).softmax(-1) @ value).transpose(1, 2).float()


@pytest.mark.parametrize("seed", range(6))
def test_attention_over_a_random_tree_has_the_plain_output_and_gradient(compiler, seed):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    torch.set_num_threads(1 + seed % 3)
    sequences = [[]]
    for _ in range(5):
        stem = rng.choice(sequences)[: rng.randrange(600)]
        sequences.append(stem + rng.choices(range(50), k=rng.choice([2, 40, 300])))
    (packed,) = tree_passes({index: Tokens.of(ids, [0]) for index, ids in enumerate(sequences[1:])}, 10**6)
    tree = Tree(packed.depth, packed.end)
    heads, key_heads, size = [(1, 1, 5), (6, 2, 16), (7, 1, 24), (3, 3, 80), (100, 1, 4), (4, 2, 300)][seed]
    window = rng.choice([None, 1, 37])
    inputs = [torch.randn(1, count, len(tree.end), size, requires_grad=True) for count in (heads, key_heads, key_heads)]
    inputs[0] = inputs[0] * rng.choice([1, 30])  # large scores would overflow an exponential that was not shifted

    found, _ = tree_attention(None, *inputs, None, tree=tree, sliding_window=window)
    expected = plain_attention(*inputs, tree, window or len(tree.end))
    assert "Compiled" in found.grad_fn.next_functions[0][0].name()
    given = torch.randn_like(expected)
    results = [[output, *torch.autograd.grad(output, inputs, given)] for output in (found, expected)]
    for one, other in zip(*results, strict=True):
        assert (one - other).norm() <= 2e-5 * (other.norm() + given.norm() * inputs[0].std())


@pytest.mark.parametrize("window", [None, 50])
def test_a_pictures_tokens_see_each_other(window):
    tree = tree_with_pictures()
    found, expected = (attended(way, tree, sliding_window=window) for way in (tree_attention, dense_attention))
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-5)


def test_fresh_tokens_see_known_ones():
    tree = tree_with_pictures()
    query, key, value = (x.detach() for x in inputs_for(tree))
    expected, _ = dense_attention(None, query, key, value, None, tree=tree)
    fresh = torch.cat([torch.arange(40, 260), torch.tensor([329]), torch.arange(330, 520)])
    tree.past = Past([(key[0], value[0])], torch.arange(len(tree.end)).index_fill(0, fresh, 0), fresh)
    found, _ = tree_attention(None, *(x[:, :, fresh] for x in (query, key, value)), None, tree=tree)
    torch.testing.assert_close(found, expected[:, fresh], rtol=1e-4, atol=1e-5)


def test_a_score_that_is_not_a_number_reaches_the_output():
    tree = Tree(torch.arange(40), torch.full((40,), 40))
    query, key, value = (x.detach() for x in inputs_for(tree))
    key[0, :, 20] = torch.nan
    found, _ = tree_attention(None, query, key, value, None, tree=tree)
    assert found[0].isnan().all(2).all(1).tolist() == [False] * 20 + [True] * 20
