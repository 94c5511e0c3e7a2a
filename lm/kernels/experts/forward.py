"""The forward and backward pass of frozen experts.

PEFT would add the adapter to every expert's weights in each pass. That keeps a second copy of them for the backward
pass, computes their whole gradient, and in bf16 rounds a young adapter away.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from litpolicy.lm.kernels.four_bits import Chosen
from litpolicy.runtime.internals.transformers_internals import expert_activation, normalised_by_expert

from .groups import ExpertGroup, groups_of
from .stacks import Stack, expert_layers, is_routed, matrix_names, stacks_of, unwrapped

Activation = Callable[[Tensor], Tensor]


def route_adapters(model: nn.Module) -> None:
    """Give this forward to each layer of experts whose own matrices are frozen. A copy of the model keeps it."""
    for layer in expert_layers(model).values():
        is_frozen = not any(weight.requires_grad for weight in unwrapped(layer).parameters(recurse=False))
        if is_frozen and _has_only_lora(layer):
            layer.forward = partial(experts_forward, layer, None)


def _has_only_lora(layer: Any) -> bool:
    """Whether each of a layer's wrappers adapts one of its matrices, and not a bias."""
    experts = unwrapped(layer)
    return layer is experts or (layer.parameter_name in matrix_names(experts) and _has_only_lora(layer.base_layer))


def has_our_forward(layer: nn.Module) -> bool:
    """Whether `route_adapters` has given a layer its forward."""
    return getattr(vars(layer).get("forward"), "func", None) is experts_forward


def experts_forward(layer: nn.Module, stacks: Sequence[Stack] | None, *given: Tensor, **named: Tensor) -> Tensor:
    """Run a layer of experts on the arguments of its own forward. Unset, `stacks` are read from the layer."""
    experts = unwrapped(layer)
    x, *routing = (*given, *named.values())
    rows = x.reshape(-1, x.shape[-1])
    with torch.autocast(x.device.type, enabled=False):
        stacks = stacks or stacks_of(layer)
        count = stacks[0].shape[0]
        mix = partial(_mixed, stacks, expert_activation(experts))
        if not is_routed(experts):
            return mix(rows, torch.arange(len(rows), device=x.device)[:, None] // (len(rows) // count))
        choices: Tensor
        shares: Tensor
        choices, shares = sorted(routing, key=Tensor.is_floating_point)
        shares = shares * (choices < count)  # some routers may choose no expert
        choices = choices.clamp(max=count - 1)
        if not getattr(experts, "has_post_expert_norm", False):
            return mix(rows, choices, shares).view(x.shape)
        apart = mix(rows.repeat_interleave(choices.shape[1], 0), choices.reshape(-1, 1))
        apart = normalised_by_expert(experts, apart, choices.flatten()).view(*choices.shape, -1)
        return (apart * shares[..., None]).sum(1).to(x.dtype).view(x.shape)


def _mixed(
    stacks: Sequence[Stack], activation: Activation, x: Tensor, choices: Tensor, shares: Tensor | None = None
) -> Tensor:
    """Sum the outputs of each token's experts. x: (tokens, width); choices and shares: (tokens, experts for each)."""
    shares = torch.ones_like(choices, dtype=x.dtype) if shares is None else shares
    inputs = x.to(stacks[0].dtype), choices, shares.float()
    output: Tensor
    if torch.is_grad_enabled():
        output = _Experts.apply(activation, *inputs, *stacks[0], *stacks[1])  # type: ignore[no-untyped-call]
    else:
        output = _forward(stacks, activation, *inputs)
    return output.to(x.dtype)


def _forward(
    stacks: Sequence[Stack],
    activation: Activation,
    x: Tensor,
    choices: Tensor,
    shares: Tensor,
    kept: list[Tensor | None] | None = None,
) -> Tensor:
    """Compute the sum in fp32. `kept` gets three tensors of each group, from which its backward pass can be made."""
    first, second = map(_Projection, stacks)
    total = x.new_zeros(x.shape, dtype=torch.float32)
    shares = shares.reshape(-1, 1)
    for group in groups_of(choices, stacks):
        inner, first_narrow = first.forward(group, x.index_select(0, group.tokens))
        output, second_narrow = second.forward(group, activation(inner))
        total.index_add_(0, group.tokens, output.float().mul_(shares[group.places]))
        if kept is not None:
            kept += inner, first_narrow, second_narrow
    return total


class _Projection:
    """A stack at work in one pass.

    Args:
        wanted: Whether each of the adapter's two factors needs its gradient.

    Attributes:
        gradients: Those two, which `backward` fills in.
    """

    def __init__(self, stack: Stack, wanted: Sequence[bool] = (False, False)) -> None:
        self._stack = stack
        self._weights: Callable[[Chosen], Tensor] = stack.reader()
        self.gradients = [
            torch.zeros_like(tensor) if tensor is not None and is_wanted else None
            for tensor, is_wanted in zip((stack.down, stack.up), wanted, strict=True)
        ]

    def forward(self, group: ExpertGroup, rows: Tensor) -> tuple[Tensor, Tensor | None]:
        """Return the rows' outputs, and their product with the adapter's first factor."""
        _, _, bias, down, up = self._stack
        narrow = None
        if down is None or up is None:
            output = group.times(rows, self._weights(group.chosen))
        else:
            narrow = group.times(rows, down[group.chosen].mT)
            output = group.add_times(group.times(narrow, up[group.chosen]), rows, self._weights(group.chosen))
        return output if bias is None else output.add_(bias[group.experts]), narrow

    def backward(
        self, group: ExpertGroup, grad: Tensor, rows: Tensor, narrow: Tensor | None, shares: Tensor | None = None
    ) -> Tensor:
        """Return the rows' gradient. `shares` weigh each row in the stack's own gradients, but not in that one."""
        _, _, _, down, up = self._stack
        for_down, for_up = self.gradients

        def weighed(tensor: Tensor) -> Tensor:
            return tensor if shares is None else tensor * shares

        if down is None or up is None or narrow is None:
            return group.times(grad, self._weights(group.chosen).mT)
        for_narrow = group.times(grad, up[group.chosen].mT)
        if for_up is not None:
            for_up[group.chosen] = group.outer(weighed(narrow), grad)
        if for_down is not None:
            for_down[group.chosen] = group.outer(weighed(for_narrow), rows)
        return group.add_times(group.times(for_narrow, down[group.chosen]), grad, self._weights(group.chosen).mT)


class _Experts(torch.autograd.Function):
    """Of each row it keeps only the activation's input. The rest is gathered or computed again, without a product."""

    @staticmethod
    def forward(ctx: Any, activation: Activation, x: Tensor, choices: Tensor, shares: Tensor, *fields: Any) -> Tensor:
        stacks = Stack(*fields[:5]), Stack(*fields[5:])
        kept: list[Tensor | None] = []
        total = _forward(stacks, activation, x, choices, shares, kept)
        ctx.activation = activation
        ctx.frozen = [stack[:3] for stack in stacks]  # saving a weight in 4 bits would lose its scales
        ctx.save_for_backward(x, choices, shares, stacks[0].down, stacks[0].up, stacks[1].down, stacks[1].up, *kept)
        return total.to(x.dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, choices, shares, *saved = ctx.saved_tensors
        stacks = Stack(*ctx.frozen[0], *saved[:2]), Stack(*ctx.frozen[1], *saved[2:4])
        first = _Projection(stacks[0], ctx.needs_input_grad[7:9])
        second = _Projection(stacks[1], ctx.needs_input_grad[12:])
        kept = iter(saved[4:])
        for_x = x.new_zeros(x.shape, dtype=torch.float32)
        for_shares = shares.new_zeros(shares.numel())
        shares = shares.reshape(-1, 1).to(x.dtype)
        for group in groups_of(choices, stacks):
            inner, first_narrow, second_narrow = next(kept).detach(), next(kept), next(kept)
            with torch.enable_grad():
                active = ctx.activation(inner.requires_grad_())
            share = shares[group.places]
            for_output = grad.index_select(0, group.tokens)
            for_active = second.backward(group, for_output, active, second_narrow, share)
            # A share's gradient is for_output . output, which needs no output: the second projection is linear.
            for_share = (for_active * active).sum(1, dtype=torch.float32)
            if stacks[1].bias is not None:
                for_share += (for_output * stacks[1].bias[group.experts]).sum(1, dtype=torch.float32)
            for_shares[group.places] = for_share
            (for_inner,) = torch.autograd.grad(active, inner, for_active.mul_(share))
            for_rows = first.backward(group, for_inner, x.index_select(0, group.tokens), first_narrow)
            for_x.index_add_(0, group.tokens, for_rows.float())
        for_inputs = for_x.to(x.dtype), None, for_shares.view(choices.shape)
        frozen = None, None, None
        return None, *for_inputs, *frozen, *first.gradients, *frozen, *second.gradients
