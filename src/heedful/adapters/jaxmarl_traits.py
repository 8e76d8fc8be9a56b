"""What a JaxMARL environment and its wrappers say about themselves, under their many names."""

import inspect
import re
import sys
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import is_dataclass
from typing import Any

import numpy as np

#: A setting with such a name may be the length of an episode. The traced step has the last word.
LENGTH = re.compile(
    r"step|len|horizon|limit|time|cycle|round|turn|episode|duration|deadline|tick|frame|day|move"
    r"|iter|budget|cutoff|(^|_)t($|_)",
    re.IGNORECASE,
)
OPPONENT = re.compile(r"adversar|enem(y|ies)|opponent|(^|_)prey", re.IGNORECASE)


def is_jaxmarl(candidate: Any) -> bool:
    """Say whether an object has JaxMARL's interface, by descent, by wrapping or by imitation."""
    if isinstance(candidate, _base()):
        return True
    if isinstance(candidate, type):
        return False
    if not hasattr(candidate, "agents") or not hasattr(candidate, "reset"):
        return False
    if hasattr(candidate, "step_env"):
        return True
    try:
        inspect.signature(candidate.step).bind("key", "state", "actions")
    except AttributeError, TypeError, ValueError:
        return False
    return True


def has_own_step(env: Any) -> bool:
    """Say whether `step` may do more than call `step_env` and restart at an episode's end."""
    step = inspect.getattr_static(env, "step", None)
    is_stock = any(step is vars(base)["step"] for base in _base())
    return hasattr(env, "step") and not is_stock


def wrapper_chain(env: Any) -> list[Any]:
    """List an environment and those that it wraps, from the outside in."""
    found = [env]
    for member in found:
        for part in getattr(member, "__dict__", {}).values():
            if not any(part is known for known in found) and is_jaxmarl(part):
                found.append(part)
    return found


def owner(env: Any, name: str) -> Any:
    """Find the wrapper or environment that defines a method, which those around it only pass on."""
    having = (x for x in wrapper_chain(env) if inspect.getattr_static(x, name, None) is not None)
    return next(having, env)


def is_a(env: Any, name: str) -> bool:
    """Say whether an environment is, or wraps, an instance of JaxMARL's class with this name."""
    classes = (base for member in wrapper_chain(env) for base in type(member).__mro__)
    return any(c.__name__ == name and c.__module__.startswith("jaxmarl.") for c in classes)


def episode_lengths(env: Any) -> list[int]:
    """List the numbers of steps at which a time limit may lie, judging by the settings' names."""
    found: list[int] = []
    for member in wrapper_chain(env):
        settings = {name: n for name, value in _settings(member) if (n := _positive_int(value))}
        found += [settings["max_steps"]] if "max_steps" in settings else settings.values()
    repeats = _positive_int(getattr(env, "action_repeat", 1)) or 1  # MABrax counts each repeat
    return sorted({*found, *(-(-length // repeats) for length in found)})


def sides(env: Any) -> tuple[tuple[str, ...], ...]:
    """List the groups of agents that an environment sets against each other, or () if none."""
    if is_a(env, "SimpleFacmacMPE"):  # it lists its prey as agents, but moves them by a script
        return ()
    agents = [str(agent) for agent in env.agents]
    teams = getattr(env, "teams", None)
    if isinstance(teams, Mapping):
        teams = teams.values()
    elif not _is_list(teams):
        teams = ()
    groups = [_names(team) for team in teams or () if _is_list(team)]
    if not any(name in group for group in groups for name in agents):
        named = {name: getattr(env, name, ()) for name in ("adversaries", "enemies", "opponents")}
        with suppress(NotImplementedError):
            classes = getattr(env, "agent_classes", None)  # a method in MPE, and else a property
            classes = classes() if callable(classes) else classes
            named |= classes if isinstance(classes, Mapping) else {}
        named = {name: [name] for name in agents} | named  # SMAX says it only in their names
        groups = [
            set().union(*(_names(x) for key, x in named.items() if OPPONENT.search(str(key))))
        ]
    by_side: dict[int | None, list[str]] = {}
    for agent in agents:
        side = next((index for index, group in enumerate(groups) if agent in group), None)
        by_side.setdefault(side, []).append(agent)
    return tuple(map(tuple, by_side.values())) if len(by_side) > 1 else ()


def _base() -> tuple[type, ...]:
    """Give JaxMARL's base class in a tuple, which is empty if JaxMARL has not been imported."""
    module = sys.modules.get("jaxmarl.environments.multi_agent_env")  # its user has imported it
    return (module.MultiAgentEnv,) if module else ()


def _settings(member: Any) -> Iterator[tuple[str, Any]]:
    """Yield the attributes that may be lengths, and such entries of any bundle of parameters."""
    for name in dir(member):
        if LENGTH.search(name) and not name.startswith("__"):
            with suppress(Exception):  # a property that fails is no setting
                yield name, getattr(member, name)
    for bundle in getattr(member, "__dict__", {}).values():
        if inspect.isfunction(bundle):  # STORM's step is a closure over its settings
            bundle = inspect.getclosurevars(bundle).nonlocals
        elif isinstance(bundle, tuple) and hasattr(bundle, "_asdict"):
            bundle = bundle._asdict()
        elif is_dataclass(bundle) or type(bundle).__name__.endswith(("Namespace", "Config")):
            bundle = getattr(bundle, "__dict__", {})
        if isinstance(bundle, Mapping):
            yield from ((f".{key}", x) for key, x in bundle.items() if LENGTH.search(str(key)))


def _positive_int(value: Any) -> int:
    """Give `value` if it is a positive whole number, and 0 otherwise."""
    if isinstance(value, (int, float)) or getattr(value, "shape", None) == ():
        number = np.asarray(value)
        if number.dtype.kind in "iuf" and 0 < number < 2**31 and number % 1 == 0:
            return int(number)
    return 0


def _is_list(value: Any) -> bool:
    return isinstance(value, (list, tuple, set, frozenset))


def _names(group: Any) -> set[str]:
    if isinstance(group, str):
        return {group}
    return set(map(str, group)) if _is_list(group) else set()
