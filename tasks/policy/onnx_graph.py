"""A policy as an ONNX graph, from raw observations to actions."""

import json
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from litpolicy.data.decisions import OBSERVATION_CLIP
from litpolicy.runtime.storage.formats import VERSIONS
from litpolicy.runtime.types import Array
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

    def input(self, name: str, dtype: DTypeLike, *shape: int) -> str:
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

    def constant(self, value: ArrayLike, dtype: DTypeLike) -> str:
        """Add a constant, and return its name."""
        from onnx import numpy_helper

        name = f"constant_{len(self.constants)}"
        self.constants.append(numpy_helper.from_array(np.asarray(value, dtype), name))
        return name


def _batch_of(name: str, dtype: DTypeLike, shape: tuple[int, ...]) -> "ValueInfoProto":
    from onnx import helper

    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(np.dtype(dtype)), ["batch", *shape])


def save_onnx(policy: Policy, file: Path) -> None:
    """Write a graph from `observation` (batch, size), and `mask` (batch, actions) if there are masks, to `action`.

    Raw columns are inputs of their own in place of `observation`, and a discrete action then has its `action_name`.
    Every graph has the names of its actions in its metadata.
    """
    import onnx
    from onnx import helper

    spaces = policy.spaces
    columns = policy.columns
    graph = _OnnxGraph()
    if columns:
        x = graph.apply("Concat", *(part for column in columns for part in _encode(graph, column)), axis=1)
    else:
        x = graph.input("observation", np.float32, len(spaces.observations))
    x = graph.apply("Sub", x, policy.mean)
    x = graph.apply("Div", x, policy.std)
    x = graph.apply("Clip", x, -OBSERVATION_CLIP, OBSERVATION_CLIP)
    for index, (weight, bias) in enumerate(policy.layers):
        if index > 0:
            x = graph.apply("Relu", x)
        x = graph.apply("Gemm", x, weight, bias, transB=1)
    if spaces.masked:
        x = graph.apply("Where", graph.input("mask", bool, len(spaces.actions)), x, -np.inf)
    if spaces.discrete:
        graph.apply("ArgMax", x, axis=1, keepdims=0)
        graph.output("action", np.int64)
    else:
        _map_onto_bounds(graph, x, np.array(spaces.low), np.array(spaces.high))
        graph.output("action", np.float32, len(spaces.actions))
    if spaces.discrete and columns:
        graph.apply("Gather", graph.constant(spaces.actions, object), "action")
        graph.output("action_name", object)
    domains = sorted({node.domain for node in graph.nodes})
    model = helper.make_model(
        helper.make_graph(graph.nodes, "policy", graph.inputs, graph.outputs, graph.constants),
        producer_name="litpolicy",
        model_version=VERSIONS["export"],
        opset_imports=[helper.make_opsetid(domain, OPSETS[domain]) for domain in domains],
        ir_version=IR_VERSION,
    )
    helper.set_model_props(model, {"actions": json.dumps(spaces.actions)})
    onnx.checker.check_model(model, full_check=True)
    onnx.save(model, file)


def _encode(graph: _OnnxGraph, column: RawColumn) -> list[str]:
    """Add a raw column as an input, and return the matrices that it becomes."""
    from onnx import TensorProto

    name = f"columns.{column.name}"
    if isinstance(column, CategoryColumn):
        codes = column.codes
        code = graph.apply(
            "LabelEncoder",
            graph.input(name, object),
            domain=ML_DOMAIN,
            keys_strings=list(codes),
            values_int64s=list(codes.values()),
            default_int64=len(column.categories),
        )
        return [graph.apply("Gather", column.vectors, code)]
    values = graph.apply("Unsqueeze", graph.input(name, np.float32), graph.constant([1], np.int64))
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
