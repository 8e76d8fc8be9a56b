"""What a rollout holds for the learner.

The transition after an episode's end shows its last observation. The team steps on it, because the
critic needs an exchange of messages to value it, but its action is dropped and it has no loss.
"""

from typing import NamedTuple

from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from heedful.play.game import EpisodeState, Totals
from heedful.team.senders import Links
from heedful.team.step import Team
from heedful.team.types import Decision, TeamInput


class Transition(NamedTuple):
    """One step of one team. In a rollout, every array begins with [time, worlds]."""

    inputs: TeamInput  # with its observation packed
    key: PRNGKeyArray
    decision: Decision
    log_prob: Float[Array, "... agents"]
    value: Float[Array, "... agents"]
    reward: Float[Array, "... agents"]  # also of an agent that has left
    acts: Bool[Array, "... agents"]  # false for an empty slot, and after an episode's end
    continues: Bool[Array, "... agents"]  # the next transition's value is this agent's
    target: Links | None
    goal: Int[Array, "... agents"] | None


def inputs_of(team: Team, transition: Transition) -> TeamInput:
    """Give a stored transition's inputs as the team first had them."""
    inputs = transition.inputs
    return inputs._replace(observation=team.encoding.unpacked(inputs.observation))


class Ended(NamedTuple):
    """Some episodes that have ended: their number, and the sum of their totals."""

    episodes: Int[Array, ""]
    totals: Totals


class Tally(NamedTuple):
    """What some transitions add up to."""

    steps: Int[Array, ""]
    ended: Ended
    firsts: Ended  # those of the episodes that were their worlds' first


class Rollout(NamedTuple):
    """The experience for one update."""

    episodes: EpisodeState  # as it ended
    transitions: Transition
    last_value: Float[Array, "worlds agents"]  # of the transition that would come next
    tally: Tally
