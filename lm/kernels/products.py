"""Large fp32 matrix products on a CPU: by the faster library, and with gradients added up in place."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

LARGE = 1 << 16  # weights in a matrix from which either is worth a call into Python
SLICE = 1 << 21  # numbers of a weight that oneDNN is given at once, since it copies them


def has_onednn() -> bool:
    """Whether oneDNN has fast fp32 kernels here."""
    return torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")


def _mkl_is_slow() -> bool:
    """Torch's BLAS leaves AVX-512 unused on AMD, whose mark is SSE4a, and so runs at half of oneDNN's rate."""
    features: Any = getattr(torch.cpu, "get_capabilities", dict)()
    return bool(has_onednn() and torch.backends.mkl.is_available() and features.get("sse4a") and features["avx512_f"])


# By the CPU's features and not by a timing, so that a resumed run rounds in the same way.
USE_ONEDNN = _mkl_is_slow()


def suits(x: Tensor, weight: Tensor) -> bool:
    """Whether a product is one for `linear`."""
    plain = x.is_cpu and x.dtype == weight.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")
    return plain and weight.numel() >= LARGE and x.numel() > 0


def linear(x: Tensor, weight: Tensor, bias: Tensor | None, *, transposed: bool = False) -> Any:
    """`functional.linear`. A transposed weight is (inputs, outputs)."""
    if suits(x, weight) and (USE_ONEDNN or weight.grad is not None):
        output = _Linear.apply(x.reshape(-1, x.shape[-1]), weight, bias, transposed)  # type: ignore[no-untyped-call]
        return output if x.ndim == 2 else output.unflatten(0, x.shape[:-1])  # changing a view would cost a copy
    return functional.linear(x, weight.T if transposed else weight, bias)


def times(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """x @ weight.T + bias, without a gradient."""
    if not USE_ONEDNN:
        return functional.linear(x, weight, bias)
    product: Tensor = torch.ops.mkldnn._linear_pointwise.default(x, weight, bias, "none", [], "")
    return product


class _Linear(torch.autograd.Function):
    """An update's later passes add into the weight's gradient, with no second such matrix."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, transposed: bool) -> Tensor:
        ctx.save_for_backward(x if ctx.needs_input_grad[1] else None, weight)
        ctx.weight = weight  # gradient checkpointing hands back a copy, without a gradient
        ctx.transposed = transposed
        return times(x, weight.T if transposed else weight, bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        (x, weight) = ctx.saved_tensors
        (needs_x, needs_weight, needs_bias, _) = ctx.needs_input_grad
        for_x = times(grad, weight if ctx.transposed else weight.T) if needs_x else None
        for_weight = None
        if needs_weight:
            left, right = (x.T, grad) if ctx.transposed else (grad.T, x)
            total = ctx.weight.grad if ctx.weight.is_leaf else None
            if total is None or total.is_sparse:
                for_weight = _accumulate(torch.empty_like(weight), left, right, keep=False)
            else:
                _accumulate(total, left, right, keep=True)
        return for_x, for_weight, grad.sum(0) if needs_bias else None, None


def _accumulate(total: Tensor, left: Tensor, right: Tensor, *, keep: bool) -> Tensor:
    """Write left @ right into `total`, on top of what it holds if that is to be kept."""
    if not USE_ONEDNN:
        return total.addmm_(left, right, beta=int(keep))
    rows = max(1, SLICE // total.shape[1])
    for part, factor in zip(total.split(rows), left.split(rows), strict=True):
        (part.add_ if keep else part.copy_)(times(factor, right.T))
    return total
