"""The range of each value in a team's messages, found by making it speak."""

import math
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from heedful.team import delivery
from heedful.team.network import Params
from heedful.team.step import Team
from heedful.team.types import AgentState, Features, Mode, TeamInput
from heedful.xla.options import compiled

TRIES, FEWEST_TRIES_EACH = 4096, 64
#: The powers of 10 between which the thoughts that are tried lie.
SMALLEST_THOUGHT, LARGEST_THOUGHT = -2, 15
#: An end of a range is a true bound if this share of messages reach it, as tanh's and a bit's do.
SATURATED_SHARE = 0.01
MARGIN = 10  # for an end that is not, as a multiple of the largest value seen
LARGEST_VALUE = 1e17  # whose square, and sums of those, a float32 still holds
NOISE_DEVIATIONS = 8


def message_range(team: Team, params: Params, mode: Mode) -> Float[np.ndarray, "2 width"]:
    """Find the least and the most of each value that a receiver can rightly be given."""
    said = np.nan_to_num(_messages(team, params, mode).astype(float))
    said = said.clip(-LARGEST_VALUE, LARGEST_VALUE)
    share = min(SATURATED_SHARE, 0.25 / (team.method.choices + 1))  # each word of many is rare
    reach = NOISE_DEVIATIONS * team.channel.noise
    ends = np.stack([-_most(-said, share) - reach, _most(said, share) + reach])
    return ends.clip(-LARGEST_VALUE, LARGEST_VALUE) + 0.0  # which turns -0 into 0


def _most(said: np.ndarray, share: float) -> np.ndarray:
    most = said.max(0)
    is_bound = np.isclose(said, most, rtol=1e-6, atol=0).mean(0) >= share
    # Rounded up, since tanh stops a little short of 1, and runtimes differ in the last digits.
    return np.where(is_bound, np.ceil(most * 1000) / 1000, MARGIN * np.abs(said).max(0))


def _messages(team: Team, params: Params, mode: Mode) -> np.ndarray:
    """[messages, width]: from each member and round, for thoughts of all sizes and all cues."""
    members, rng = int(team.is_member.sum()), np.random.default_rng(0)
    shape = (max(TRIES // members, FEWEST_TRIES_EACH), members)
    sizes = 10 ** rng.uniform(SMALLEST_THOUGHT, LARGEST_THOUGHT, (*shape, 1))
    thoughts = (sizes * rng.normal(size=(*shape, team.model.width))).astype(np.float32)
    choices = rng.integers(-1, team.method.choices, shape, np.int32)
    places = team.is_member.cumsum() - 1  # an outsider borrows a member's row, and is left out

    def say(params: Params, rows: tuple[Array, ...]) -> Array:
        thought, choice, signals = (each[places] for each in rows)
        everyone = jnp.ones(len(places), bool)
        state = AgentState((), None, choice if team.method.choices else None)
        inputs = TeamInput(thought, everyone, everyone, signals=signals)
        features = Features(thought, thought)
        rounds = range(team.method.exchanges)
        each = [team.speak(params, state, features, inputs, r, None, mode).payload for r in rounds]
        return delivery.rounded(team, jnp.stack(each)[:, team.is_member])

    speak = compiled(lambda params, tries: jax.lax.map(partial(say, params), tries))
    said = np.asarray(speak(params, (thoughts, choices, rng.random(shape) < 0.5)))
    return said.reshape(math.prod(said.shape[:-1]), team.payload_size)
