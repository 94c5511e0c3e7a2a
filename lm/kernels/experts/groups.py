"""Ways to multiply each routed token by its own expert's matrix. A row is one token for one of its experts."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor
from torch.nn import functional

from litpolicy.lm.kernels.attention.static_cache import MAX_ROWS
from litpolicy.lm.kernels.four_bits import Chosen
from litpolicy.lm.kernels.fused import add_unbiased
from litpolicy.runtime.machine import products

from .stacks import ALIGNMENT, Stack

ONEDNN_ROWS = 16  # it makes a kernel for each number of rows, so those are rounded up to a multiple of this
LARGEST_STACK = 2**31 - 1  # numbers that bitsandbytes dequantises at once


class ExpertGroup:
    """Rows that are computed together. Each method's `matrices` are those of the `chosen` experts.

    Attributes:
        places: Each row's place among the router's flattened choices.
        tokens: Each row's token.
        experts: Each row's expert, or the one of all rows.
        chosen: The experts whose matrices it needs, as an index into a stack.
    """

    def __init__(self, places: Tensor, tokens: Tensor, experts: Tensor | int, chosen: Chosen) -> None:
        self.places = places
        self.tokens = tokens
        self.experts = experts
        self.chosen = chosen

    def times(self, rows: Tensor, matrices: Tensor) -> Tensor:
        """Multiply each row by its expert's matrix."""
        raise NotImplementedError

    def add_times(self, change: Tensor, rows: Tensor, matrices: Tensor) -> Tensor:
        """Add that product to an adapter's change, which may be overwritten, and is not rounded away in bf16."""
        return add_unbiased(self.times(rows, matrices), change)

    def outer(self, left: Tensor, right: Tensor) -> Tensor:
        """Compute left.T @ right over the rows of each chosen expert."""
        raise NotImplementedError


class _OneExpert(ExpertGroup):
    """The rows of one expert, which stay in a CPU's cache from its first product to its last."""

    def times(self, rows: Tensor, matrices: Tensor) -> Tensor:
        if not _suits_products(rows, matrices):
            return rows @ matrices
        padded = functional.pad(rows, (0, 0, 0, -len(rows) % ONEDNN_ROWS)) if products.LIBRARY == "onednn" else rows
        return products.times(padded, matrices.T)[: len(rows)]

    def add_times(self, change: Tensor, rows: Tensor, matrices: Tensor) -> Tensor:
        if _suits_products(rows, matrices):
            return change.add_(self.times(rows, matrices))
        return change.addmm_(rows, matrices)

    def outer(self, left: Tensor, right: Tensor) -> Tensor:
        return left.T @ right


def _suits_products(rows: Tensor, matrix: Tensor) -> bool:
    is_faster = products.LIBRARY == "c" or (products.LIBRARY == "onednn" and len(rows) >= ONEDNN_ROWS)
    return is_faster and products.suits(rows, matrix)


class _SortedRows(ExpertGroup):
    """All rows, in the order of their experts, for a GPU's grouped product."""

    def __init__(self, places: Tensor, tokens: Tensor, experts: Tensor, ends: Tensor) -> None:
        super().__init__(places, tokens, experts, slice(None))
        self._ends = ends

    def times(self, rows: Tensor, matrices: Tensor) -> Tensor:
        return functional.grouped_mm(rows.contiguous(), matrices, offs=self._ends)

    def outer(self, left: Tensor, right: Tensor) -> Tensor:
        return functional.grouped_mm(left.contiguous().T, right.contiguous(), offs=self._ends)


class _FewRows(ExpertGroup):
    """Far fewer rows than experts, each with a copy of its matrix. It has no backward."""

    def times(self, rows: Tensor, matrices: Tensor) -> Tensor:
        return torch.bmm(rows[:, None], matrices)[:, 0]


class _PaddedRows(ExpertGroup):
    """A row for every token in every expert, since reading the weights is all that costs. It has no backward."""

    def __init__(self, places: Tensor, tokens: Tensor, experts: Tensor, token_count: int) -> None:
        super().__init__(places, tokens, experts, slice(None))
        self._token_count = token_count

    def times(self, rows: Tensor, matrices: Tensor) -> Tensor:
        padded = rows.new_zeros(len(matrices), self._token_count, rows.shape[1])
        padded[self.experts, self.tokens] = rows
        return torch.bmm(padded, matrices)[self.experts, self.tokens]


def groups_of(choices: Tensor, stacks: Sequence[Stack]) -> Iterator[ExpertGroup]:
    """Group a router's choices, (tokens, experts for each), as suits the device. Decoding never waits for a GPU."""
    count = stacks[0].shape[0]
    token_count, each = choices.shape
    flat = choices.flatten()
    if choices.is_cuda and torch.is_inference_mode_enabled() and token_count <= MAX_ROWS:
        places = torch.arange(len(flat), device=flat.device)
        if 2 * len(flat) <= count:
            yield _FewRows(places, places // each, flat, flat)
            return
        if _can_be_read_whole(stacks) and not (_has_grouped_kernel(stacks[0]) and _can_group(stacks)):
            yield _PaddedRows(places, places // each, flat, token_count)
            return
    experts, places = flat.sort(stable=True)
    tokens = places // each
    ends = torch.searchsorted(experts, torch.arange(count, device=flat.device), right=True, out_int32=True)
    if choices.is_cuda and _can_group(stacks):
        yield _SortedRows(places, tokens, experts, ends)
        return
    start = 0
    for expert, end in enumerate(ends.tolist()):
        if end > start:
            yield _OneExpert(places[start:end], tokens[start:end], expert, expert)
        start = end


def _can_be_read_whole(stacks: Sequence[Stack]) -> bool:
    return all(stack.weight.is_floating_point() or 2 * stack.weight.numel() <= LARGEST_STACK for stack in stacks)


def _can_group(stacks: Sequence[Stack]) -> bool:
    is_aligned = all(size % ALIGNMENT == 0 for stack in stacks for size in stack.shape[1:])
    return is_aligned and _can_be_read_whole(stacks) and _generation(stacks[0]) >= 8


def _has_grouped_kernel(stack: Stack) -> bool:
    """Whether the grouped product is one kernel. Otherwise torch loops over the experts, and waits for their sizes."""
    return stack.dtype == torch.bfloat16 and _generation(stack) in (9, 10) and torch.version.hip is None


def _generation(stack: Stack) -> int:
    return torch.cuda.get_device_capability(stack.weight.device)[0]
