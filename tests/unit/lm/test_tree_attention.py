"""Tree attention by itself, against one dense mask."""

import pytest
import torch

from litpolicy.lm.kernels.attention import flex
from litpolicy.lm.kernels.attention.tree import Past, Tree, tree_attention
from support.lm.trees import attended, dense_attention, dense_mask, inputs_for, tree_with_pictures


@pytest.mark.parametrize("window", [None, 50])
@pytest.mark.parametrize("softcap", [None, 2.0])
def test_a_pictures_tokens_see_each_other(window, softcap):
    tree = tree_with_pictures()
    found = attended(tree_attention, tree, sliding_window=window, softcap=softcap)
    expected = attended(dense_attention, tree, sliding_window=window, softcap=softcap)
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("window", [None, 50])
def test_flex_attentions_blocks_hold_the_same_mask(window):
    tree = tree_with_pictures()
    mask = tree.block_mask(window)
    index, length = torch.arange(mask.seq_lengths[0]), len(tree.end)

    def spread(counts, listed):
        chosen = torch.arange(listed.shape[-1]) < counts[0, 0, :, None]
        blocks = torch.zeros_like(chosen).scatter(1, listed[0, 0].long(), chosen)
        return blocks[index // flex.BLOCK][:, index // flex.BLOCK]

    masked = spread(mask.kv_num_blocks, mask.kv_indices) & mask.mask_mod(0, 0, index[:, None], index)
    found = masked | spread(mask.full_kv_num_blocks, mask.full_kv_indices)
    assert torch.equal(found[:length, :length], dense_mask(tree, window))
    assert not found[:length, length:].any()


def test_fresh_tokens_see_their_picture_beside_known_ones():
    tree = tree_with_pictures()
    query, key, value = (x.detach() for x in inputs_for(tree))
    expected, _ = dense_attention(None, query, key, value, None, tree=tree)
    fresh = torch.cat([torch.arange(40, 260), torch.arange(330, 520)])
    tree.past = Past([(key[0], value[0])], torch.arange(len(tree.end)).index_fill(0, fresh, 0), fresh)
    found, _ = tree_attention(None, *(x[:, :, fresh] for x in (query, key, value)), None, tree=tree)
    torch.testing.assert_close(found, expected[:, fresh], rtol=1e-4, atol=1e-5)


def test_the_backward_pass_drops_what_the_forward_pass_did():
    """The output is linear in the values, so their gradient gives it back only under the same dropout."""
    tree = Tree(torch.arange(300), torch.full((300,), 300))
    query, key, value = inputs_for(tree)
    total = tree_attention(None, query, key, value, None, tree=tree, dropout=0.5)[0].sum()
    total.backward()
    torch.testing.assert_close((value.grad * value).sum(), total, rtol=1e-4, atol=1e-2)
