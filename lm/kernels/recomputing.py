"""Compute some blocks again in the backward pass, so that a long pass keeps only their inputs."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

from torch import nn
from torch.utils.checkpoint import checkpoint

from .fused import replacing_forwards

Setting = Callable[[], AbstractContextManager[None]]


def recomputing(blocks: Sequence[nn.Module], as_it_was: Setting) -> AbstractContextManager[None]:
    """Have the blocks that run within keep nothing but their inputs.

    Args:
        as_it_was: Restores, for a while, whatever else a block reads. The model may run in other ways before backward.
    """
    return replacing_forwards({block: partial(_checkpointed, block.forward, as_it_was) for block in blocks})


def _checkpointed(forward: Callable[..., Any], as_it_was: Setting, *arguments: Any, **options: Any) -> Any:
    def run(*given: Any) -> Any:
        with as_it_was():
            return forward(*given, **options)

    return checkpoint(run, *arguments, use_reentrant=False)
