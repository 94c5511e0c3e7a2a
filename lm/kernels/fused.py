"""Faster forwards for a few common layers. They compute the same in fewer passes, and keep less for backward."""

import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from litpolicy.runtime.internals.torch_internals import layer_norm_backward, silu_backward
from litpolicy.runtime.machine import products

from .four_bits import is_quantised, plain_weight

if TYPE_CHECKING:
    from transformers import PreTrainedModel

Forward = Callable[..., Tensor]
LOW_BITS = 0xFFFF  # those of an fp32 number that bf16 lacks
SPREADS = (25033, 27145)  # irrational shares of their range, whose multiples spread evenly over it


def fuse(model: "PreTrainedModel", layers: Iterable[nn.Module], *, is_sharded: bool) -> list[nn.Module]:
    """Give each layer that has one its faster forward. Returns those layers; `del layer.forward` undoes it."""
    changed = []
    head = None if is_sharded else getattr(model.get_output_embeddings(), "weight", None)  # shards take no sparse sum
    for layer in layers:
        tied = type(layer) is nn.Embedding and layer.weight is head and head.is_cpu and layer.max_norm is None
        forward: Forward | None = _tied_embedding if tied else _faster(layer)
        if forward and "forward" not in vars(layer):  # or else it has another library's hook
            layer.forward = partial(forward, layer)
            changed.append(layer)
    return changed


@contextmanager
def replacing_forwards(forwards: Mapping[nn.Module, Callable[..., Any]]) -> Iterator[None]:
    """Give some layers other forwards for a while, and then whichever they had."""
    before = {layer: vars(layer).get("forward") for layer in forwards}
    for layer, forward in forwards.items():
        layer.forward = forward
    try:
        yield
    finally:
        for layer, earlier in before.items():
            del layer.forward
            if earlier is not None:
                layer.forward = earlier


def is_hooked(layer: nn.Module) -> bool:
    """Whether something other than `fuse` has replaced a layer's forward."""
    return "forward" in vars(layer) and getattr(layer.forward, "func", None) not in (_lora, _lora_on_4_bits, _linear)


def is_plain_lora(layer: Any) -> bool:
    """Whether a layer is W x + s B A x, and nothing else."""
    from peft.tuners import lora
    from transformers.pytorch_utils import Conv1D

    return type(layer) is lora.Linear and _has_one_adapter(layer) and type(layer.base_layer) in (nn.Linear, Conv1D)


def is_lora_on_4_bits(layer: Any) -> bool:
    """Whether a layer is that, with W in 4 bits."""
    return is_quantised(getattr(layer, "base_layer", None)) and _has_one_adapter(layer)


def _has_one_adapter(layer: Any) -> bool:
    is_lora = list(getattr(layer, "lora_A", ())) == ["default"]
    return is_lora and not layer.lora_variant and layer.lora_B["default"].bias is None


def weight_and_bias(layer: Any) -> tuple[Tensor, Tensor | None]:
    """Return a linear layer's weight as (outputs, inputs), however it is stored, and its bias."""
    return layer.weight if isinstance(layer, nn.Linear) else layer.weight.T, layer.bias


def add_base_product(change: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Add x @ weight.T + bias into an adapter's product, in place.

    In bf16 the order matters. A young adapter's change is less than half the gap between two bf16 numbers, so added to
    a weight or to a finished product it is rounded away. Here it joins the sum while that is still in fp32.
    """
    output = change.addmm_(x, weight.T)
    return output if bias is None else output.add_(bias)


def add_unbiased(product: Tensor, change: Tensor) -> Tensor:
    """Add an adapter's change to a product that a kernel has already rounded, which may be overwritten.

    Rounding that sum to the nearest bf16 number would drop a young adapter. It is rounded up with the chance that its
    remainder gives, as the exact product would have been. The draw is a hash of the two, so it repeats.
    """
    if product.dtype != torch.bfloat16:
        return product.add_(change)
    draw = product.view(torch.int16).int().mul_(SPREADS[0]).add_(change.view(torch.int16), alpha=SPREADS[1])
    bits = product.float().add_(change).view(torch.int32).add_(draw.bitwise_and_(LOW_BITS))
    return bits.bitwise_and_(~LOW_BITS).view(torch.float32).bfloat16()


def _faster(layer: Any) -> Forward | None:
    """Choose a layer's faster forward, if it has one."""
    from transformers.pytorch_utils import Conv1D

    name = type(layer).__name__
    if name == "NewGELUActivation":
        return _gelu
    if is_plain_lora(layer):
        return _lora
    if is_lora_on_4_bits(layer):
        trains_bias = layer.base_layer.bias is not None and layer.base_layer.bias.requires_grad
        return None if trains_bias else _lora_on_4_bits
    if type(layer) in (nn.Linear, Conv1D):
        return _linear if layer.weight.is_cpu and layer.weight.numel() >= products.LARGE else None
    if name.endswith("RMSNorm") and getattr(getattr(layer, "weight", None), "ndim", 0) == 1:
        return next((form for form in (_rms_norm, _centred_rms_norm) if _agrees(layer, form, layer.weight)), None)
    parts = {name: type(part).__name__ for name, part in layer.named_children()}
    if set(parts) == {"gate_proj", "up_proj", "down_proj", "act_fn"} and parts["act_fn"].startswith("SiLU"):
        down = getattr(layer.down_proj, "base_layer", layer.down_proj)
        dtype = down.compute_dtype if is_quantised(down) else down.weight.dtype
        return _gated if _agrees(layer, _gated, down.weight.new_zeros(down.out_features, dtype=dtype)) else None
    return None


def _agrees(layer: nn.Module, forward: Forward, like: Tensor) -> bool:
    """Try a forward on small and large inputs. Layers of one name differ in details, such as a factor or a clamp."""
    if len(inspect.signature(layer.forward).parameters) != 1:
        return False
    x = torch.randn(1, 2, len(like), generator=torch.Generator().manual_seed(0)) * torch.tensor([[1e-3], [300.0]])
    try:
        found = forward(layer, x.to(like)).float()
        expected = layer.forward(x.to(like)).float()
        tolerance = 8 * torch.finfo(like.dtype).eps * expected.norm(dim=-1)
        return bool(((found - expected).norm(dim=-1) <= tolerance).all())
    except (AttributeError, RuntimeError):
        return False


def _tied_embedding(layer: nn.Embedding, ids: Tensor) -> Tensor:
    """Embed with a sparse gradient, which is added to the head's without a second matrix of that size."""
    return functional.embedding(ids, layer.weight, layer.padding_idx, sparse=True)


def _gelu(layer: nn.Module, x: Tensor) -> Tensor:
    return functional.gelu(x, approximate="tanh")


def _linear(layer: nn.Linear, x: Tensor) -> Tensor:
    return products.linear(x, layer.weight, layer.bias, transposed=type(layer) is not nn.Linear)


def _lora(layer: Any, x: Tensor, *others: object, **options: object) -> Any:
    """Run a LoRA layer, adding one of its two products straight into the other."""
    if others or options or layer.merged or layer.disable_adapters:
        return type(layer).forward(layer, x, *others, **options)
    down = layer.lora_A["default"]
    up = layer.lora_B["default"]
    flat = x.reshape(-1, x.shape[-1])
    weight, bias = weight_and_bias(layer.base_layer)
    if products.LIBRARY == "c" and products.suits(flat, weight) and _has_only_its_factors(layer):
        factors = down.weight, up.weight, layer.scaling["default"]
        return _LoraInC.apply(flat, weight, bias, *factors).view(*x.shape[:-1], -1)  # type: ignore[no-untyped-call]
    autocasts = torch.is_autocast_enabled(x.device.type)
    dtype = torch.get_autocast_dtype(x.device.type) if autocasts else weight.dtype
    flat = flat.to(dtype)
    output = layer.base_layer(flat) if dtype == torch.float32 else None
    narrow = layer.lora_dropout["default"](flat)
    narrow = (down(narrow if autocasts else narrow.to(down.weight.dtype)) * layer.scaling["default"]).to(dtype)
    if output is None:
        output = add_base_product(narrow @ up.weight.T.to(dtype), flat, weight.to(dtype), bias)
    else:
        output = output.addmm_(narrow, up.weight.T)
    return output.view(*x.shape[:-1], -1)


def _has_only_its_factors(layer: Any) -> bool:
    """Whether a LoRA layer trains nothing else, drops nothing, and has no hook on its base."""
    dropout = layer.lora_dropout["default"]
    drops = dropout.training and getattr(dropout, "p", 0) > 0
    base = layer.base_layer
    return not (drops or is_hooked(base) or base.weight.requires_grad or getattr(base.bias, "requires_grad", False))


def _lora_on_4_bits(layer: Any, x: Tensor, *others: object, **options: object) -> Any:
    """Run a LoRA layer on a 4-bit base, with the sum made as in `add_base_product`."""
    if others or options or layer.merged or layer.disable_adapters:
        return type(layer).forward(layer, x, *others, **options)
    dtype = layer.base_layer.compute_dtype
    down = layer.lora_A["default"].weight.to(dtype)
    up = layer.lora_B["default"].weight.to(dtype)
    flat = x.reshape(-1, x.shape[-1]).to(dtype)
    narrow = layer.lora_dropout["default"](flat) @ down.T * layer.scaling["default"]
    output = _AddQuantised.apply(narrow @ up.T, flat, layer.base_layer)  # type: ignore[no-untyped-call]
    return output.view(*x.shape[:-1], -1)


def _rms_norm(layer: Any, x: Tensor) -> Any:
    return _normalised(layer, x, layer.weight) if x.dtype == layer.weight.dtype else type(layer).forward(layer, x)


def _centred_rms_norm(layer: Any, x: Tensor) -> Any:
    """Run a norm that stores its weight less 1. In bf16, that sum would be rounded."""
    is_fp32 = x.dtype == layer.weight.dtype == torch.float32
    return _normalised(layer, x, 1 + layer.weight) if is_fp32 else type(layer).forward(layer, x)


def _normalised(layer: Any, x: Tensor, weight: Tensor) -> Any:
    epsilon = layer.variance_epsilon if hasattr(layer, "variance_epsilon") else layer.eps
    if x.device.type == "cpu" and x.dtype == torch.float32 and not torch.is_inference_mode_enabled():
        # Also without a gradient: a reference must round as the policy does, for the KL to start at 0.
        return _RMSNorm.apply(x, weight, epsilon)  # type: ignore[no-untyped-call]
    return functional.rms_norm(x, x.shape[-1:], weight, epsilon).to(x.dtype)


def _gated(layer: Any, x: Tensor) -> Any:
    gate = layer.gate_proj(x)
    up = layer.up_proj(x)
    if torch.is_grad_enabled():
        return layer.down_proj(_Gate.apply(gate, up))  # type: ignore[no-untyped-call]
    return layer.down_proj(functional.silu(gate).mul_(up))


class _LoraInC(torch.autograd.Function):
    """W x + s B A x by our own products, which are quicker at an adapter's narrow shapes, and add in place."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, down: Tensor, up: Tensor, scale: float
    ) -> Tensor:
        narrow = products.times(x, down).mul_(scale)
        ctx.save_for_backward(x, narrow, weight, down, up)
        ctx.scale = scale
        return products.add_product(products.times(x, weight, bias), narrow, up.T)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, narrow, weight, down, up = ctx.saved_tensors
        for_narrow = products.times(grad, up.T).mul_(ctx.scale)
        for_x = None
        if ctx.needs_input_grad[0]:
            for_x = products.add_product(products.times(grad, weight.T), for_narrow, down)
        return for_x, None, None, products.times(for_narrow.T, x.T), products.times(narrow.T, grad.T).T, None


class _AddQuantised(torch.autograd.Function):
    """Adds a 4-bit layer's product to a change. Its weight is dequantised for each direction, and never kept."""

    @staticmethod
    def forward(ctx: Any, change: Tensor, x: Tensor, layer: nn.Linear) -> Tensor:
        ctx.layer = layer
        ctx.mark_dirty(change)
        weight = plain_weight(layer)
        if products.suits(x, weight):
            return change.add_(products.times(x, weight, layer.bias))
        return add_base_product(change, x, weight, layer.bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor | None, None]:
        if not ctx.needs_input_grad[1]:
            return grad, None, None
        weight = plain_weight(ctx.layer)
        return grad, products.times(grad, weight.T) if products.suits(grad, weight) else grad @ weight, None


class _RMSNorm(torch.autograd.Function):
    """RMSNorm on a CPU, which has no kernel for it. LayerNorm's backward with a mean of 0 differs by one term."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        scale: Tensor = (torch.linalg.vector_norm(x, dim=-1, keepdim=True).square() / len(weight) + epsilon).rsqrt()
        ctx.save_for_backward(x, weight, scale)
        return (x * scale).mul_(weight)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor | None, None]:
        x, weight, scale = ctx.saved_tensors
        mean = torch.zeros_like(scale)
        for_x, for_weight = layer_norm_backward(grad, x, mean, scale, weight, for_weight=ctx.needs_input_grad[1])
        return for_x.add_((grad @ weight)[..., None] * scale / len(weight)), for_weight, None


class _Gate(torch.autograd.Function):
    """silu(gate) * up, without keeping the first factor."""

    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor) -> Tensor:
        ctx.save_for_backward(gate, up)
        return functional.silu(gate).mul_(up)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
        gate, up = ctx.saved_tensors
        return silu_backward(grad * up, gate), functional.silu(gate).mul_(grad)
