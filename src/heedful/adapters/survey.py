"""Plays a few steps of a PettingZoo environment, to learn what its spaces do not say."""

import random
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import NamedTuple

import numpy as np

from heedful.adapters.from_pettingzoo import RESET, SHARED, STEP, WAIT, Arrays, EnvBatch
from heedful.env.agent_layout import AgentLayout, Origins
from heedful.limits import UsageError

STEPS, INSTANCES = 8, 3
#: Chance imitates shared state this many times in a row at most once in 4 ** CONFIRMATIONS.
CONFIRMATIONS = 8
#: A value that moves by less than this share of its size would be coarse in float32.
NARROW = 1e-4
LARGEST_ORIGIN = 1e19  # a clock in nanoseconds is below it, and a stand-in for infinity above


class Survey(NamedTuple):
    """What playing an environment showed that its spaces do not."""

    origins: Origins  # offsets for observed values that lie far from 0
    mask_source: np.ndarray  # [agents] where each one's action mask was found, as in `Arrays`


def survey(batch: EnvBatch) -> Survey:
    """Play a few random steps, to find the observations' origins and where action masks are.

    Args:
        batch: `INSTANCES` new instances of the environment.

    Raises:
        UsageError: If the instances share state, so that stepping one changes another.
    """
    # Each is played once, since some differ on their second use whatever the seed.
    alone, again = list(_play(batch, slot=0, seed=0)), list(_play(batch, slot=1, seed=0))
    # Played before the test of sharing, so that its errors are not put down to that.
    other = list(_play(batch, slot=1, seed=1))
    if _is_same(alone, again) and _shares_state(batch, alone):
        raise UsageError(
            f"Stepping one environment changed what another showed. {SHARED} Look for a list, a"
            " dict or a random generator that belongs to its class or module."
        )
    seen = Arrays._make(map(np.stack, zip(*alone, *other, strict=True)))
    return Survey(_origins(batch.agent_layout, seen), seen.mask_source.max(0))


def _shares_state(batch: EnvBatch, alone: list[Arrays]) -> bool:
    """Whether an episode changes whenever another is played beside it, and only then.

    One trial would not do: an environment that reads a clock or ignores its seed differs by chance.
    """
    for _ in range(CONFIRMATIONS):
        with suppress(Exception):  # each has been played alone, so the neighbour is to blame
            if _is_same(alone, list(_play_beside_another(batch))):
                return False
        if not _is_same(alone, list(_play(batch, slot=0, seed=0))):
            return False
    return True


def _play(batch: EnvBatch, slot: int, seed: int) -> Iterator[Arrays]:
    """Yield the steps of the environment in one slot, with random legal actions."""
    layout, rng, order = batch.agent_layout, np.random.default_rng(seed), RESET
    actions = np.zeros((len(layout.agents), layout.picks + layout.controls))
    for time in range(STEPS):
        orders = np.where(np.arange(INSTANCES) == slot, order, WAIT)
        seeds = np.full(INSTANCES, seed * STEPS + time)
        arrays = batch.play(orders, seeds, np.stack([layout.units.convert(actions)] * INSTANCES))
        shown = Arrays._make(array[slot] for array in arrays)
        yield shown
        order, actions = RESET if shown.truncated else STEP, rng.uniform(-1, 1, actions.shape)
        if layout.picks:
            legal = shown.action_mask[:, : layout.picks * layout.options]
            noise = legal * (1 + rng.random(legal.shape))
            actions[:, : layout.picks] = noise.reshape(len(noise), layout.picks, -1).argmax(-1)


def _play_beside_another(batch: EnvBatch) -> Iterator[Arrays]:
    neighbour = _play(batch, slot=1, seed=1)
    for shown in _play(batch, slot=2, seed=0):
        yield shown
        with _keeping_global_generators():
            next(neighbour)


@contextmanager
def _keeping_global_generators() -> Iterator[None]:
    """Undo a block's global draws. Sharing a generator is harmless: episodes stay independent."""
    states = np.random.get_state(), random.getstate()
    yield
    np.random.set_state(states[0])
    random.setstate(states[1])


def _is_same(first: list[Arrays], second: list[Arrays]) -> bool:
    pairs = (pair for steps in zip(first, second, strict=True) for pair in zip(*steps, strict=True))
    return all(np.array_equal(*pair, equal_nan=True) for pair in pairs)


def _origins(layout: AgentLayout, seen: Arrays) -> Origins:
    """Find the values that lie far from 0. Agents of one role share an origin where they can."""
    roles, found = np.array(layout.role_of), []
    by_role = [
        _narrow(seen.observation[:, roles == role][seen.alive[:, roles == role]])
        for role in range(len(layout.roles))
    ]
    for agent, role in enumerate(roles):
        own = _narrow(seen.observation[seen.alive[:, agent], agent])
        found.append(tuple(sorted((own | by_role[role]).items())))
    return tuple(found) if any(found) else ()


def _narrow(readings: np.ndarray) -> dict[int, float]:
    """Give the least reading of each value that stays in a narrow band, of [readings, values]."""
    readings = readings[np.isfinite(readings).all(1)]
    if not len(readings):
        return {}
    least, size = readings.min(0), np.abs(readings).min(0)
    band = readings.max(0) - least
    is_narrow = (band < NARROW * size) & (size < LARGEST_ORIGIN)
    moves = is_narrow & (band > 1e-15 * size)  # by more than rounding
    if not moves.any():
        return {}
    # A value that has not moved yet goes with the others, if it is as far out as they are.
    is_far = moves | (is_narrow & (size >= size[moves].min() / 10))
    return {int(index): float(least[index]) for index in np.flatnonzero(is_far)}
