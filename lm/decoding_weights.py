"""For the length of a rollout, give linear layers weights that suit decoding. The model's own are never written to."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from .memory import available_bytes

COPY_SHARE = 0.6  # weights and their copy may take this share of the memory; layers beyond it decode as they are


@contextmanager
def decoding_weights(model: nn.Module, device: torch.device) -> Iterator[None]:
    """Merge LoRA into a copy, cast it for autocast once, and on a CPU use the product that is fastest for few rows."""
    room = COPY_SHARE * available_bytes(device) - sum(_bytes(weight) for weight in model.parameters())
    if device.type == "cuda":  # the optimiser's state counts too
        room = COPY_SHARE * available_bytes(device) - torch.cuda.memory_allocated(device)
    # By the CPU's features and not by a timing, so that a resumed run rounds in the same way.
    transposed = device.type == "cpu" and torch.backends.cpu.get_cpu_capability() == "AVX512"
    product = _by_weight_rows if device.type == "cpu" and not transposed else functional.linear
    changed = []
    try:
        for layer, base in _layers(model):
            cast = torch.is_autocast_enabled(device.type)
            dtype = torch.get_autocast_dtype(device.type) if cast else base.weight.dtype
            copied = layer is not base or transposed or dtype != base.weight.dtype
            if (size := copied * base.weight.numel() * dtype.itemsize) > max(room, 0):
                continue
            room, weight = room - size, base.weight.detach()
            if layer is not base:
                with torch.autocast(device.type, enabled=False):
                    weight = layer.get_delta_weight("default").float().add_(weight)
            weight = (weight if isinstance(base, nn.Linear) else weight.T).to(dtype)
            weight = weight.T.contiguous().T if transposed else weight
            layer.forward = partial(product, weight=weight, bias=None if base.bias is None else base.bias.to(dtype))
            changed.append(layer)
        yield
    finally:
        for layer in changed:
            del layer.forward


def _layers(module: nn.Module) -> Iterator[tuple[Any, Any]]:
    """Each plain linear layer or plain LoRA layer, with the layer that holds its weight."""
    from peft.tuners import lora
    from transformers.pytorch_utils import Conv1D

    if "forward" in vars(module):  # another library's hook
        return
    if type(module) is lora.Linear:
        plain = "default" in module.lora_A and not module.lora_variant and module.lora_B["default"].bias is None
        if plain and type(module.base_layer) in (nn.Linear, Conv1D):
            yield module, module.base_layer
    elif type(module) is nn.Linear:
        yield module, module
    else:
        for child in module.children():
            yield from _layers(child)


def _by_weight_rows(inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """With the large matrix on the left, BLAS does not repack it for a handful of rows."""
    flat = inputs.reshape(-1, inputs.shape[-1])
    if len(flat) > 64 or not weight.is_contiguous():
        return functional.linear(inputs, weight, bias)
    output = (weight @ flat.T if bias is None else torch.addmm(bias[:, None], weight, flat.T)).T
    return output.contiguous().view(*inputs.shape[:-1], -1)


def _bytes(tensor: Tensor) -> int:
    """Counting a trained weight's gradient and Adam's two moments."""
    return tensor.numel() * tensor.element_size() * (4 if tensor.requires_grad else 1)
