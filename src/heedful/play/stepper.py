"""The one way in which a team steps its environments, in training and out of it.

A step has three parts: the team acts, the environments respond, and the episodes are brought up to
date. For a world in JAX all three are traced together. Otherwise the first and the last are
compiled apart, and Python steps the environments between them.
"""

from collections.abc import Callable
from functools import wraps
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from heedful.env.arrays import AnyArray, select
from heedful.env.base import Shown
from heedful.play.game import EpisodeState, Game
from heedful.team.network import Params
from heedful.team.types import TeamOutput, TeamState
from heedful.xla.options import compiled


class Acted(NamedTuple):
    """A team's part of a step, with an axis of episodes."""

    team_key: PRNGKeyArray  # which it acted with
    env_key: PRNGKeyArray  # for the environment's response
    team_state: TeamState
    output: TeamOutput
    value: Float[Array, "episodes agents"] | None = None  # in training


class PlayedStep(NamedTuple):
    """One whole step of one episode."""

    before: EpisodeState
    key: PRNGKeyArray  # the team's
    output: TeamOutput
    value: Float[Array, " agents"] | None
    after: EpisodeState


class Stepper:
    """Steps a batch of episodes.

    Args:
        game: The team and its environment.
        size: The number of episodes.
        act: `act(params, episodes, *args)` has the team act in all of them.
        watch: `watch(params, played)` gives whatever is wanted of one episode's step.
        restarts: Whether an episode that is over begins again, in place of its next step.
        renders: Whether the environments should draw themselves, if they can.
    """

    def __init__(
        self,
        game: Game,
        size: int,
        act: Callable[..., Acted],
        watch: Callable[[Params, PlayedStep], Any],
        restarts: bool = False,
        renders: bool = False,
    ):
        self._game, self._act, self._watch, self._restarts = game, act, watch, restarts
        self.envs = game.world.vectorised(size, restarts, renders)
        apart = _as_it_is if game.world.in_jax else compiled
        self._seeds, self.opened = apart(self.envs.seeds), apart(jax.vmap(game.opened))
        self._before, self._after = apart(self._acted), apart(self._settled)

    def from_python(self, function: Callable[..., Any], on_a_cpu: Any = None) -> Any:
        """Prepare what calls `begin` or `step` for use from Python: `compiled`, if it can be."""

        @wraps(function)
        def whole(*arguments: Any) -> Any:
            return jax.tree.map(_strongly_typed, function(*arguments))

        return compiled(whole, on_a_cpu) if self._game.world.in_jax else function

    def begin(self, keys: PRNGKeyArray, wanted: AnyArray = True) -> EpisodeState:
        """Begin an episode for each key. Those that are not `wanted` may hold anything."""
        return self.opened(*self.envs.reset(self._seeds(keys), wanted))

    def step(
        self, params: Params, episodes: EpisodeState, running: AnyArray, *args: Any
    ) -> tuple[EpisodeState, Any]:
        """Take a step, and give the episodes after it with what `watch` made of each.

        Those that are not `running` may hold anything afterwards, unless they restart.
        """
        acted, seeds = self._before(params, episodes, *args)
        shown = self.envs.step(episodes.env_state, acted.output.decision.action, running, seeds)
        return self._after(params, episodes, acted, shown, seeds)

    def warm_up(self, params: Params, episodes: EpisodeState, *args: Any) -> Any:
        """Compile the parts of a step with no environment, and give what was watched."""
        acted, seeds = self._before(params, episodes, *args)
        count = len(episodes.is_first)
        blank = jax.tree.map(lambda x: jnp.stack([x] * count), self._game.world.preview)
        return self._after(params, episodes, acted, (None, jax.device_get(blank)), seeds)[1]

    def _acted(self, params: Params, episodes: EpisodeState, *args: Any) -> tuple[Acted, Any]:
        acted = self._act(params, episodes, *args)
        return acted, self.envs.seeds(acted.env_key)

    def _settled(
        self, params: Params, before: EpisodeState, acted: Acted, shown: Shown, seeds: Any
    ) -> tuple[EpisodeState, Any]:
        after = jax.vmap(self._game.moved)(before, acted.team_state, *shown)
        played = PlayedStep(before, acted.team_key, acted.output, acted.value, after)
        watched = jax.vmap(self._watch, (None, 0))(params, played)
        if not self._restarts:
            return after, watched

        def restarted() -> EpisodeState:
            begun = jax.vmap(self._game.opened)(*self.envs.restarted(shown, seeds))
            return select(over, begun, after)

        over = before.now.done
        latest = jax.lax.cond(over.any(), restarted, lambda: after)
        return latest._replace(is_first=before.is_first & ~over), watched


def _strongly_typed(array: Any) -> Any:
    """Or a step would compile twice: for a state that came from Python's numbers, and the next."""
    return jnp.asarray(array, jnp.result_type(array)) if jax.typeof(array).weak_type else array


def _as_it_is(function: Callable[..., Any]) -> Any:
    return function
