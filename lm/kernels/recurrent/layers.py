"""Convolutions, linear attention and state-space layers over a prefix tree, and one token at a time.

Such a layer mixes tokens through two functions of its own module: a short causal convolution, and a scan that carries a
state. While the layer runs, each is replaced by one that calls the original on the tree's segments, and hands a
segment's last state to its children. So no model is rewritten.
"""

import threading
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from litpolicy.lm.kernels.attention.decode import DecodingStep
from litpolicy.lm.kernels.attention.tree import Tree
from litpolicy.lm.kernels.segments import CHUNK, ROOT, known_state
from litpolicy.runtime.internals.transformers_internals import functions_beside, replacing_functions

from . import delta_rule

Function = Callable[..., Any]
_ONE_AT_A_TIME = threading.RLock()  # the functions that are replaced serve every model of a family, in every thread


class Scan(NamedTuple):
    """How to call one of transformers' scans."""

    state: str  # the keyword of the state to start from
    keep: str  # the keyword that has it return its last state
    returns_pair: bool  # even when it is not asked to
    one_token: str | None = None  # a twin that is faster for a single token


CONVOLUTION = "causal_conv1d_fn"
# Both in one kernel. Where that gives None, the layer takes the two steps.
SHORTCUT = "mamba2_split_conv1d_scan_combined"
SCANS = {
    "torch_chunk_gated_delta_rule": Scan(
        "initial_state", "output_final_state", True, "torch_recurrent_gated_delta_rule"
    ),
    "chunk_kimi_delta_attention": Scan("initial_state", "output_final_state", True, "recurrent_kimi_delta_attention"),
    "mamba2_chunk_scan": Scan("initial_states", "return_final_states", False),
}


@dataclass
class RecurrentLayout:
    """What a model's recurrent layers are running on. With None, they are the model's own."""

    current: Tree | DecodingStep | None = None
    delta_rule_in_c: bool = False


def mixers(model: nn.Module) -> list[nn.Module]:
    """List the layers that mix tokens in another way than attention. Each has a convolution over single channels."""

    def has_convolution(layer: nn.Module) -> bool:
        return any(isinstance(child, nn.Conv1d) and child.groups == child.in_channels for child in layer.children())

    return list(filter(has_convolution, model.modules()))


def mixing_calls(layer: nn.Module) -> int:
    """Count the fewest calls in which a layer must reach us: a convolution, and a scan if it has a rate of decay."""
    return 1 + any(name.rpartition(".")[2] == "A_log" for name, _ in layer.named_parameters())


def has_delta_rule(layer: nn.Module) -> bool:
    """Whether a layer's scan is the gated delta rule."""
    return delta_rule.REPLACES[0] in functions_beside(layer)


def follow_layout(layer: nn.Module, layout: RecurrentLayout) -> None:
    """Have a layer run on whatever the layout holds. `del layer.forward` undoes it."""
    layer.forward = partial(_forward, layer, layout)


def _forward(layer: nn.Module, layout: RecurrentLayout, *arguments: Any, **options: Any) -> Any:
    with _ONE_AT_A_TIME:
        return _forward_on(layout, layer, arguments, options)


def _forward_on(layout: RecurrentLayout, layer: nn.Module, arguments: tuple[Any, ...], options: dict[str, Any]) -> Any:
    current = layout.current
    if current is None:
        return type(layer).forward(layer, *arguments, **options)
    options = {name: value for name, value in options.items() if value is not current}  # meant for attention
    own = functions_beside(layer)
    if layout.delta_rule_in_c:
        own = {**own, **dict.fromkeys(delta_rule.REPLACES, delta_rule.gated_delta_rule)}
    replacements: dict[str, Function] = {SHORTCUT: lambda *given, **named: None}
    if isinstance(current, Tree):
        if CONVOLUTION in own:
            replacements[CONVOLUTION] = partial(_convolve_tree, own[CONVOLUTION], current)
        replacements |= {name: partial(_scan_tree, own[name], SCANS[name], current) for name in SCANS if name in own}
    else:
        replacements[CONVOLUTION] = partial(_convolve_step, current)
        for name in SCANS.keys() & own.keys():
            replacements[name] = partial(_scan_step, own[SCANS[name].one_token or name], SCANS[name], current)
    with replacing_functions(layer, replacements):
        return type(layer).forward(layer, *arguments, **options)


# Convolutions, on (rows, channels, length)


def _history(weight: Tensor, options: dict[str, Any]) -> int:
    return int((weight.shape[-1] - 1) * options.get("dilation", 1))


def _convolve_tree(convolve: Function, tree: Tree, x: Tensor, weight: Tensor, *others: Any, **options: Any) -> Tensor:
    known = [window.T.to(x.dtype) for window in tree.next_known_states()]
    tokens, places, kept = tree.segments.windows(_history(weight, options))
    rows = torch.cat([x[0].T, x.new_zeros(1, x.shape[1]), *known])
    if tree.kept_at:
        tree.states.append(rows[kept].mT)
    output: Tensor = convolve(rows.index_select(0, tokens).T[None], weight, *others, **options)
    return output[0].T.index_select(0, places).T[None]


def _convolve_step(
    step: DecodingStep,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: str | None = None,
    **options: Any,
) -> Tensor:
    """Convolve one token as a weighted sum, which takes a fraction of a convolution kernel's time."""
    from transformers.activations import ACT2FN

    window = torch.cat([step.take_state().to(x.dtype), x], 2)
    step.put_state(window[:, :, 1:])
    output = (window[:, :, :: options.get("dilation", 1)].float() * weight).sum(2, keepdim=True)
    if bias is not None:
        output += bias[:, None]
    return (output if activation is None else ACT2FN[activation](output)).to(x.dtype)


# Scans, whose arguments for each token are (rows, length, …)


def _scan_tree(scan: Function, form: Scan, tree: Tree, *arguments: Any, **options: Any) -> Any:
    states = {known_state(number): state for number, state in enumerate(tree.next_known_states())}
    segments = tree.segments
    tokens, places = segments.order
    sizes = [len(batch) * width for batch, width in zip(segments.batches, segments.widths, strict=True)]
    given: dict[int | str, Any] = dict([*enumerate(arguments), *options.items()])
    by_token = {
        key: value[0].index_select(0, tokens).split(sizes)
        for key, value in given.items()
        if isinstance(value, Tensor) and value.ndim > 2 and value.shape[:2] == (1, len(places))
    }
    outputs = []
    for index, (batch, width) in enumerate(zip(segments.batches, segments.widths, strict=True)):
        own = given | {key: parts[index].unflatten(0, (len(batch), width)) for key, parts in by_token.items()}
        parents = [segments.all[number].parent for number in batch]
        start = None if parents[0] == ROOT else torch.stack([states[parent] for parent in parents])
        positional = [own.pop(place) for place in range(len(arguments))]
        output, last = _scan(scan, form, start, width, positional, {str(key): value for key, value in own.items()})
        outputs.append(output.flatten(0, 1))
        if segments.all[batch[0]].hands_on:
            states.update(zip(batch, last.unbind(), strict=True))
    if tree.kept_at:
        tree.states.append(torch.stack([states[number] for number in segments.ending_at]))
    whole = torch.cat(outputs).index_select(0, places)[None]
    return (whole, None) if form.returns_pair else whole


def _scan_step(scan: Function, form: Scan, step: DecodingStep, *arguments: Any, **options: Any) -> Any:
    output, last = _scan(scan, form, step.take_state(), 1, list(arguments), options)
    step.put_state(last)
    return (output, None) if form.returns_pair else output


def _scan(
    scan: Function, form: Scan, start: Tensor | None, length: int, arguments: list[Any], options: dict[str, Any]
) -> tuple[Tensor, Tensor]:
    options = options | {form.state: start, form.keep: True}
    if arguments[0].is_cpu:  # torch's own version pads to whole chunks. A GPU's kernels want theirs.
        options["chunk_size"] = min(length, options.get("chunk_size") or CHUNK)
    output, last = scan(*arguments, **options)
    return output, last
