"""Compute some blocks again in the backward pass, so that a long pass keeps only their inputs."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any

from torch import nn
from torch.utils.checkpoint import checkpoint

Setting = Callable[[], AbstractContextManager[None]]


@contextmanager
def recomputing(blocks: Sequence[nn.Module], as_it_was: Setting) -> Iterator[None]:
    """Have the blocks that run within keep nothing but their inputs.

    Args:
        as_it_was: Restores, for a while, whatever else a block reads. The model may run in other ways before backward.
    """
    own = {block: vars(block).get("forward") for block in blocks}
    for block in blocks:
        block.forward = partial(_checkpointed, block.forward, as_it_was)
    try:
        yield
    finally:
        for block, forward in own.items():
            del block.forward
            if forward is not None:
                block.forward = forward


def _checkpointed(forward: Callable[..., Any], as_it_was: Setting, *arguments: Any, **options: Any) -> Any:
    def run(*given: Any) -> Any:
        with as_it_was():
            return forward(*given, **options)

    return checkpoint(run, *arguments, use_reentrant=False)
