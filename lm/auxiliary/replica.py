"""A second copy of a network, which samples in another thread while the first one trains."""

import copy
from typing import Any

from torch import nn

from litpolicy.lm.engine import Engine
from litpolicy.lm.self_check import check_passes


def replicate(engine: Engine, *, take_all: bool = False) -> Engine:
    """Copy an engine's layers and trained weights. The frozen weights are shared.

    With `take_all`, the trained weights are not copied either, since the original is about to let go of its own.
    """
    copies: dict[int, Any] = {}
    for weight in engine.model.parameters():
        if take_all:
            copies[id(weight)] = nn.Parameter(weight.detach(), weight.requires_grad)
        elif not weight.requires_grad:
            copies[id(weight)] = weight
    replica = Engine(copy.deepcopy(engine.plain(), copies))
    for layer in engine.fused:  # the replica proves its own fast paths
        del copies[id(layer)].forward
    replica.may_copy_weights = engine.may_copy_weights
    replica.pictures = engine.pictures
    check_passes(replica)
    replica.flex = False  # compiling it is not safe beside another thread that does
    return replica
