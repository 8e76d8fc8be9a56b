"""`AgentLayout.centred` as ONNX nodes. They are made by hand, since JAX works in float32 here."""

from importlib import import_module
from typing import Any

import numpy as np

from heedful.env.agent_layout import LARGEST_FLOAT


def centre_observation(model: Any, origin: np.ndarray) -> None:
    """Make a model take `observation` in float64, and subtract its `agent`'s row of `origin`."""
    onnx, graph = import_module("onnx"), model.graph
    (observation,) = (each for each in graph.input if each.name == "observation")
    observation.type.tensor_type.elem_type = onnx.TensorProto.DOUBLE
    for reader in graph.node:
        reader.input[:] = ["centred" if name == "observation" else name for name in reader.input]

    constants = {
        "origins": origin,
        "least": -LARGEST_FLOAT,
        "most": LARGEST_FLOAT,
        "infinity": np.inf,
    }
    for name, value in constants.items():
        graph.initializer.append(onnx.numpy_helper.from_array(np.array(value, np.float64), name))
    node = onnx.helper.make_node
    nodes = [
        node("Gather", ["origins", "agent"], ["origin"]),
        node("Sub", ["observation", "origin"], ["apart"]),
        # What is huge but finite stays so, and what is not finite stays that.
        node("Abs", ["apart"], ["distance"]),
        node("Less", ["distance", "infinity"], ["is_finite"]),
        node("Clip", ["apart", "least", "most"], ["clipped"]),
        node("Where", ["is_finite", "clipped", "apart"], ["narrowed"]),
        node("Cast", ["narrowed"], ["centred"], to=onnx.TensorProto.FLOAT),
    ]
    for place, each in enumerate(nodes):
        graph.node.insert(place, each)
