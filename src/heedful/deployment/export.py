"""Writes one agent's parts of a step as ONNX models, so that each robot can run its own."""

from dataclasses import asdict
from itertools import compress
from pathlib import Path
from typing import Any

import numpy as np

from heedful.deployment.agent_export import AgentExport
from heedful.deployment.conversion import converted
from heedful.deployment.origins import centre_observation
from heedful.deployment.verification import require_agreement
from heedful.limits import UsageError, blaming
from heedful.methods.base import is_built_in
from heedful.runs.files import claimed, write_atomically, write_json
from heedful.team.network import Params
from heedful.team.step import Team
from heedful.team.types import Mode

MANIFEST = "team.json"
UNEXPORTABLE = (
    "This team cannot be exported. Outside training, `send` must not use `cues.key`, and every"
    " operation of the method and the encoder needs a counterpart in ONNX. The cause"
)


def export(team: Team, params: Params, mode: Mode, out: Path) -> dict[str, Any]:
    """Write the models and their manifest into `out`, and give the manifest."""
    _require_new(out)
    layout = team.layout
    names = ["speak", "relay", "act"] if team.method.exchanges > 1 else ["speak", "act"]
    with blaming(UNEXPORTABLE):
        agent = AgentExport(team, params, mode)
        inputs = agent.examples()
        models = {name: converted(getattr(agent, name), inputs) for name in names}
        if team.encoder is not None or not is_built_in(team.method):
            require_agreement(team, agent, models)
    if layout.origins:
        inputs["observation"] = inputs["observation"].astype(np.float64)
        for model in models.values():
            centre_observation(model, layout.origin)
    manifest = {
        "agents": list(layout.agents),
        "team": list(compress(layout.agents, team.is_member)),
        "cues": [key for key in layout.info_keys if key != "position" or key in team.info_keys],
        "masks_in_infos": list(layout.masks_in_infos),
        "rounds": team.method.exchanges,
        "greedy": mode == "greedy",
        "channel": team.channel.model_dump(),
        "message_range": dict(zip(("low", "high"), agent.message_range.tolist(), strict=True)),
        "inputs": {
            name: {"shape": list(array.shape), "dtype": array.dtype.name}
            for name, array in inputs.items()
        },
        "models": {name: f"{name}.onnx" for name in names},
        "picks": team.spec.picks,
        "controls": team.spec.controls,
        "roles": [asdict(role) for role in layout.roles],
        "role_of": list(layout.role_of),
    }
    with claimed(out, MANIFEST):
        _require_new(out)  # another export may have finished in the meantime
        for name, model in models.items():
            write_atomically(out / f"{name}.onnx", model.SerializeToString())
        write_json(out / MANIFEST, manifest)
    return manifest | {"out": str(out)}


def _require_new(out: Path) -> None:
    if (out / MANIFEST).exists():
        raise UsageError(f"{out} already holds an export. Choose another --out.")
