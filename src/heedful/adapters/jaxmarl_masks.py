"""Finds how to get a JaxMARL environment's action masks, through any wrappers around it.

A wrapper passes `get_avail_actions` on to the environment inside it, but nests that environment's
state in a state of its own. So the method must be given the right part of the wrapper's state.
"""

import traceback
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import jax
import numpy as np
from jaxtyping import Array

from heedful.adapters import jaxmarl_traits as traits
from heedful.limits import UsageError

MASK_METHODS = ("get_avail_actions", "get_legal_moves")
#: The way down to one part of a tree: the index and the name of the child at each level.
TreePath = tuple[tuple[int, str], ...]


def mask_reader(env: Any, state: Any, key: Array, is_discrete: bool) -> Callable[[Any], Any]:
    """Make the function that reads the action masks from a state of `env`.

    Args:
        env: The environment, with its wrappers.
        state: The shapes of the state that its `reset` gives.
        key: Any key of the kind that its `reset` takes.
        is_discrete: Whether any of its actions are discrete.

    Returns:
        A function of a state. It gives the masks in the environment's own form, or None if the
        environment has no method for them.

    Raises:
        UsageError: If the method fails, or the state that it takes cannot be found in `state`.
    """
    for name in MASK_METHODS:
        method = getattr(env, name, None)
        # JaxNav gives two ones whatever its actions are.
        is_dummy = getattr(method, "__qualname__", "") == "JaxNav.get_avail_actions"
        if method is None or (is_dummy and is_discrete):
            continue
        owner = traits.owner(env, name)
        owner_state = state if owner is env else _state_shapes(owner, key)
        if _is_stub(owner, name, owner_state):
            continue
        paths = _candidate_paths(state, owner_state)
        if len(paths) != 1:
            raise UsageError(
                f"{type(owner).__name__} has action masks, but its state cannot be told apart in"
                f" {type(env).__name__}'s. Give the wrapper its own get_avail_actions."
            )
        return partial(_call_on_part, method, paths[0])
    return lambda state: None


def leaf_shapes(tree: Any) -> list[tuple[int, ...]]:
    """List the shape of each array in a tree."""
    return [np.shape(leaf) for leaf in jax.tree.leaves(tree)]


def _state_shapes(env: Any, key: Array) -> Any:
    return jax.eval_shape(lambda key: env.reset(key)[1], key)


def _is_stub(owner: Any, name: str, state: Any) -> bool:
    """Say whether a method for masks does nothing but say that it is not implemented."""
    try:
        jax.eval_shape(lambda state: getattr(owner, name)(state), state)
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)
        if isinstance(error, NotImplementedError) and frames[-1].name == name:
            return True
        raise UsageError(f"The environment's {name} failed: {_brief(error)}") from error
    return False


def _candidate_paths(outer: Any, inner: Any) -> list[TreePath]:
    """List where a wrapped environment's state may lie in that of its wrappers."""
    paths = list(_paths_to(outer, _outline(inner)))
    if len(paths) > 1:  # JaxMARL's wrappers call it `env_state`
        return [path for path in paths if all("env_state" in name for _, name in path)]
    return paths


def _paths_to(tree: Any, outline: Any) -> Iterator[TreePath]:
    if _outline(tree) == outline:
        yield ()
        return
    for index, (path, part) in enumerate(_children(tree)):
        for rest in _paths_to(part, outline):
            yield (index, jax.tree_util.keystr(path)), *rest


def _call_on_part(method: Callable[[Any], Any], path: TreePath, state: Any) -> Any:
    for index, _ in path:
        state = _children(state)[index][1]
    return method(state)


def _children(tree: Any) -> list[tuple[Any, Any]]:
    """List the parts one level down, each with its path. A leaf has none."""
    parts = jax.tree.leaves_with_path(tree, is_leaf=lambda part: part is not tree)
    return [(path, part) for path, part in parts if path]


def _outline(tree: Any) -> Any:
    return jax.tree.structure(tree), leaf_shapes(tree)


def _brief(error: Exception) -> str:
    place = traceback.extract_tb(error.__traceback__)[-1]
    words = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {words} ({place.filename}, line {place.lineno})"
