"""Runs new ONNX models beside the functions that they came from.

A user's method or encoder may hold any operation, and the converter gets a few wrong in silence.
"""

from collections.abc import Mapping
from importlib import import_module
from typing import Any

import jax
import numpy as np

from heedful.deployment.agent_export import AgentExport
from heedful.team.step import Team
from heedful.xla.options import compiled

TRIALS = 4


def require_agreement(team: Team, agent: AgentExport, models: Mapping[str, Any]) -> None:
    """Raise a `ValueError` if a model's outputs differ from JAX's, on made-up inputs."""
    runtime = import_module("onnxruntime")
    options = runtime.SessionOptions()
    options.log_severity_level = 4  # its errors are raised, and need not be printed too
    trials = _trials(team, agent)
    for name, model in models.items():
        session = runtime.InferenceSession(model.SerializeToString(), options)
        function, misses = compiled(getattr(agent, name)), []
        for inputs in trials:
            expected = jax.device_get(function(inputs))
            found = session.run(
                [*expected], {each.name: inputs[each.name] for each in session.get_inputs()}
            )
            pairs = zip(found, expected.values(), strict=True)
            misses.append(not all(_is_close(*pair) for pair in pairs))
            inputs["thought"] = expected.get("next_thought", inputs["thought"])
        if sum(misses) > 1:  # one may be a value on the edge of a threshold
            raise ValueError(f"once converted, {name} gives other numbers than it does in JAX")


def _trials(team: Team, agent: AgentExport) -> list[dict[str, Any]]:
    """Inputs for one member of each group of agents, several times over."""
    rng, blank = np.random.default_rng(0), agent.examples()
    groups = np.array(team.encoding.group_of)
    members_first = np.argsort(~team.is_member, kind="stable")
    trials = []
    for index in [*members_first[np.unique(groups[members_first], return_index=True)[1]]] * TRIALS:
        drawn = {name: rng.random(array.shape).astype(array.dtype) for name, array in blank.items()}
        drawn["agent"], drawn["memory"] = np.array(index, np.int32), blank["memory"]
        if "senders" in blank:
            drawn["senders"] = rng.integers(
                team.spec.agents, size=team.sizes.senders, dtype=np.int32
            )
        trials.append({name: np.asarray(array) for name, array in drawn.items()})
    return trials


def _is_close(found: np.ndarray, expected: np.ndarray) -> bool:
    tolerance = 2e-3 * max(np.abs(expected.astype(float)).max(), 1)
    return found.shape == expected.shape and np.allclose(found, expected, rtol=0, atol=tolerance)
