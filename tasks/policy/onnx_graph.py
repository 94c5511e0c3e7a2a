"""A policy as an ONNX graph, from raw observations to actions."""

import json
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from litpolicy.data.decisions import OBSERVATION_CLIP, ActionParts, Spaces, are_whole_numbers
from litpolicy.runtime.storage.formats import VERSIONS
from litpolicy.runtime.types import Array
from litpolicy.tasks.transitions.history import StepHistory
from litpolicy.tasks.transitions.log import LARGEST
from litpolicy.tasks.transitions.raw_columns import CategoryColumn, RawColumn

from .greedy import Policy

if TYPE_CHECKING:
    from onnx import NodeProto, TensorProto, ValueInfoProto

ML_DOMAIN = "ai.onnx.ml"
OPSETS = {"": 17, ML_DOMAIN: 2}  # old operator sets and an old file version, which every runtime in use reads
IR_VERSION = 8


class _OnnxGraph:
    """Collects inputs, nodes, constants and outputs."""

    def __init__(self) -> None:
        self.inputs: list[ValueInfoProto] = []
        self.nodes: list[NodeProto] = []
        self.constants: list[TensorProto] = []
        self.outputs: list[ValueInfoProto] = []

    def input(self, name: str, dtype: DTypeLike, *shape: int | str) -> str:
        """Add an input with a row for each item of the batch, and return its name."""
        self.inputs.append(_batch_of(name, dtype, shape))
        return name

    def output(self, name: str, dtype: DTypeLike, *shape: int) -> None:
        """Make the last node's result an output."""
        self.nodes[-1].output[0] = name
        self.outputs.append(_batch_of(name, dtype, shape))

    def apply(self, operator: str, *inputs: str | float | Array, domain: str | None = None, **attributes: Any) -> str:
        """Add a node, and return its output's name. An input is such a name, or else a constant of floats."""
        from onnx import helper

        names = [value if isinstance(value, str) else self.constant(value, np.float32) for value in inputs]
        output = f"value_{len(self.nodes)}"
        self.nodes.append(helper.make_node(operator, names, [output], domain=domain, **attributes))
        return output

    def whole(self, value: ArrayLike) -> str:
        """Add a constant of whole numbers, and return its name."""
        return self.constant(value, np.int64)

    def constant(self, value: ArrayLike, dtype: DTypeLike) -> str:
        """Add a constant, and return its name."""
        from onnx import numpy_helper

        name = f"constant_{len(self.constants)}"
        self.constants.append(numpy_helper.from_array(np.asarray(value, dtype), name))
        return name


def _batch_of(name: str, dtype: DTypeLike, shape: tuple[int | str, ...]) -> "ValueInfoProto":
    from onnx import helper

    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(np.dtype(dtype)), ["batch", *shape])


def save_onnx(policy: Policy, file: Path) -> None:
    """Write a graph from `observation` (batch, size), and `mask` (batch, actions) if there are masks, to `action`.

    Raw columns are inputs of their own in place of `observation`, and a discrete action then has its `action_name`.
    With history, those inputs have an axis of steps after the batch's, beside `earlier_actions` and `step`. Every graph
    has the names of its actions in its metadata.
    """
    import onnx
    from onnx import helper

    spaces = policy.spaces
    columns = policy.columns
    graph = _OnnxGraph()
    history = StepHistory(spaces)
    steps = [history.length] if history.length > 1 else []
    if columns:
        x = graph.apply("Concat", *(part for column in columns for part in _encode(graph, column, steps)), axis=-1)
    else:
        x = graph.input("observation", np.float32, *steps, history.size)
    if steps:
        x = _join_steps(graph, x, history)
    x = graph.apply("Sub", x, policy.mean)
    x = graph.apply("Div", x, policy.std)
    x = graph.apply("Clip", x, -OBSERVATION_CLIP, OBSERVATION_CLIP)
    for index, (weight, bias) in enumerate(policy.layers):
        if index > 0:
            x = graph.apply("Relu", x)
        x = graph.apply("Gemm", x, weight, bias, transB=1)
    if spaces.discrete:
        _choose(graph, x, spaces, with_names=bool(columns))
    else:
        _map_onto_bounds(graph, x, np.array(spaces.low), np.array(spaces.high))
        graph.output("action", np.float32, len(spaces.actions))
    domains = sorted({node.domain for node in graph.nodes})
    model = helper.make_model(
        helper.make_graph(graph.nodes, "policy", graph.inputs, graph.outputs, graph.constants),
        producer_name="litpolicy",
        model_version=VERSIONS["export"],
        opset_imports=[helper.make_opsetid(domain, OPSETS[domain]) for domain in domains],
        ir_version=IR_VERSION,
    )
    names = {"actions": spaces.actions, "action_parts": spaces.parts}
    helper.set_model_props(model, {key: json.dumps(value) for key, value in names.items() if value})
    onnx.checker.check_model(model, full_check=True)
    onnx.save(model, file)


def _choose(graph: _OnnxGraph, scores: str, spaces: Spaces, *, with_names: bool) -> None:
    """Add the best allowed action as an output: its index, or the number of each of its parts."""
    parts = ActionParts(spaces.parts) if spaces.parts else None
    if spaces.masked:
        allowed = graph.input("mask", bool, len(spaces.actions)) if parts is None else _allowed(graph, parts)
        scores = graph.apply("Where", allowed, scores, -np.inf)
    index = graph.apply("ArgMax", scores, axis=1, keepdims=0)
    if parts is None:
        graph.output("action", np.int64)
        if with_names:
            graph.apply("Gather", graph.constant(spaces.actions, object), "action")
            graph.output("action_name", object)
        return
    graph.apply("Gather", graph.whole(parts.numbers), index)
    graph.output("action", np.int64, len(parts.sizes))
    if with_names or not all(map(are_whole_numbers, parts.choices.values())):
        graph.apply("Gather", graph.constant(parts.combinations, object), index)
        graph.output("action_name", object, len(parts.sizes))


def _allowed(graph: _OnnxGraph, parts: ActionParts) -> str:
    """Add a mask of either width that `ActionParts.allowed` takes, and return a flag for each action."""
    from onnx import TensorProto

    choices, actions = sum(parts.sizes), len(parts.numbers)
    mask = graph.apply("Cast", graph.input("mask", bool, "flags"), to=TensorProto.FLOAT)
    is_by_part = graph.apply("Equal", graph.apply("Shape", mask, start=1), graph.whole([choices]))
    shape = graph.apply("Where", is_by_part, graph.whole([0, choices]), graph.whole([0, actions]))
    mask = graph.apply("Reshape", mask, shape)  # fails for any other width
    places = graph.apply(
        "Where", is_by_part, graph.whole(parts.choice_places), graph.whole(np.arange(actions)[:, None])
    )
    flags = graph.apply("ReduceMin", graph.apply("Gather", mask, places, axis=1), axes=[2], keepdims=0)
    return graph.apply("Cast", flags, to=TensorProto.BOOL)


def _join_steps(graph: _OnnxGraph, observations: str, history: StepHistory) -> str:
    """Add the inputs `earlier_actions` and `step`, and make states of observations (batch, steps, size)."""
    actions = _earlier_actions(graph, history)
    step = graph.apply("Unsqueeze", graph.input("step", np.int64), graph.whole([1]))
    observed = graph.apply("Gather", observations, graph.whole(history.length - 1), axis=1)
    blocks = [observed]
    for back in range(1, history.length):
        place = graph.whole(history.length - 1 - back)
        has_begun = graph.apply("GreaterOrEqual", step, graph.whole(back))
        observed = graph.apply("Where", has_begun, graph.apply("Gather", observations, place, axis=1), observed)
        taken = graph.apply("Where", has_begun, graph.apply("Gather", actions, place, axis=1), history.no_action)
        blocks += [observed, taken]
    return graph.apply("Concat", *blocks, axis=1)


def _earlier_actions(graph: _OnnxGraph, history: StepHistory) -> str:
    """Add them as an input, in the form of the output `action`, and return them as a state has them."""
    from onnx import TensorProto

    spaces = history.spaces
    steps = history.length - 1
    if not spaces.discrete:
        actions = graph.input("earlier_actions", np.float32, steps, len(spaces.actions))
        return graph.apply("Pad", actions, graph.whole([0, 0, 0, 0, 0, 1]), 1.0)
    if spaces.parts:
        parts = ActionParts(spaces.parts)
        actions = graph.input("earlier_actions", np.int64, steps, len(parts.sizes))
        actions = graph.apply("Gather", actions, graph.whole(np.arange(len(parts.sizes)).repeat(parts.sizes)), axis=2)
        choices = np.concatenate(parts.choice_numbers)
    else:
        actions = graph.apply("Unsqueeze", graph.input("earlier_actions", np.int64, steps), graph.whole([2]))
        choices = np.arange(len(spaces.actions))
    return graph.apply("Cast", graph.apply("Equal", actions, graph.whole(choices)), to=TensorProto.FLOAT)


def _encode(graph: _OnnxGraph, column: RawColumn, steps: list[int]) -> list[str]:
    """Add a raw column as an input (batch, *steps), and return the arrays (batch, *steps, size) that it becomes."""
    from onnx import TensorProto

    name = f"columns.{column.name}"
    if isinstance(column, CategoryColumn):
        codes = column.codes
        code = graph.apply(
            "LabelEncoder",
            graph.input(name, object, *steps),
            domain=ML_DOMAIN,
            keys_strings=list(codes),
            values_int64s=list(codes.values()),
            default_int64=len(column.categories),
        )
        return [graph.apply("Gather", column.vectors, code)]
    values = graph.apply("Unsqueeze", graph.input(name, np.float32, *steps), graph.whole([1 + len(steps)]))
    is_number = graph.apply("Less", graph.apply("Abs", values), LARGEST)
    parts = [graph.apply("Where", is_number, values, column.fill)]
    if column.flags_blanks:
        parts.append(graph.apply("Cast", graph.apply("Not", is_number), to=TensorProto.FLOAT))
    return parts


def _map_onto_bounds(graph: _OnnxGraph, x: str, low: Array, high: Array) -> None:
    x = graph.apply("Tanh", x)
    x = graph.apply("Mul", x, (high - low) / 2)
    x = graph.apply("Add", x, (high + low) / 2)
    x = graph.apply("Max", x, low)
    graph.apply("Min", x, high)
