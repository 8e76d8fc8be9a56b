"""Brings what an earlier release stored up to the present format, as it is read."""

import re
import shlex
from collections.abc import Callable
from typing import Any

import numpy as np

from heedful.config.literals import to_json
from heedful.config.parsing import SECTIONS
from heedful.env.agent_layout import MASK
from heedful.limits import LONGEST_OUTSIDE_EPISODE

FORMAT = 3
Json = dict[str, Any]
Migration = Callable[[Json], Json]
#: In Adam's flat moments of formats 1 and 2, the order of the words in the weights' names.
FLAT_ORDER = (
    *("first", "names", "encoder", "recall", "method"),
    *("reader", "memory", "final", "heads", "head"),
    *("goal_layer", "goal_head", "critic", "scaling", "branch", "own", "other", "resize", "cell"),
    *("from_input", "from_state", "gates", "layers", "weight", "bias"),
    *("scale", "mean", "variance", "count"),
)
RENAMED = re.compile(r"\btrain\.(final_learning_rate|final_entropy_weight)\b")


def run_from_format_1(old: Json) -> Json:
    """Bring a run's record from format 1 to format 2."""
    flat = {
        f"{section}.{name}": value
        for section, values in old["settings"].items()
        for name, value in values.items()
    }
    new = old | _origin(flat, old.get("command"))
    new["rounds"] = old["settings"]["method"].get("rounds", 1)
    new["earlier_steps"] = None if flat.get("train.start_from") else 0
    layout = old.get("interface")
    # An outside environment had this key wherever its masks came from.
    if layout and old["spec"]["max_steps"] == LONGEST_OUTSIDE_EPISODE:
        unmasked = [MASK not in dict(role["observation"]["parts"]) for role in layout["roles"]]
        told = zip(layout["agents"], layout["role_of"], strict=True)
        in_infos = [agent for agent, role in told if unmasked[role] and MASK in layout["cues"]]
        cues = [cue for cue in layout["cues"] if cue != MASK]
        new["interface"] = layout | {"cues": cues, "masks_in_infos": in_infos}
    return new


def run_from_format_2(old: Json) -> Json:
    """Add what a record of format 2 left to be known from the method's name."""
    new = _with_old_defaults({key: value for key, value in old.items() if key != "interface"})
    new["is_silent_control"] = old["method"] == "il"
    if layout := old.get("interface"):
        new["agent_layout"] = layout | {"info_keys": layout.get("cues", [])}
    return new


def comparison_from_format_2(old: Json) -> Json:
    """Bring the plan of each row up from format 2."""
    return old | {"plan": [*map(_with_old_defaults, old["plan"])]}


def state_from_format_2(old: dict[str, np.ndarray], wanted: Json) -> dict[str, np.ndarray]:
    """Cut Adam's flat moments up by weight, and fill in what a checkpoint of format 2 lacked.

    Args:
        old: Its arrays.
        wanted: The shape and type of each array of the present state, by name. A method's own
            weights must be in the order of their tree.
    """
    new = dict(old)
    weights = sorted((name for name in wanted if name.startswith("brain.")), key=_flat_place)
    ends = np.cumsum([wanted[name].size for name in weights])
    for moment, flat in old.items():
        if re.fullmatch(r"optimiser[.\d]+(mu|nu)", moment):
            for name, piece in zip(weights, np.split(flat, ends[:-1]), strict=True):
                new[moment + name.removeprefix("brain")] = piece.reshape(wanted[name].shape)
    # No method read positions then. And Muon chose a method's matrices by name, not by type.
    for name in wanted.keys() - new.keys():
        if name == "play.now.positions" or re.match(r"optimiser\..*\.(mu|nu)\.method\.", name):
            new[name] = np.zeros(wanted[name].shape)
    return new


def comparison_from_format_1(old: Json) -> Json:
    """Bring a comparison's record from format 1 to format 2."""
    plan = []
    for folder in old["plan"]["rows"]:
        own = {
            key.removeprefix(f"{folder}: "): value
            for key, value in old["plan"].items()
            if key.startswith(f"{folder}: ")
        }
        plan.append(own | _origin(own, old["command"]))
    rows = [
        row | {"settings": {_renamed(key): value for key, value in row["settings"].items()}}
        for row in old["rows"]
    ]
    return old | {"command": _renamed(old["command"]), "rows": rows, "plan": plan}


def checkpoint_from_format_1(old: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Bring a checkpoint's arrays from format 1 to format 2."""
    new = {
        re.sub(r"^play\.totals\.(?!score$)", "play.totals.metrics.", name): array
        for name, array in old.items()
    }
    if "play.now.alive" in new:
        worlds = len(alive := new["play.now.alive"])
        new |= {"play.has_lived": alive, "play.is_first": np.zeros(worlds, bool)}
        new["firsts.episodes"] = np.array(worlds)
        for name in [name for name in new if name.startswith("play.totals.")]:
            new[name.replace("play", "firsts", 1)] = np.zeros(())
    # Observations were divided by a deviation that grew with their mean.
    if (variance := new.get("brain.scaling.scale.variance")) is not None:
        deviation = np.sqrt(variance) + 1e-4 * np.abs(new["brain.scaling.scale.mean"])
        new["brain.scaling.scale.variance"] = np.where(variance > 0, deviation**2, 0)
    return new


def _with_old_defaults(origin: Json) -> Json:
    """Write down what had no setting yet, and has another default now."""
    settings = origin["settings"] | {"model": origin["settings"]["model"] | {"encoder": "dense"}}
    if origin["method"] == "symbol":
        settings["method"] = settings["method"] | {"gradient": False}
    return origin | {"settings": settings}


def _flat_place(weight: str) -> list[int]:
    words = weight.split(".")[1:]
    if words[0] == "method":
        words = words[:1]
    return [int(word) if word.isdecimal() else FLAT_ORDER.index(word) for word in words]


def _origin(flat: Json, command: str | None) -> Json:
    """Only the command told which settings the user gave. With none, any may have been."""
    settings: Json = {section: {} for section in SECTIONS}
    for key, value in flat.items():
        section, dot, name = _renamed(key).partition(".")
        if dot:
            settings[section][name] = to_json(value) if section in ("world", "method") else value
    if command is None:
        return {"settings": settings, "given": [_renamed(key) for key in flat if "." in key]}
    options = [word.split("=", 2) for word in shlex.split(_renamed(command)) if "=" in word]
    given = [parts[1] for parts in options if parts[0] in ("--set", "--vary")]
    if flat.get("train.start_from"):  # the command also listed what was inherited
        given = [key for key in given if not key.startswith(("model.", "method."))]
    return {
        "settings": settings,
        "command": _renamed(command),
        "preset": next((parts[1].lower() for parts in options if parts[0] == "--preset"), None),
        "given": given,
    }


def _renamed(text: str) -> str:
    return RENAMED.sub(r"train.\1_share", text)


#: What brings a record of each earlier format up to the next, oldest first.
RUN = (run_from_format_1, run_from_format_2)
COMPARISON = (comparison_from_format_1, comparison_from_format_2)
