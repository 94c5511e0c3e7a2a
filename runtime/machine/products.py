"""Large fp32 matrix products on a CPU: by the fastest library, and with gradients added up in place."""

import sys
from ctypes import c_int64
from pathlib import Path
from typing import Any, Literal

import torch
from torch import Tensor
from torch.nn import functional

from litpolicy.runtime.internals.torch_internals import has_onednn_linear, onednn_linear

from .c_code import compiled_if_possible

SOURCE = Path(__file__).with_suffix(".c")
LARGE = 1 << 16  # weights in a matrix from which any of this is worth a call into Python
SLICE = 1 << 21  # numbers of a weight that oneDNN is given at once, since it copies them

Library = Literal["torch", "onednn", "c"]


def has_wide_vectors() -> bool:
    """Whether this is an x86 CPU with AVX2 or more."""
    return torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")


def has_onednn() -> bool:
    """Whether oneDNN has fast fp32 kernels here."""
    return has_onednn_linear() and has_wide_vectors()


def _fastest_library() -> Library:
    """Choose by the CPU's features and not by a timing, so that a resumed run rounds in the same way.

    Torch's MKL is slow on AMD CPUs, which SSE4a marks. It leaves their AVX-512 unused, and with AVX2 it waits for the
    weights whenever there are few rows.
    """
    features: dict[str, bool] = getattr(torch.cpu, "get_capabilities", dict)()
    if not (has_onednn() and torch.backends.mkl.is_available() and features.get("sse4a")):
        return "torch"
    return "onednn" if features["avx512_f"] else "c"


LIBRARY = _fastest_library()


def suits(x: Tensor, weight: Tensor) -> bool:
    """Whether a product is one for `linear`."""
    return weight.numel() >= LARGE and _is_plain(x, weight) and not torch.is_autocast_enabled("cpu")


def linear(x: Tensor, weight: Tensor, bias: Tensor | None, *, transposed: bool = False) -> Tensor:
    """Compute `functional.linear`. A transposed weight is (inputs, outputs)."""
    if suits(x, weight) and (LIBRARY != "torch" or (weight.is_leaf and weight.grad is not None)):
        flat = x.reshape(-1, x.shape[-1])
        output: Tensor = _Linear.apply(flat, weight, bias, transposed)  # type: ignore[no-untyped-call]
        return output if x.ndim == 2 else output.unflatten(0, x.shape[:-1])  # changing a view would cost a copy
    return functional.linear(x, weight.T if transposed else weight, bias)


def times(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Compute x @ weight.T + bias, without a gradient."""
    if LIBRARY == "onednn":
        return onednn_linear(x, weight, bias)
    if LIBRARY == "torch" or not _is_plain(x, weight):
        return functional.linear(x, weight, bias)
    result = x.new_empty(*x.shape[:-1], len(weight))
    _multiply(result.view(-1, len(weight)), bias, x.reshape(-1, x.shape[-1]), weight.T)
    return result


def add_product(total: Tensor, left: Tensor, right: Tensor, *, keep: bool = True) -> Tensor:
    """Write left @ right into `total`, on top of what it holds if that is to be kept. It has no gradient."""
    if LIBRARY != "onednn":
        _multiply(total, total if keep else None, left, right)
        return total
    rows = max(1, SLICE // total.shape[1])
    for part, factor in zip(total.split(rows), left.split(rows), strict=True):
        product = times(factor, right.T)
        if keep:
            part.add_(product)
        else:
            part.copy_(product)
    return total


def _multiply(result: Tensor, start: Tensor | None, left: Tensor, right: Tensor) -> None:
    """Write start + left @ right into `result`. `start` is a bias, the result itself, or nothing."""
    code = compiled_if_possible(SOURCE) if LIBRARY == "c" else None
    if code is not None and _is_as_c_expects(result, start, left, right):
        begin = (0, 0, 0) if start is None else _matrix(start if start is result else start.expand_as(result))
        product = (c_int64 * 15)(*_matrix(result), *begin, *_matrix(left), *_matrix(right), *result.shape, len(right))
        code.multiply(product, torch.get_num_threads())
    else:
        torch.addmm(result if start is None else start, left, right, beta=int(start is not None), out=result)


def _is_as_c_expects(result: Tensor, start: Tensor | None, left: Tensor, right: Tensor) -> bool:
    start = result if start is None else start
    do_fit = left.shape[1] == right.shape[0] and result.shape == (left.shape[0], right.shape[1])
    are_by_rows = result.stride(1) == start.stride(-1) == 1 and start.shape[-1] == result.shape[1]
    return do_fit and are_by_rows and _is_plain(result, start, left, right)


def _is_plain(*tensors: Tensor) -> bool:
    return all(tensor.is_cpu and tensor.dtype == torch.float32 and tensor.numel() for tensor in tensors)


def _matrix(tensor: Tensor) -> tuple[int, ...]:
    return tensor.data_ptr(), *tensor.stride()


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
                for_weight = add_product(torch.empty_like(weight), left, right, keep=False)
            else:
                add_product(total, left, right)
        return for_x, for_weight, grad.sum(0) if needs_bias else None, None


def may_use_tf32(device: torch.device) -> bool:
    """Whether products in fp32 may keep only 10 bits of their inputs.

    That is so if torch has been told, and always in the Triton kernels that transformers uses for recurrent layers.
    """
    has_triton_scans = any(name in sys.modules for name in ("fla", "mamba_ssm"))
    return device.type == "cuda" and (has_triton_scans or torch.backends.cuda.matmul.fp32_precision == "tf32")
