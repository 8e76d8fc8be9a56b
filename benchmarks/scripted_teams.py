"""Scripted teams for the poster's worlds, by which their unpublished constants were chosen.

A team that heeds the signal must outscore the best one that ignores it by a quarter. The silent
scripts get more than a learner does: a clock, memory, and a search over their own parameters.

    python benchmarks/scripted_teams.py
"""

import itertools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from heedful.env.arrays import make_key
from heedful.env.timestep import TimeStep, canonical
from heedful.worlds.defend_the_fort import DefendTheFort
from heedful.worlds.grids import ATTACK, DOWN, LEFT, RIGHT, UP
from heedful.worlds.resource_mining import ResourceMining
from heedful.worlds.two_agent_grid import PairWorld, State
from heedful.xla.options import compiled

# (world, state, time step, memory, parameters) -> (each agent's destination, memory)
Script = Callable[[Any, State, TimeStep, Array, Array], tuple[Array, Array]]
NEAR_MINES, FAR_MINES = np.array([[0, 0], [0, 5]]), np.array([[5, 5], [5, 0]])
DOCKS, DOORS = np.array([[2, 2], [2, 3]]), np.array([[1, 2], [1, 3]])
FORT, FOOD, LOOKOUT = np.array([5, 5]), np.array([9, 9]), np.array([6, 6])


def either(condition: Array, yes: Any, no: Any) -> Array:
    return jnp.where(jnp.broadcast_to(condition, (2,))[:, None], yes, no)


def is_at(state: State, places: Any) -> Array:
    return (state.at == places).all(1)


def deliver(state: State, called: Array, mines: Any = NEAR_MINES) -> Array:
    """When called, meet at the doors of the storage, and step in together."""
    meeting = either(is_at(state, DOORS).all(), DOCKS, DOORS)
    return either(called, meeting, mines)


def come_when_called(world: Any, state: State, now: TimeStep, memory: Array, _: Array) -> Any:
    return deliver(state, now.signals.any()), memory


def wait_when_full(world: Any, state: State, now: TimeStep, memory: Array, p: Array) -> Any:
    """Wait at the door for up to p[0] steps, and then unload alone."""
    full = state.things.load.sum(1) >= world.basket
    waited = (memory + 1) * full
    return either(waited > p[0], DOCKS, deliver(state, full)), waited


def meet_by_the_clock(world: Any, state: State, now: TimeStep, memory: Array, p: Array) -> Any:
    """Unload together every p[0] steps. With p[1], work both mines in turn."""
    trip, phase = jnp.divmod(state.time, p[0])
    far = (trip % 2 == 1) & (p[1] == 1)
    docks, mines = (
        either(far, DOCKS[::-1] + np.array([[1, 0]]), DOCKS),
        either(far, FAR_MINES, NEAR_MINES),
    )
    return either(phase >= p[0] - 4, docks, mines), memory


def one_stays_home(world: Any, state: State, now: TimeStep, memory: Array, p: Array) -> Any:
    """The one with more in stock waits in the storage. They swap at a gap of p[0] steps."""
    gap = state.things.stock[0] - state.things.stock[1]
    memory = jnp.where(jnp.abs(gap) > p[0], (gap < 0) * 1, memory)
    return either((jnp.arange(2) == memory) | state.things.load.any(1), DOCKS, NEAR_MINES), memory


def posts(state: State, fights: Array, elsewhere: Any = FOOD) -> Array:
    """The guard holds the fort. The forager stops at the first cell from which it can strike."""
    reach = state.at[1].clip(state.things.enemy[0] - 1, state.things.enemy[0] + 1)
    return jnp.stack([FORT, jnp.where(fights, reach, elsewhere)])


def forager_sees_enemy(world: Any, state: State) -> Array:
    return (world.seen(state)[1] == state.things.enemy).all(1).any() & (state.things.strength > 0)


def return_when_called(world: Any, state: State, now: TimeStep, memory: Array, _: Array) -> Any:
    return posts(state, now.signals.any()), memory


def check_by_the_clock(world: Any, state: State, now: TimeStep, memory: Array, p: Array) -> Any:
    """Forage for p[0] steps, then look in on the fort. Come at once when it takes damage."""
    is_damaged = world.attributes(state.things)[1, 0] < 1
    foraged = jnp.where(
        (state.at[1] <= LOOKOUT + p[1]).all(), 0, memory + (state.at[1] == FOOD).all()
    )
    fights = is_damaged | forager_sees_enemy(world, state)
    return posts(state, fights, jnp.where(foraged[1] >= p[0], LOOKOUT, FOOD)), foraged


def forage_when_hungry(world: Any, state: State, now: TimeStep, memory: Array, p: Array) -> Any:
    """Stay by the fort until food falls to p[0], and then forage until it is back at p[1]."""
    food = state.things.food
    hungry = jnp.where(food <= p[0], 1, jnp.where(food >= p[1], 0, memory))
    fights = (world.attributes(state.things)[1, 0] < 1) | forager_sees_enemy(world, state)
    return posts(state, fights, jnp.where(hungry[1], FOOD, LOOKOUT)), hungry


SCRIPTS: dict[type, tuple[Script, dict[Script, list[Any]]]] = {
    ResourceMining: (
        come_when_called,
        {
            wait_when_full: [[0, 10, 30, 60, 120, 2000]],
            meet_by_the_clock: [[9, 12, 16, 20, 25, 30, 35, 40, 50, 70], [0, 1]],
            one_stays_home: [[0, 100, 300]],
        },
    ),
    DefendTheFort: (
        return_when_called,
        {
            check_by_the_clock: [[1, 2, 3, 4, 5, 6, 8, 12, 20, 300], [0, 1]],
            forage_when_hungry: [[8, 15, 30], [35, 50, 60]],
        },
    ),
}


def scorer(world: PairWorld, script: Script, episodes: int) -> Callable[[Any], dict[str, float]]:
    def episode(number: Array, parameters: Array) -> dict[str, Array]:
        def step(carry: Any, key: Array) -> Any:
            state, now, memory, running = carry
            goal, memory = script(world, state, now, memory, parameters)
            down, right = (goal - state.at).T
            moves = [down > 0, down < 0, right > 0, right < 0]
            actions = jnp.select(moves, [DOWN, UP, RIGHT, LEFT], ATTACK)
            state, after = world.step(state, actions, key)
            after = canonical(after)
            tally = {"score": after.reward.sum(), **after.metrics}
            tally = {name: jnp.where(running, value, 0) for name, value in tally.items()}
            return (state, after, memory, running & ~after.done), tally

        keys = jax.random.split(make_key(0, number), world.max_steps + 1)
        state, now = world.reset(keys[0])
        start = state, canonical(now), jnp.zeros(2, int), True
        return jax.tree.map(jnp.sum, jax.lax.scan(step, start, keys[1:])[1])

    play = compiled(lambda p: jax.vmap(episode, (0, None))(jnp.arange(episodes), p))
    return lambda p: {name: float(x.mean()) for name, x in play(np.array(p)).items()}


def standings(world: PairWorld, episodes: int) -> dict[str, dict[str, float]]:
    """The heeding script's means, and then each silent script's at its best parameters."""
    heeding, silent = SCRIPTS[type(world)]
    results = {heeding.__name__: scorer(world, heeding, episodes)([0])}
    for script, grid in silent.items():
        score = scorer(world, script, episodes)
        tried = {f"{script.__name__}{p}": score(p) for p in itertools.product(*grid)}
        best = max(tried, key=lambda name: tried[name]["score"])
        results[best] = tried[best]
    return results


if __name__ == "__main__":
    for kind in SCRIPTS:
        results = standings(kind(), episodes=512)
        for name, means in results.items():
            print(f"{name:30}", *(f"{key} {value:.1f}" for key, value in means.items()), sep="  ")
        heeding, *silent = (means["score"] for means in results.values())
        print(
            f"{kind.__name__}: heeding scores {heeding / max(silent):.2f} times the best silent\n"
        )
