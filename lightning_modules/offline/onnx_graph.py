"""A policy as an ONNX graph, from raw observations to actions."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from litpolicy.datamodules.offline import Spaces
from litpolicy.runtime.formats import VERSIONS
from litpolicy.runtime.types import Array

from .networks import Scaler

if TYPE_CHECKING:
    from onnx import NodeProto, TensorProto

OPSET = 17  # an old operator set and file version, which every runtime in use reads
IR_VERSION = 8


class _Graph:
    """Collects nodes and constants."""

    def __init__(self) -> None:
        self.nodes: list[NodeProto] = []
        self.constants: list[TensorProto] = []

    def apply(self, operator: str, *inputs: str | float | Array, **attributes: int) -> str:
        """Add a node, and return its output's name. An input is such a name, or else a constant."""
        from onnx import helper

        names = [value if isinstance(value, str) else self._constant(value) for value in inputs]
        output = f"value_{len(self.nodes)}"
        node = helper.make_node(operator, names, [output])
        node.attribute.extend(helper.make_attribute(name, value) for name, value in attributes.items())
        self.nodes.append(node)
        return output

    def _constant(self, value: float | Array) -> str:
        from onnx import numpy_helper

        name = f"constant_{len(self.constants)}"
        self.constants.append(numpy_helper.from_array(np.asarray(value, np.float32), name))
        return name


def save_onnx(layers: Sequence[tuple[Array, Array]], mean: Array, std: Array, spaces: Spaces, file: Path) -> None:
    """Write a graph from `observation` (batch, size), and `mask` (batch, actions) if there are masks, to `action`."""
    import onnx
    from onnx import TensorProto, helper

    graph = _Graph()
    x = graph.apply("Sub", "observation", mean)
    x = graph.apply("Div", x, std)
    x = graph.apply("Clip", x, -Scaler.CLIP, Scaler.CLIP)
    for index, (weight, bias) in enumerate(layers):
        if index > 0:
            x = graph.apply("Relu", x)
        x = graph.apply("Gemm", x, weight, bias, transB=1)
    inputs = [helper.make_tensor_value_info("observation", TensorProto.FLOAT, ["batch", len(spaces.observations)])]
    if spaces.masked:
        inputs.append(helper.make_tensor_value_info("mask", TensorProto.BOOL, ["batch", len(spaces.actions)]))
        x = graph.apply("Where", "mask", x, -np.inf)
    if spaces.discrete:
        graph.apply("ArgMax", x, axis=1, keepdims=0)
        output = helper.make_tensor_value_info("action", TensorProto.INT64, ["batch"])
    else:
        _map_onto_bounds(graph, x, np.array(spaces.low), np.array(spaces.high))
        output = helper.make_tensor_value_info("action", TensorProto.FLOAT, ["batch", len(spaces.actions)])
    graph.nodes[-1].output[0] = "action"
    model = helper.make_model(
        helper.make_graph(graph.nodes, "policy", inputs, [output], graph.constants),
        producer_name="litpolicy",
        model_version=VERSIONS["export"],
        opset_imports=[helper.make_opsetid("", OPSET)],
        ir_version=IR_VERSION,
    )
    onnx.checker.check_model(model, full_check=True)
    onnx.save(model, file)


def _map_onto_bounds(graph: _Graph, x: str, low: Array, high: Array) -> None:
    x = graph.apply("Tanh", x)
    x = graph.apply("Mul", x, (high - low) / 2)
    x = graph.apply("Add", x, (high + low) / 2)
    x = graph.apply("Max", x, low)
    graph.apply("Min", x, high)
