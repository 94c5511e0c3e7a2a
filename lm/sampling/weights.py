"""For the length of a rollout, give linear layers weights that suit decoding. The model's own are never written to."""

from collections.abc import Callable, Hashable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from litpolicy.lm.engine import Engine
from litpolicy.lm.kernels.attention.decode import DecodingStep
from litpolicy.lm.kernels.decoding.cpu_products import CompiledProduct
from litpolicy.lm.kernels.decoding.cpu_step import CpuStep
from litpolicy.lm.kernels.decoding.layout import LANES, base_of
from litpolicy.lm.kernels.experts.forward import experts_forward, has_our_forward
from litpolicy.lm.kernels.experts.stacks import stacks_of
from litpolicy.lm.kernels.four_bits import fused_product
from litpolicy.lm.kernels.fused import (
    add_base_product,
    add_unbiased,
    is_hooked,
    is_lora_on_4_bits,
    is_plain_lora,
    replacing_forwards,
    weight_and_bias,
)
from litpolicy.lm.pictures.towers import tower_layers
from litpolicy.runtime.internals.torch_internals import onednn_linear, onednn_packed
from litpolicy.runtime.machine.products import has_onednn

from .sizes import room_for_copies

SIBLINGS = (  # they read one input, so one product serves
    ("q_proj", "k_proj", "v_proj"),
    ("gate_proj", "up_proj"),
    ("in_proj_qkv", "in_proj_z", "in_proj_b", "in_proj_a"),
)
PACKED_ROWS = 16  # what oneDNN lays the weights out for. Any number of rows works.
SMALLEST_PACKED = 1 << 14  # oneDNN makes a kernel for each number of rows, which a smaller weight never repays
Product = Callable[[Tensor], Tensor]
MakeProduct = Callable[[Tensor, Tensor | None], Product]  # from a weight and a bias


def decoding_weights(engine: Engine) -> AbstractContextManager[None]:
    """Make the weights ready for a rollout."""
    if engine.compiles and engine.compiles_whole_steps and _suits_a_whole_step(engine):
        return _in_whole_steps(engine)
    return replacing_forwards(_forwards_on_copies(engine))


def whole_step(engine: Engine) -> Callable[[Tensor, Tensor, DecodingStep], Tensor]:
    """Make the compiled step for the weights as they are now. Raises `UnsuitedError` if the model has none."""
    if not engine.uses_triton:
        return CpuStep(engine.base, _room(engine))
    from litpolicy.lm.kernels.decoding.gpu_step import GpuStep

    dtype = _decoding_dtype(next(engine.model.get_input_embeddings().parameters()))
    copies = engine.static_cache.weights
    with torch.inference_mode():
        return GpuStep(engine.base, dtype, lambda tensor, key: _refreshed(tensor, dtype, copies, key))


def _suits_a_whole_step(engine: Engine) -> bool:
    """A CPU's step is in fp32 alone. A GPU's needs room to cast the weights that autocast would."""
    if not engine.uses_triton:
        return not torch.is_autocast_enabled("cpu")
    matrices = [weight for weight in engine.model.parameters() if weight.ndim == 2]
    cast = sum(weight.numel() for weight in matrices if weight.dtype != _decoding_dtype(weight))
    return 2 * cast <= _room(engine)


def _decoding_dtype(weight: Tensor) -> torch.dtype:
    kind = weight.device.type
    return torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else weight.dtype


def _room(engine: Engine) -> float:
    """Return the bytes that copies may take."""
    if not engine.may_copy_weights:
        return 0
    return room_for_copies(sum(map(_bytes, engine.model.parameters())), engine.device)


@contextmanager
def _in_whole_steps(engine: Engine) -> Iterator[None]:
    engine.compiled_step = whole_step(engine)
    try:
        yield
    finally:
        engine.compiled_step = None


def _forwards_on_copies(engine: Engine) -> dict[nn.Module, Product]:
    """Cast weights for autocast once, join siblings, and on a CPU in fp32 merge LoRA and lay them out for few rows.

    Layers for which there is no room decode as they are.
    """
    device = engine.device
    room = _room(engine)
    # A graph reads the addresses that it was captured on, so a GPU's copies stay, and are only refreshed.
    copies = engine.static_cache.weights if engine.static_decoding else {}
    found: dict[nn.Module, Product] = {}
    # A picture's features are kept for training, so they must not depend on when they were made.
    towers = set(tower_layers(engine.base))
    for layers in _groups(engine.model):
        if layers[0] in towers:
            continue
        own = base_of(layers[0]).weight.dtype
        dtype = _decoding_dtype(base_of(layers[0]).weight)
        adapted = any(map(is_plain_lora, layers))
        merges = device.type == "cpu" and dtype == torch.float32
        make_product = _cpu_product(engine, layers[0]) if merges else _plain_product
        if make_product is _plain_product and dtype == own and not adapted:
            continue
        apart = adapted and not merges
        copied = [weight for layer in layers for weight in layer.parameters() if weight.dtype != dtype or not apart]
        size = sum(weight.numel() for weight in copied) * dtype.itemsize
        if size > room:
            continue
        room -= size
        with torch.autocast(device.type, enabled=False), torch.inference_mode():
            if apart:
                forwards = [_apart(layer, dtype, copies) for layer in layers]
            else:
                forwards = _together(layers, dtype, {} if merges else copies, make_product)
        found.update(zip(layers, forwards, strict=True))
    for layer in engine.model.modules():
        is_fused = device.type == "cuda" and is_lora_on_4_bits(layer) and not is_hooked(layer)
        if not (is_fused or has_our_forward(layer)):
            continue
        size = sum(weight.nbytes for weight in layer.parameters() if weight.requires_grad)
        if size <= room:
            room -= size
            with torch.autocast(device.type, enabled=False), torch.inference_mode():
                found[layer] = _on_4_bits(layer, copies) if is_fused else _on_experts(layer, copies)
    return found


def _together(
    layers: list[nn.Module], dtype: torch.dtype, copies: dict[Hashable, Tensor], make_product: MakeProduct
) -> list[Product]:
    """Make the forwards of sibling layers, which share one product."""
    weights, biases = zip(*map(_merged, layers), strict=True)
    weight = _cast(_joined(weights), dtype, copies, (layers[0], "weight"))
    bias = None if biases[0] is None else _cast(_joined(biases), dtype, copies, (layers[0], "bias"))
    product = make_product(weight, bias)
    if len(layers) == 1:
        return [product]
    shared = _Shared(product, [len(part) for part in weights])
    return [partial(shared.part, index) for index in range(len(layers))]


def _apart(layer: Any, dtype: torch.dtype, copies: dict[Hashable, Tensor]) -> Product:
    """Make a forward that keeps the adapter's products apart from the base's, as training does.

    Merging would round a young adapter away in bf16, and in fp32 would take a second copy of the base.
    """
    weight, bias = weight_and_bias(base_of(layer))
    weight = _cast(weight, dtype, copies, (layer, "weight"))
    bias = None if bias is None else _cast(bias, dtype, copies, (layer, "bias"))
    if not is_plain_lora(layer):
        return _plain_product(weight, bias)
    down = _cast(layer.lora_A["default"].weight, dtype, copies, (layer, "down"))
    up = _refreshed(layer.lora_B["default"].weight * layer.scaling["default"], dtype, copies, (layer, "up"))

    def forward(inputs: Tensor) -> Tensor:
        flat = inputs.reshape(-1, inputs.shape[-1]).to(dtype)
        return add_base_product(flat @ down.T @ up.T, flat, weight, bias).view(*inputs.shape[:-1], -1)

    return forward


def _on_4_bits(layer: Any, copies: dict[Hashable, Tensor]) -> Product:
    """Make a forward through bitsandbytes' fused product. Training's would dequantise the weight for every token."""
    base = layer.base_layer
    dtype = base.compute_dtype
    down = _cast(layer.lora_A["default"].weight, dtype, copies, (layer, "down"))
    up = _refreshed(layer.lora_B["default"].weight * layer.scaling["default"], dtype, copies, (layer, "up"))

    def forward(inputs: Tensor) -> Tensor:
        flat = inputs.reshape(-1, inputs.shape[-1]).to(dtype)
        output = add_unbiased(fused_product(base, flat), flat @ down.T @ up.T)
        return (output if base.bias is None else output.add_(base.bias)).view(*inputs.shape[:-1], -1)

    return forward


def _on_experts(layer: nn.Module, copies: dict[Hashable, Tensor]) -> Product:
    """Make a forward of experts whose adapter has been cast and laid out once."""
    stacks = stacks_of(layer)
    for place, stack in enumerate(stacks):
        if stack.down is not None and stack.up is not None:
            down = _refreshed(stack.down, stack.dtype, copies, (layer, place, "down"))
            stacks[place] = stack._replace(
                down=down, up=_refreshed(stack.up, stack.dtype, copies, (layer, place, "up"))
            )
    return partial(experts_forward, layer, stacks)


def _cast(tensor: Tensor, dtype: torch.dtype, copies: dict[Hashable, Tensor], key: Hashable) -> Tensor:
    return tensor.detach() if tensor.dtype == dtype else _refreshed(tensor, dtype, copies, key)


def _refreshed(tensor: Tensor, dtype: torch.dtype, copies: dict[Hashable, Tensor], key: Hashable) -> Tensor:
    """Copy a tensor to the address that this key had before."""
    key = key, dtype, tensor.device
    if key not in copies:
        copies[key] = torch.empty_like(tensor, dtype=dtype)
    return copies[key].copy_(tensor)


class _Shared:
    """One product for several layers: the first to be called on an input computes it, and each takes its part once."""

    def __init__(self, product: Product, sizes: list[int]) -> None:
        self.product = product
        self.sizes = sizes
        self._inputs: Tensor | None = None
        self._parts: dict[int, Tensor] = {}

    def part(self, index: int, inputs: Tensor) -> Tensor:
        if inputs is not self._inputs or index not in self._parts:
            self._inputs = inputs
            self._parts = dict(enumerate(self.product(inputs).split_with_sizes(self.sizes, -1)))
        part = self._parts.pop(index)
        if not self._parts:
            self._inputs = None
        return part


def _groups(module: nn.Module) -> Iterator[list[nn.Module]]:
    """Yield each plain linear or plain LoRA layer, alone or with its siblings."""
    if _is_linear(module):
        yield [module]
    elif not hasattr(module, "base_layer"):  # any other kind of adapter decodes as it is
        children = dict(module.named_children())
        for names in SIBLINGS:
            if all(name in children and _is_linear(children[name]) for name in names):
                bases = [base_of(children[name]) for name in names]
                if len({(base.weight.shape[1], base.weight.dtype, base.bias is None) for base in bases}) == 1:
                    yield [children.pop(name) for name in names]
        for child in children.values():
            yield from _groups(child)


def _is_linear(layer: nn.Module) -> bool:
    from transformers.pytorch_utils import Conv1D

    return not is_hooked(layer) and (type(layer) in (nn.Linear, Conv1D) or is_plain_lora(layer))


def _merged(layer: Any) -> tuple[Tensor, Tensor | None]:
    """Return the weight as (outputs, inputs), with any adapter added, and the bias."""
    weight, bias = weight_and_bias(base_of(layer))
    if is_plain_lora(layer):
        up = layer.lora_B["default"].weight
        down = layer.lora_A["default"].weight
        weight = torch.addmm(weight, up, down, alpha=layer.scaling["default"])
    return weight, bias


def _joined(parts: tuple[Tensor, ...]) -> Tensor:
    return torch.cat(parts) if len(parts) > 1 else parts[0]


def _cpu_product(engine: Engine, layer: nn.Module) -> MakeProduct:
    """Choose by what the machine has and not by a timing, so that a resumed run rounds in the same way."""
    if engine.compiles and weight_and_bias(base_of(layer))[0].shape[1] % LANES == 0:
        return CompiledProduct
    return _packed_product if has_onednn() else _plain_product


def _plain_product(weight: Tensor, bias: Tensor | None) -> Product:
    return partial(functional.linear, weight=weight, bias=bias)


def _packed_product(weight: Tensor, bias: Tensor | None) -> Product:
    if weight.numel() < SMALLEST_PACKED:
        return _plain_product(weight, bias)
    # BLAS would lay the whole matrix out anew for each token, which costs as much as the product.
    return partial(onednn_linear, weight=onednn_packed(weight, PACKED_ROWS), bias=bias)


def _bytes(tensor: Tensor) -> int:
    """Return a weight's bytes, with a trained one's gradient and Adam's two moments."""
    return tensor.numel() * tensor.element_size() * (4 if tensor.requires_grad else 1)
