"""The built-in worlds and methods, and code that a user names. Listing them imports nothing."""

import ast
import re
import sys
from collections.abc import Callable
from contextlib import redirect_stderr, redirect_stdout
from functools import cache, partial, reduce
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType
from typing import Any, Literal, NamedTuple

import cloudpickle

from heedful.config.literals import UNREADABLE, is_literal, parse_expression, read_literal
from heedful.limits import UsageError, blaming, unknown

Kind = Literal["world", "method"]
Factory = Callable[..., Any]
FILE_MODULE = "heedful_user_"
#: In place of arguments that cannot be written down.
UNWRITTEN = "(...)"


class Entry(NamedTuple):
    """Describes a built-in world or method without importing it."""

    factory: str  # its class, in the module that has its name
    about: str  # one line, for a listing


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


class Name(NamedTuple):
    """The parts of a name such as `place:attribute(arguments)`. A built-in one is all attribute."""

    place: str
    attribute: str
    arguments: str  # with their brackets

    @classmethod
    def of(cls, name: str) -> Name:
        """Split a name into its parts."""
        found = re.fullmatch(r"(.*?):([\w.<>-]*)(\(.*\))?", name, re.DOTALL)
        return cls(*found.groups("")) if found else cls("", name, "")

    @property
    def bare(self) -> str:
        """The name without its arguments."""
        return f"{self.place}:{self.attribute}" if self.place else self.attribute


def name_of(kind: Kind, given: str | Factory) -> str:
    """Give the name under which a run records a world or a method.

    Raises:
        UsageError: If `given` is neither a built-in name, nor `place:name`, nor a factory.
    """
    if not isinstance(given, str):
        if not callable(given):
            raise UsageError(
                f"A {kind} is given as a name, or as a class or function that makes a new one each"
                f" time, not as {given!r}."
            )
        named, arguments = _unbound(given)
        return f"{named.__module__}:{named.__qualname__}{arguments}"
    if ":" in given:
        return given.strip()
    plain = given.strip().lower().replace("_", "-")
    if plain not in BUILT_IN[kind]:
        raise unknown(kind, given, BUILT_IN[kind])
    return plain


def command_name(kind: Kind, given: str | Factory) -> str | None:
    """Give the name by which a command could load a factory. It is None for, say, a lambda."""
    if isinstance(given, str):
        return name_of(kind, given)
    named, arguments = _unbound(given)
    module = sys.modules.get(place := named.__module__)
    if place == "__main__" or place.startswith(FILE_MODULE):
        place = getattr(module, "__file__", "")
    if not place or arguments == UNWRITTEN or _inside(module, named.__qualname__) != named:
        return None
    return f"{place}:{named.__qualname__}{arguments}"


def load(kind: Kind, name: str) -> Factory:
    """Import the factory with a built-in name, or the one at `module:name` or `path/file.py:name`.

    This runs the module's code. Literal arguments in brackets after the name are bound to the
    factory.

    Raises:
        UsageError: If there is no such factory, or importing it fails.
    """
    if ":" not in name:
        name = name_of(kind, name)
        module = import_module(f"heedful.{kind}s.{name.replace('-', '_')}")
        return getattr(module, BUILT_IN[kind][name].factory)
    place, attribute, arguments = Name.of(name)
    if not place:
        raise UsageError(f"Cannot read {name!r}. Write module:factory or path/file.py:factory.")
    with blaming(f"{place} could not be imported"):
        module = _run_file(Path(place).expanduser()) if place.endswith(".py") else _import(place)
        factory = _inside(module, attribute)
    if not callable(factory):
        public = [key for key, value in vars(module).items() if callable(value) and key[0] != "_"]
        raise unknown(f"factory in {place} called", attribute, public)
    return _bound(factory, arguments, name) if arguments else factory


def _inside(module: ModuleType | None, attribute: str) -> Any:
    return reduce(lambda outer, name: getattr(outer, name, None), attribute.split("."), module)


def _unbound(factory: Any) -> tuple[Any, str]:
    """Give the class or function in a factory, and the arguments that are bound to it, as text."""
    if not isinstance(factory, partial):
        return (factory, "") if hasattr(factory, "__qualname__") else (type(factory), UNWRITTEN)
    named, inner = _unbound(factory.func)
    if inner or not is_literal([factory.args, factory.keywords]):
        return named, UNWRITTEN
    words = [*map(repr, factory.args), *(f"{k}={v!r}" for k, v in factory.keywords.items())]
    return named, f"({', '.join(words)})"


def _bound(factory: Factory, arguments: str, name: str) -> Factory:
    try:
        call = parse_expression(f"factory{arguments}")
        if not isinstance(call, ast.Call) or not isinstance(call.func, ast.Name):
            raise ValueError(arguments)
        keywords: dict[str, Any] = {}
        for word in call.keywords:
            value = read_literal(word.value)
            keywords |= {word.arg: value} if word.arg else value
        return partial(factory, *map(read_literal, call.args), **keywords)
    except UNREADABLE:
        raise UsageError(
            f"The arguments in {name} are not plain values. Pass the factory itself, in Python."
        ) from None


def _run_file(path: Path) -> ModuleType:
    if not path.is_file():
        raise UsageError(f"There is no file {path}.")
    return _run_source(path.resolve(), path.read_bytes())


@cache  # once, unless the file changes
def _run_source(path: Path, source: bytes) -> ModuleType:
    if str(path.parent) not in sys.path:
        sys.path.append(str(path.parent))  # so that it can import its neighbours, as a script can
    module = ModuleType(FILE_MODULE + path.stem)
    module.__file__ = str(path)
    sys.modules[module.__name__] = module  # where dataclasses and type hints look for its names
    cloudpickle.register_pickle_by_value(module)  # no other process could import it by this name
    exec(compile(source, path, "exec", dont_inherit=True), vars(module))
    return module


def _import(module: str) -> ModuleType:
    if "" not in sys.path:
        sys.path.append("")  # a console script, unlike `python`, leaves the working folder out
    parts = module.split(".")
    for depth in range(1, len(parts) + 1):
        if not parts[depth - 1] or find_spec(".".join(parts[:depth])) is None:
            raise UsageError(f"There is no module {module!r}. Is it installed?")
    # These restore the streams. Importing JaxMARL resets them, which would silence a notebook.
    with redirect_stdout(sys.stdout), redirect_stderr(sys.stderr):
        return import_module(module)
