"""Find the layers that hold all their experts in stacked matrices, and read those with their adapter."""

import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from litpolicy.lm.kernels.four_bits import Chosen, matrices_of

ALIGNMENT = 8  # numbers in a row of any matrix that a GPU multiplies in groups


class Stack(NamedTuple):
    """One projection of all the experts of a layer. Expert e computes x W[e] + x down[e].T up[e] + bias[e]."""

    weight: Tensor  # as the model stores it, which may be in 4 bits
    is_transposed: bool  # whether that is (experts, inputs, outputs), and not (experts, outputs, inputs)
    bias: Tensor | None  # (experts, outputs)
    down: Tensor | None  # (experts, rank, inputs)
    up: Tensor | None  # (experts, rank, outputs), with the adapter's scale

    @property
    def shape(self) -> tuple[int, int, int]:
        """The numbers of experts, inputs and outputs."""
        count, rows, columns = getattr(self.weight, "quant_state", self.weight).shape
        return (count, rows, columns) if self.is_transposed else (count, columns, rows)

    @property
    def dtype(self) -> torch.dtype:
        """What it computes in."""
        dtype: torch.dtype = getattr(self.weight, "quant_state", self.weight).dtype
        return dtype

    def reader(self) -> Callable[[Chosen], Tensor]:
        """Return what reads some experts' weights, as (..., inputs, outputs)."""
        read = matrices_of(self.weight)
        return read if self.is_transposed else lambda chosen: read(chosen).mT


def matrix_names(layer: nn.Module) -> tuple[str, ...]:
    """Name a layer's two stacks of matrices, in the order of their use, if it is a layer of experts."""
    names = ("gate_up_proj" if getattr(layer, "has_gate", True) else "up_proj", "down_proj")
    own = dict(layer.named_parameters(recurse=False))
    if not all(name in own and len(getattr(own[name], "quant_state", own[name]).shape) == 3 for name in names):
        return ()
    return names if is_routed(layer) or _takes_rows_by_expert(layer) else ()


def is_routed(experts: nn.Module) -> bool:
    """Whether experts follow transformers' interface for them, and so are given each token's choices."""
    return hasattr(experts, "has_gate")


def _takes_rows_by_expert(experts: nn.Module) -> bool:
    """Whether experts are given as many rows each, one expert's after another's, as in Llama 4."""
    return hasattr(experts, "act_fn") and list(inspect.signature(type(experts).forward).parameters)[2:] == []


def unwrapped(layer: Any) -> Any:
    """Return the layer within PEFT's wrappers, of which each adapted stack has one."""
    return unwrapped(layer.base_layer) if hasattr(layer, "parameter_name") else layer


def expert_layers(model: nn.Module, prefix: str = "") -> dict[str, nn.Module]:
    """Name a model's layers of experts. Where one has an adapter, it is the outermost wrapper."""
    found: dict[str, nn.Module] = {}
    for name, child in model.named_children():
        found |= {prefix + name: child} if matrix_names(unwrapped(child)) else expert_layers(child, f"{prefix}{name}.")
    return found


def empty_stacks(experts: Any) -> list[Stack]:
    """Return the two projections of a layer of experts, without any adapter."""
    is_transposed = not is_routed(experts) or experts.is_transposed
    return [
        Stack(getattr(experts, name), is_transposed, getattr(experts, f"{name}_bias", None), None, None)
        for name in matrix_names(experts)
    ]


def stacks_of(layer: Any) -> list[Stack]:
    """Return the two projections of a layer of experts, with the adapter's factors laid out expert by expert."""
    experts = unwrapped(layer)
    stacks = dict(zip(matrix_names(experts), empty_stacks(experts), strict=True))
    while layer is not experts:
        if not (layer.disable_adapters or layer.merged):
            stacks[layer.parameter_name] = _with_adapter(stacks[layer.parameter_name], layer, is_routed(experts))
        layer = layer.base_layer
    return list(stacks.values())


def _with_adapter(stack: Stack, wrapper: Any, is_a_first: bool) -> Stack:
    """Read PEFT's factors. It takes the inputs of experts that do not state their layout for their outputs."""
    count = stack.shape[0]
    a = wrapper.lora_A["default"].weight.unflatten(0, (count, -1))
    b = (wrapper.lora_B["default"].weight * wrapper.scaling["default"]).unflatten(1, (-1, count)).permute(2, 1, 0)
    factors = [factor.to(stack.dtype).contiguous() for factor in ((a, b) if is_a_first else (b, a))]
    missing = -a.shape[1] % ALIGNMENT if a.is_cuda else 0
    down, up = (functional.pad(factor, (0, 0, 0, missing)) if missing else factor for factor in factors)
    return stack._replace(down=down, up=up)
