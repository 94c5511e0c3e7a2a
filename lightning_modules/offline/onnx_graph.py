"""A policy as an ONNX graph, from raw observations to actions."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from litpolicy.runtime.formats import VERSIONS

from .networks import Scaler

if TYPE_CHECKING:
    from .policy import Policy


def save_onnx(policy: "Policy", file: Path) -> None:
    """From `observation` (batch, size), and `mask` (batch, actions) if it was trained with masks, to `action`."""
    import onnx
    from onnx import TensorProto, helper, numpy_helper

    spaces = policy._spaces
    nodes = list[Any]()
    constants = list[Any]()

    def apply(operator: str, *inputs: Any, **attributes: Any) -> str:
        names = []
        for value in inputs:
            if not isinstance(value, str):
                constants.append(numpy_helper.from_array(np.asarray(value, np.float32), f"constant_{len(constants)}"))
            names.append(value if isinstance(value, str) else constants[-1].name)
        nodes.append(helper.make_node(operator, names, [f"value_{len(nodes)}"], **attributes))
        return str(nodes[-1].output[0])

    x = apply("Clip", apply("Div", apply("Sub", "observation", policy._mean), policy._std), -Scaler.CLIP, Scaler.CLIP)
    for index, (weight, bias) in enumerate(policy._layers):
        x = apply("Gemm", apply("Relu", x) if index else x, weight, bias, transB=1)
    inputs = [helper.make_tensor_value_info("observation", TensorProto.FLOAT, ["batch", len(spaces.observations)])]
    if spaces.masked:
        inputs.append(helper.make_tensor_value_info("mask", TensorProto.BOOL, ["batch", len(spaces.actions)]))
        x = apply("Where", "mask", x, -np.inf)
    if spaces.discrete:
        apply("ArgMax", x, axis=1, keepdims=0)
        output = helper.make_tensor_value_info("action", TensorProto.INT64, ["batch"])
    else:
        low = np.array(spaces.low)
        high = np.array(spaces.high)
        x = apply("Add", apply("Mul", apply("Tanh", x), (high - low) / 2), (high + low) / 2)
        apply("Min", apply("Max", x, low), high)
        output = helper.make_tensor_value_info("action", TensorProto.FLOAT, ["batch", len(spaces.actions)])
    nodes[-1].output[0] = "action"
    graph = helper.make_graph(nodes, "policy", inputs, [output], constants)
    # An old operator set and file version, which every runtime in use reads.
    options = {"opset_imports": [helper.make_opsetid("", 17)], "ir_version": 8}
    model = helper.make_model(graph, producer_name="litpolicy", model_version=VERSIONS["export"], **options)
    onnx.checker.check_model(model, full_check=True)
    onnx.save(model, file)
