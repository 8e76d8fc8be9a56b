"""The built-in worlds and methods, and code that a user names. Listing them imports nothing."""

import sys
from collections.abc import Callable
from contextlib import redirect_stderr, redirect_stdout
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType
from typing import Any, Literal, NamedTuple

import cloudpickle

from heedful.limits import UsageError, unknown

Kind = Literal["world", "method"]
Factory = Callable[..., Any]


class Entry(NamedTuple):
    factory: str
    about: str


BUILT_IN: dict[Kind, dict[str, Entry]] = {
    "world": {
        "predator-prey-toxin": Entry(
            "PredatorPreyToxin", "Predators catch prey in pairs and dodge toxins"
        ),
        "resource-mining": Entry("ResourceMining", "Two miners earn more by unloading together"),
        "defend-the-fort": Entry("DefendTheFort", "A guard calls a forager back to fight"),
        "stag-hunt": Entry("StagHunt", "A safe hare alone, or the stag together"),
        "traffic-junction": Entry("TrafficJunction", "Blind cars cross a junction; three levels"),
        "grid-predator-prey": Entry("GridPredatorPrey", "All must find one prey; three levels"),
        "switch-riddle": Entry("SwitchRiddle", "Prisoners share a single bit"),
    },
    "method": {
        "random": Entry("Random", "Uniform actions, with no training"),
        "il": Entry("Independent", "Independent learners: the silent control"),
        "dial": Entry("DIAL", "Bits, heard on the next step"),
        "vain": Entry("VAIN", "Attention by the distance between keys"),
        "commnet": Entry("CommNet", "The mean of the others' messages"),
        "amp": Entry("AMP", "Sigmoid attention, learnt from reward"),
        "samp": Entry("SAMP", "Sigmoid attention, learnt from who ought to listen to whom"),
        "tarmac": Entry("TarMAC", "Softmax attention by query and key, heard on the next step"),
        "ic3net": Entry("IC3Net", "The mean of the others' messages, which each can gate"),
        "signal": Entry("Signal", "Signals that the world raises"),
        "symbol": Entry("Symbol", "Symbols that the agents sample, heard on the next step"),
    },
}


def name_of(kind: Kind, given: str | Factory) -> str:
    """The name under which a run records a world or a method."""
    if not isinstance(given, str):
        if not callable(given):
            raise UsageError(f"A {kind} is given as a name or a factory, not as {given!r}.")
        named = given if hasattr(given, "__qualname__") else getattr(given, "func", type(given))
        return f"{named.__module__}:{named.__qualname__}"
    if ":" in given:
        return given
    plain = given.strip().lower().replace("_", "-")
    if plain not in BUILT_IN[kind]:
        raise unknown(kind, given, BUILT_IN[kind])
    return plain


def load(kind: Kind, name: str) -> Factory:
    """The factory with a built-in name, or the one at `module:name` or `path/file.py:name`."""
    if name in BUILT_IN[kind]:
        module = import_module(f"heedful.{kind}s.{name.replace('-', '_')}")
        return getattr(module, BUILT_IN[kind][name].factory)
    place, _, attribute = name.rpartition(":")
    names = _run_file(Path(place)) if place.endswith(".py") else _import(place)
    if not callable(names.get(attribute)):
        public = [key for key, value in names.items() if callable(value) and key[0] != "_"]
        raise unknown(f"factory in {place} called", attribute, public)
    return names[attribute]


def _run_file(path: Path) -> dict[str, Any]:
    if not path.is_file():
        raise UsageError(f"There is no file {path}.")
    return _run_source(path.resolve(), path.read_bytes())


@cache  # once, unless the file changes
def _run_source(path: Path, source: bytes) -> dict[str, Any]:
    if str(path.parent) not in sys.path:
        sys.path.append(str(path.parent))  # so that it can import its neighbours, as a script can
    module = ModuleType(f"heedful_user_{path.stem}")
    module.__file__ = str(path)
    sys.modules[module.__name__] = module  # where dataclasses and type hints look for its names
    cloudpickle.register_pickle_by_value(module)  # no other process could import it by this name
    exec(compile(source, path, "exec"), vars(module))
    return vars(module)


def _import(module: str) -> dict[str, Any]:
    if "" not in sys.path:
        sys.path.append("")  # a console script, unlike `python`, leaves the working folder out
    parts = module.split(".")
    for depth in range(1, len(parts) + 1):
        if not parts[depth - 1] or find_spec(".".join(parts[:depth])) is None:
            raise UsageError(f"There is no module {module!r}. Is it installed?")
    # These restore the streams. Importing JaxMARL resets them, which would silence a notebook.
    with redirect_stdout(sys.stdout), redirect_stderr(sys.stderr):
        return vars(import_module(module))
