"""Large fp32 matrix products on a CPU: by the faster library, and with gradients added up in place."""

import sys
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from litpolicy.runtime.internals.torch_internals import has_onednn_linear, onednn_linear

LARGE = 1 << 16  # weights in a matrix from which either is worth a call into Python
SLICE = 1 << 21  # numbers of a weight that oneDNN is given at once, since it copies them


def has_onednn() -> bool:
    """Whether oneDNN has fast fp32 kernels here."""
    return has_onednn_linear() and torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")


def _mkl_is_slow() -> bool:
    """Whether this is an AMD CPU (marked by SSE4a) whose AVX-512 torch's BLAS leaves unused, at half of the rate."""
    features: dict[str, bool] = getattr(torch.cpu, "get_capabilities", dict)()
    return bool(has_onednn() and torch.backends.mkl.is_available() and features.get("sse4a") and features["avx512_f"])


# By the CPU's features and not by a timing, so that a resumed run rounds in the same way.
USE_ONEDNN = _mkl_is_slow()


def suits(x: Tensor, weight: Tensor) -> bool:
    """Whether a product is one for `linear`."""
    plain = x.is_cpu and x.dtype == weight.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")
    return plain and weight.numel() >= LARGE and x.numel() > 0


def linear(x: Tensor, weight: Tensor, bias: Tensor | None, *, transposed: bool = False) -> Tensor:
    """Compute `functional.linear`. A transposed weight is (inputs, outputs)."""
    if suits(x, weight) and (USE_ONEDNN or weight.grad is not None):
        flat = x.reshape(-1, x.shape[-1])
        output: Tensor = _Linear.apply(flat, weight, bias, transposed)  # type: ignore[no-untyped-call]
        return output if x.ndim == 2 else output.unflatten(0, x.shape[:-1])  # changing a view would cost a copy
    return functional.linear(x, weight.T if transposed else weight, bias)


def times(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Compute x @ weight.T + bias, without a gradient."""
    if not USE_ONEDNN:
        return functional.linear(x, weight, bias)
    return onednn_linear(x, weight, bias)


class _Linear(torch.autograd.Function):
    """A linear layer whose backward adds straight into the weight's gradient, with no second such matrix."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, transposed: bool) -> Tensor:
        ctx.save_for_backward(x if ctx.needs_input_grad[1] else None, weight)
        ctx.weight = weight  # gradient checkpointing hands back a copy, without a gradient
        ctx.transposed = transposed
        return times(x, weight.T if transposed else weight, bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight) = ctx.saved_tensors
        (needs_x, needs_weight, needs_bias, _) = ctx.needs_input_grad
        for_x = None
        if needs_x:
            for_x = times(grad, weight if ctx.transposed else weight.T)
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
        product = times(factor, right.T)
        if keep:
            part.add_(product)
        else:
            part.copy_(product)
    return total


def may_use_tf32(device: torch.device) -> bool:
    """Whether products in fp32 may keep only 10 bits of their inputs.

    That is so if torch has been told, and always in the Triton kernels that transformers uses for recurrent layers.
    """
    has_triton_scans = any(name in sys.modules for name in ("fla", "mamba_ssm"))
    return device.type == "cuda" and (has_triton_scans or torch.backends.cuda.matmul.fp32_precision == "tf32")
