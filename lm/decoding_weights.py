"""For the length of a rollout, give linear layers weights that suit decoding. The model's own are never written to."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from .fused import is_hooked, is_plain_lora
from .memory import available_bytes
from .products import has_onednn

COPY_SHARE = 0.6  # weights and their copy may take this share of the memory; layers beyond it decode as they are
SIBLINGS = (("q_proj", "k_proj", "v_proj"), ("gate_proj", "up_proj"))  # they read one input, so one product serves
PACKED_ROWS = 16  # what oneDNN lays the weights out for. Any number of rows works.
Product = Callable[[Tensor], Tensor]


@contextmanager
def decoding_weights(model: nn.Module, device: torch.device) -> Iterator[None]:
    """Merge LoRA into a copy, cast it for autocast once, join siblings, and on a CPU lay it out for few rows."""
    room = COPY_SHARE * available_bytes(device) - sum(_bytes(weight) for weight in model.parameters())
    if device.type == "cuda":  # the optimiser's state counts too
        room = COPY_SHARE * available_bytes(device) - torch.cuda.memory_allocated(device)
    before: dict[nn.Module, Any] = {}
    try:
        for layers in _groups(model):
            own = _base(layers[0]).weight.dtype
            dtype = torch.get_autocast_dtype(device.type) if torch.is_autocast_enabled(device.type) else own
            # By the CPU's features and not by a timing, so that a resumed run rounds in the same way.
            packs = device.type == "cpu" and dtype == torch.float32 and has_onednn()
            size = sum(_base(layer).weight.numel() for layer in layers) * dtype.itemsize
            if not (packs or dtype != own or any(map(is_plain_lora, layers))) or size > room:
                continue
            room -= size
            with torch.autocast(device.type, enabled=False):
                weights, biases = zip(*(_merged(layer, dtype) for layer in layers), strict=True)
            product = _product(_joined(weights), None if biases[0] is None else _joined(biases), packs=packs)
            shared = _Shared(product, [len(weight) for weight in weights])
            for index, layer in enumerate(layers):
                before[layer] = vars(layer).get("forward")
                layer.forward = product if len(layers) == 1 else partial(shared.part, index)
        yield
    finally:
        for layer, forward in before.items():
            del layer.forward
            if forward is not None:
                layer.forward = forward


class _Shared:
    """One product for several layers: the first to be called on an input computes it, and each takes its part once."""

    def __init__(self, product: Product, sizes: list[int]) -> None:
        self.product, self.sizes = product, sizes
        self._inputs: Tensor | None = None
        self._parts: dict[int, Tensor] = {}

    def part(self, index: int, inputs: Tensor) -> Tensor:
        if inputs is not self._inputs or index not in self._parts:
            self._inputs, self._parts = inputs, dict(enumerate(self.product(inputs).split_with_sizes(self.sizes, -1)))
        part = self._parts.pop(index)
        if not self._parts:
            self._inputs = None
        return part


def _groups(module: nn.Module) -> Iterator[list[Any]]:
    """Each plain linear or plain LoRA layer, alone or with its siblings."""
    if _is_linear(module):
        yield [module]
    elif not hasattr(module, "base_layer"):  # any other kind of adapter decodes as it is
        children = dict(module.named_children())
        for names in SIBLINGS:
            if all(name in children and _is_linear(children[name]) for name in names):
                bases = [_base(children[name]) for name in names]
                if len({(base.weight.shape[1], base.weight.dtype, base.bias is None) for base in bases}) == 1:
                    yield [children.pop(name) for name in names]
        for child in children.values():
            yield from _groups(child)


def _is_linear(layer: nn.Module) -> bool:
    from transformers.pytorch_utils import Conv1D

    return not is_hooked(layer) and (type(layer) in (nn.Linear, Conv1D) or is_plain_lora(layer))


def _base(layer: Any) -> Any:
    return getattr(layer, "base_layer", layer)


def _merged(layer: Any, dtype: torch.dtype) -> tuple[Tensor, Tensor | None]:
    """The weight as (outputs, inputs), and the bias."""
    base = _base(layer)
    weight = base.weight.detach() if isinstance(base, nn.Linear) else base.weight.detach().T
    if layer is not base:
        up, down = (part["default"].weight.float() for part in (layer.lora_B, layer.lora_A))
        weight = torch.addmm(weight.float(), up, down, alpha=layer.scaling["default"])
    return weight.to(dtype), None if base.bias is None else base.bias.to(dtype)


def _joined(parts: Any) -> Tensor:
    return torch.cat(parts) if len(parts) > 1 else parts[0]


def _product(weight: Tensor, bias: Tensor | None, *, packs: bool) -> Product:
    if not packs:
        return partial(functional.linear, weight=weight, bias=bias)
    # BLAS would lay the whole matrix out anew for each token, which costs as much as the product.
    packed, linear = torch.ops.mkldnn._reorder_linear_weight(weight, PACKED_ROWS), torch.ops.mkldnn._linear_pointwise
    return lambda inputs: linear.default(inputs, packed, bias, "none", [], "")


def _bytes(tensor: Tensor) -> int:
    """Counting a trained weight's gradient and Adam's two moments."""
    return tensor.numel() * tensor.element_size() * (4 if tensor.requires_grad else 1)
