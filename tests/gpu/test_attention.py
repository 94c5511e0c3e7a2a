"""Tree attention on a GPU, with FlexAttention and without."""

import pytest
import torch
from torch.nn import functional

from litpolicy.lm.kernels.attention.tree import Tree, tree_attention
from support.lm.trees import attended, dense_attention, inputs_for, tree_with_pictures


@pytest.mark.parametrize(("flex", "window"), [(True, None), (True, 50), (False, 50)])
def test_a_pictures_tokens_see_each_other(flex, window):
    tree = tree_with_pictures("cuda", flex=flex)
    found, expected = (attended(one, tree, sliding_window=window) for one in (tree_attention, dense_attention))
    torch.testing.assert_close(found, expected, rtol=1e-2, atol=1e-2)


def test_without_flex_attention_a_layer_keeps_little_more_than_its_output():
    tree = Tree(torch.arange(2000, device="cuda"), torch.full((2000,), 2000, device="cuda"))
    inputs = inputs_for(tree)
    before = torch.cuda.memory_allocated()
    output, _ = tree_attention(None, *inputs, None, tree=tree)
    assert output.nbytes <= torch.cuda.memory_allocated() - before < 1.5 * output.nbytes


def test_blocks_never_reach_cudnn_which_would_plan_for_each_shape(monkeypatch):
    own, allowed = functional.scaled_dot_product_attention, []

    def noting(*arguments, **options):
        allowed.append(torch.backends.cuda.cudnn_sdp_enabled())
        return own(*arguments, **options)

    monkeypatch.setattr(functional, "scaled_dot_product_attention", noting)
    attended(tree_attention, tree_with_pictures("cuda"))
    assert allowed == [False] * 6  # three blocks, forward and backward
    assert torch.backends.cuda.cudnn_sdp_enabled()
