"""Attention over a packed prefix tree, at the cost of the tree and not of the row's length squared.

Stock models call `tree_attention` through transformers' `AttentionInterface`, so no model is rewritten.
"""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from functools import cache, cached_property, partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.attention.flex_attention import BlockMask
from torch.utils.checkpoint import checkpoint

from litpolicy.lm.kernels.segments import Segments, parents_of
from litpolicy.runtime.machine.process import without_cudnn_attention

from . import cpu_tree, flex
from .cpu_blocks import Block, BlockAttention

NAME = "litpolicy_tree"
QUERY_BLOCK = 192  # larger blocks waste work on masked pairs, smaller ones on calls
MOST_KEYS_OF_A_KEPT_BIAS = 4096


@dataclass(frozen=True)
class Past:
    """The tokens of a tree whose keys and values are known. The model runs on the others alone, without a gradient."""

    layers: list[tuple[Tensor, Tensor]]  # for each call, (heads, slots, size)
    slots: Tensor  # (length,): where in those each token is; any slot for a fresh one
    fresh: Tensor  # (fresh tokens,): where in the tree they are
    # For recurrent layers, each fresh token's parent: another of them, ROOT, or a known state.
    parents: Sequence[int] = ()
    states: Sequence[Tensor] = ()  # for each convolution and scan, (known states, …)

    def completed(self, call: int, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        """Extend the fresh tokens' keys and values to those of the whole tree."""
        keys, values = (store[None].index_select(2, self.slots) for store in self.layers[call])
        return keys.index_copy_(2, self.fresh, key), values.index_copy_(2, self.fresh, value)


@dataclass
class Tree:
    """One pass's layout. Token i sees token j if j <= reach[i] and i < end[j].

    Attributes:
        reach: (length,), the last place that each token may see. That is its own, except in a picture whose tokens all
            see each other, where it is the picture's last. Such a run never branches. None: every token's is its own.
    """

    depth: Tensor
    end: Tensor
    flex: bool = False
    proven: dict[int | None, set[Hashable]] = field(default_factory=dict)  # FlexAttention's kinds of input, by window
    windows_seen: list[int | None] = field(default_factory=list)  # one entry for each call, for the self-check
    kept: list[tuple[Tensor, Tensor]] | None = None  # if a list, it collects each call's keys and values
    past: Past | None = None
    reach: Tensor | None = None
    # A sharded pass cannot start again. This is then told of a failure, and that kind of layer goes on without.
    on_flex_error: Callable[[Exception], None] | None = None
    failed_windows: set[int | None] = field(default_factory=set)
    mixing_calls: int = 0  # of recurrent layers' convolutions and scans, for the self-check
    kept_at: Sequence[int] = ()  # of the tokens that run, those after which their states are collected
    states: list[Tensor] = field(default_factory=list)  # for each such call, (kept tokens, …)
    _blocks: dict[tuple[torch.dtype, int | None], list[Block]] = field(default_factory=dict)
    _flex_masks: dict[int | None, BlockMask] = field(default_factory=dict)

    @cached_property
    def segments(self) -> Segments:
        """The runs of tokens without a branch, for recurrent layers."""
        parents = parents_of(self.depth.tolist()) if self.past is None else self.past.parents
        return Segments.of(parents, self.kept_at, self.depth.device)

    def next_known_states(self) -> Sequence[Tensor]:
        """Count a call of a convolution or a scan, and return the states that it goes on from."""
        self.mixing_calls += 1
        return self.past.states[self.mixing_calls - 1].unbind() if self.past and self.past.states else ()

    def start_again_without_flex(self) -> None:
        """Forget what an unfinished forward has left here."""
        self.flex = False
        self.windows_seen.clear()
        self.mixing_calls = 0
        self.states.clear()
        if self.kept is not None:
            self.kept.clear()

    def visibility(self, window: int | None) -> cpu_tree.Visibility:
        """Gather what decides which keys each query sees."""
        index = torch.arange(len(self.end), device=self.end.device)
        place = index if self.past is None else self.past.fresh
        return cpu_tree.Visibility(place, index if self.reach is None else self.reach, self.end, self.depth, window)

    def blocks(self, window: int | None, dtype: torch.dtype) -> list[Block]:
        """Cut the row into blocks of queries, each with the keys that it sees."""
        if (dtype, window) not in self._blocks:
            index = torch.arange(len(self.end), device=self.end.device)
            asking, reach, *_ = self.visibility(window)
            sees = partial(_visible, self.depth, self.end, reach, window)
            blocks = []
            for number, queries in enumerate(asking.split(QUERY_BLOCK)):
                # Before the block's first token, only its ancestors.
                keys = index[(index <= reach[queries].max()) & (self.end > queries[0])]
                keys = keys[sees(queries[:, None], keys).any(0)]
                # All the biases together grow with the length squared. A GPU makes each anew in no time.
                bias = partial(_bias, sees, queries, keys, dtype)
                is_kept = keys.is_cpu and len(keys) <= MOST_KEYS_OF_A_KEPT_BIAS
                start = number * QUERY_BLOCK
                blocks.append(Block(slice(start, start + len(queries)), keys, cache(bias) if is_kept else bias))
            self._blocks[dtype, window] = blocks
        return self._blocks[dtype, window]

    def block_mask(self, window: int | None) -> BlockMask:
        """Make FlexAttention's mask, over the row padded to its bucket. Padding sees only itself."""
        if window not in self._flex_masks:
            length = len(self.end)
            size = flex.bucket(len(self.end))
            depth = functional.pad(self.depth, (0, size - length))
            index = torch.arange(size, device=self.end.device)
            end = torch.cat([self.end, index[length:] + 1])
            reach = index if self.reach is None else torch.cat([self.reach, index[length:]])
            start = torch.arange(0, size, flex.BLOCK, device=end.device)
            ends = end.view(-1, flex.BLOCK)
            furthest = reach.view(-1, flex.BLOCK).amax(1)
            touched = (start <= furthest[:, None]) & (ends.amax(1) > start[:, None])  # (query blocks, key blocks)
            whole = (start < start[:, None]) & (ends.amin(1) >= start[:, None] + flex.BLOCK) & (window is None)
            self._flex_masks[window] = BlockMask.from_kv_blocks(
                *_listed(touched & ~whole),
                *_listed(whole),
                BLOCK_SIZE=flex.BLOCK,
                mask_mod=lambda batch, head, query, key: _visible(depth, end, reach, window, query, key),
                seq_lengths=(size, size),
            )
        return self._flex_masks[window]


def _visible(depth: Tensor, end: Tensor, reach: Tensor, window: int | None, query: Tensor, key: Tensor) -> Tensor:
    on_its_path = (key <= reach[query]) & (query < end[key])
    return on_its_path if window is None else on_its_path & (depth[query] - depth[key] < window)


def _bias(sees: Callable[[Tensor, Tensor], Tensor], queries: Tensor, keys: Tensor, dtype: torch.dtype) -> Tensor:
    return torch.where(sees(queries[:, None], keys), 0, -torch.inf).to(dtype)


def _listed(blocks: Tensor) -> tuple[Tensor, Tensor]:
    order = blocks.int().argsort(dim=1, descending=True, stable=True)
    return blocks.sum(1).int()[None, None], order.int()[None, None]


def tree_attention(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    *,
    tree: Tree,
    dropout: float = 0.0,
    scaling: float | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    **others: object,
) -> tuple[Tensor, None]:
    """Attend from each token to its ancestors in the tree, and to the rest of its picture.

    (1, heads, length, size) -> (1, length, heads, size). Keys and values may have fewer heads.
    """
    if attention_mask is not None or others.get("s_aux") is not None or others.get("position_bias") is not None:
        raise NotImplementedError("its attention has a bias of its own")
    tree.windows_seen.append(sliding_window)
    scale = query.shape[-1] ** -0.5 if scaling is None else scaling
    if torch.is_autocast_enabled(query.device.type):  # rotary embeddings leave queries and keys in fp32
        query, key, value = (x.to(torch.get_autocast_dtype(query.device.type)) for x in (query, key, value))
    if tree.past is not None:
        key, value = tree.past.completed(len(tree.windows_seen) - 1, key, value)
    if tree.kept is not None:
        tree.kept.append((key, value))
    if tree.flex and not dropout and sliding_window not in tree.failed_windows:
        proven = tree.proven.setdefault(sliding_window, set())
        try:
            output = flex.attend((query, key, value), tree.block_mask(sliding_window), scale, softcap, proven)
            return output.transpose(1, 2).contiguous(), None
        except flex.FlexError as error:
            if tree.on_flex_error is None:
                raise
            tree.on_flex_error(error)
            tree.failed_windows.add(sliding_window)
    if query.device.type == "cpu" and softcap is None and not dropout and value.shape == key.shape:
        query, key, value = (x[0].transpose(0, 1).contiguous() for x in (query, key, value))
        return _on_a_cpu(query, key, value, tree, sliding_window, scale)[None], None
    blocks = tree.blocks(sliding_window, query.dtype)
    attend: Callable[..., Tensor] = _dense
    if torch.is_grad_enabled():  # autograd would keep every block's gathered keys, which grows with the length squared
        attend = partial(checkpoint, _dense, use_reentrant=False, preserve_rng_state=bool(dropout))
    outputs = [
        attend(queries, key, value, block, scale, softcap, dropout).transpose(1, 2)
        for queries, block in zip(query.split(QUERY_BLOCK, 2), blocks, strict=True)
    ]
    return torch.cat(outputs, 1), None


def _on_a_cpu(query: Tensor, key: Tensor, value: Tensor, tree: Tree, window: int | None, scale: float) -> Any:
    """Attend in C, or else through torch's kernel: (length, heads, size) -> the same."""
    if cpu_tree.suits(query, key):
        sees = tree.visibility(window)
        return cpu_tree.CompiledAttention.apply(query, key, value, sees, scale)  # type: ignore[no-untyped-call]
    blocks = tree.blocks(window, query.dtype)
    return BlockAttention.apply(query, key, value, blocks, scale)  # type: ignore[no-untyped-call]


def _dense(
    query: Tensor, key: Tensor, value: Tensor, block: Block, scale: float, cap: float | None, dropout: float
) -> Tensor:
    """Attend from one block of queries to the keys that it sees."""
    repeats = query.shape[1] // key.shape[1]
    key, value = (x.index_select(2, block.keys).repeat_interleave(repeats, 1) for x in (key, value))
    if cap is None:
        with without_cudnn_attention():  # nearly every block has a shape of its own
            return functional.scaled_dot_product_attention(query, key, value, block.bias(), dropout, scale=scale)
    scores = (query @ key.mT * (scale / cap)).tanh() * cap
    weights = (scores + block.bias()).softmax(-1, dtype=torch.float32).to(value.dtype)
    return functional.dropout(weights, dropout) @ value
