"""The one place that reaches into torch's private parts. Each is looked up when it is used, never on import.

A kernel that a later torch renames therefore only closes the fast path that needs it.
"""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from datetime import timedelta
from typing import TYPE_CHECKING

import torch
from torch import Tensor

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup


def has_onednn_linear() -> bool:
    """Whether oneDNN's linear kernels can be called."""
    names = ("_linear_pointwise", "_reorder_linear_weight")
    return torch.backends.mkldnn.is_available() and all(hasattr(torch.ops.mkldnn, name) for name in names)


def onednn_linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Compute x @ weight.T + bias with oneDNN. The weight may come from `onednn_packed`."""
    product: Tensor = torch.ops.mkldnn._linear_pointwise.default(x, weight, bias, "none", [], "")
    return product


def onednn_packed(weight: Tensor, rows: int) -> Tensor:
    """Copy a weight into the layout that oneDNN prefers for inputs of about so many rows."""
    packed: Tensor = torch.ops.mkldnn._reorder_linear_weight(weight, rows)
    return packed


def cpu_attention(inputs: Sequence[Tensor], bias: Tensor, scale: float) -> tuple[Tensor, Tensor]:
    """Run the CPU kernel of `scaled_dot_product_attention`. Returns the output and each query's log-sum-exp."""
    kernel = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
    output, log_sum = kernel(*inputs, attn_mask=bias, scale=scale)
    return output, log_sum


def cpu_attention_backward(
    grad: Tensor, inputs: Sequence[Tensor], output: Tensor, log_sum: Tensor, bias: Tensor, scale: float
) -> tuple[Tensor, ...]:
    """Return the gradients of `cpu_attention` for its queries, keys and values."""
    kernel = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward
    return tuple(kernel(grad, *inputs, output, log_sum, 0.0, False, attn_mask=bias, scale=scale))


def layer_norm_backward(
    grad: Tensor, x: Tensor, mean: Tensor, scale: Tensor, weight: Tensor, *, for_weight: bool
) -> tuple[Tensor, Tensor | None]:
    """Return LayerNorm's gradients for its input and, if asked, its weight. `scale` is 1 / deviation."""
    wanted = [True, for_weight, False]
    gradients = torch.ops.aten.native_layer_norm_backward(grad, x, weight.shape, mean, scale, weight, None, wanted)
    return gradients[0], gradients[1]


def silu_backward(grad: Tensor, x: Tensor) -> Tensor:
    """Return the gradient of silu(x)."""
    gradient: Tensor = torch.ops.aten.silu_backward(grad, x)
    return gradient


def recompile_limit(limit: int) -> AbstractContextManager[object]:
    """Let `torch.compile` keep so many versions of a function."""
    patch: AbstractContextManager[object] = torch._dynamo.config.patch(recompile_limit=limit)
    return patch


@contextmanager
def skipping_step_if(optimizer: torch.optim.Optimizer, condition: Tensor) -> Iterator[None]:
    """Have a fused optimiser skip its step where a flag on the device is set, without the host reading it."""
    vars(optimizer)["found_inf"] = condition.float()
    try:
        yield
    finally:
        del vars(optimizer)["found_inf"]


def hide_from_ddp(module: torch.nn.Module, names: list[str]) -> None:
    """Keep DistributedDataParallel from broadcasting these parameters, or making buckets for their gradients."""
    vars(module)["_ddp_params_and_buffers_to_ignore"] = names


def set_collective_timeout(timeout: timedelta, group: "ProcessGroup | None" = None) -> None:
    """Change how long the collectives of a connected group wait. Unset, it is the group of all processes."""
    torch.distributed.distributed_c10d._set_pg_timeout(timeout, group)
