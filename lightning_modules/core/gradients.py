"""From each process's gradients to one optimiser step."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, cast

import torch
from torch import Tensor

from litpolicy.runtime.internals.torch_internals import skipping_step_if
from litpolicy.runtime.machine.distributed import sum_in_place
from litpolicy.runtime.machine.shards import distributed_weight

if TYPE_CHECKING:
    from torch.distributed.tensor import DTensor


def sum_gradients(parameters: Sequence[Tensor], processes: int) -> Tensor:
    """Replace each gradient by its sum over the processes, and return their norm."""
    whole: list[Tensor] = []
    shards: list[Tensor] = []
    for parameter in parameters:
        weight = distributed_weight(parameter)
        if weight is not None and weight.grad is not None:  # its backward passes have made the sum
            parameter.grad = cast("DTensor", weight.grad).to_local()
        if parameter.grad is None:  # this process had no work
            parameter.grad = torch.zeros_like(parameter)
        elif parameter.grad.is_sparse:
            parameter.grad = parameter.grad.to_dense()
        (whole if weight is None else shards).append(parameter.grad)
    sum_in_place(whole, processes)
    if not shards:
        return torch.nn.utils.get_total_norm(whole)
    # A sum passes a NaN or an infinity in any shard on to every process.
    squares = torch.nn.utils.get_total_norm(shards).square()
    sum_in_place([squares], processes)
    return (squares + torch.nn.utils.get_total_norm(whole).square().to(squares)).sqrt()


def clip_and_step(
    optimizer: torch.optim.Optimizer, parameters: Sequence[Tensor], norm: Tensor, max_norm: float | None
) -> None:
    """Clip some weights' gradients, step those weights unless the norm is not finite, and clear all gradients.

    With a fused optimiser on a GPU, the host never reads the norm. So this can be part of a CUDA graph.
    """
    chosen = set(map(id, parameters))
    for weight in (weight for group in optimizer.param_groups for weight in group["params"]):
        if id(weight) not in chosen:  # its gradient has been neither summed over the processes nor checked
            weight.grad = None
    on_host = not (norm.is_cuda and optimizer.defaults.get("fused"))
    if max_norm and (not on_host or norm > max_norm):
        torch.nn.utils.clip_grads_with_norm_(parameters, max_norm, norm)
    if not on_host:
        with skipping_step_if(optimizer, ~norm.isfinite()):
            optimizer.step()
    elif norm.isfinite():
        optimizer.step()
    optimizer.zero_grad()
    for group in optimizer.param_groups:
        for sharded in map(distributed_weight, group["params"]):
            if sharded is not None:
                sharded.grad = None
