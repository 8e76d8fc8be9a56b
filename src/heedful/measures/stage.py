"""Plays a batch of episodes a step at a time, under any of the audit's interventions.

One compiled step serves them all, since compiling a world takes longer than playing it.
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from heedful.brain import Brain
from heedful.channels import Chain, Mute, Replace
from heedful.compiler import compiled
from heedful.core import AnyArray
from heedful.measures.episodes import Episodes
from heedful.methods import Message
from heedful.rollout import Play


class Tampering(NamedTuple):
    muted: Bool[np.ndarray, "episodes receivers senders"]
    replaced: Bool[np.ndarray, "episodes receivers senders"]
    messages: Message  # [episodes, rounds, senders]


class Seen(NamedTuple):
    """What one step showed, in NumPy, with episodes on the first axis."""

    alive: Bool[AnyArray, "episodes agents"]
    fresh: Bool[AnyArray, "episodes agents"]
    action: Int[AnyArray, "episodes agents"]
    log_probs: Float[AnyArray, "episodes agents actions"]
    links: Bool[AnyArray, "episodes receivers senders"]
    said: Message  # [episodes, rounds, senders], as delivered if nothing was tampered with
    score: Float[AnyArray, " episodes"]  # so far
    done: Bool[AnyArray, " episodes"]


class Scene(NamedTuple):
    """A batch of episodes about to take a step."""

    keys: PRNGKeyArray
    time: int
    play: Play
    running: Bool[np.ndarray, " episodes"]


class Stage:
    def __init__(self, episodes: Episodes, seed: int):
        self.episodes, self.team = episodes, episodes.game.team
        agents, size = self.team.spec.agents, episodes.batch_size
        shape = (size, self.team.method.exchanges, agents)
        nowhere = np.zeros((size, agents, agents), bool)
        silence = Message(
            np.zeros((*shape, self.team.widths[0]), np.float32), np.zeros(shape, bool)
        )
        self.untouched = Tampering(nowhere, nowhere, silence)
        self._seed = np.uint32(seed)
        self._begin = compiled(self._begin_all)
        self._step = compiled(jax.vmap(self._step_one, (None, 0, 0, None, 0)))

    def begin(self, numbers: np.ndarray, wanted: int) -> Scene:
        keys, play = self._begin(self._seed, numbers)
        return Scene(keys, 0, play, np.arange(len(numbers)) < wanted)

    def scenes(self, count: int, first: int = 0) -> Iterator[Scene]:
        for numbers in self.episodes.batches(count, first):
            yield self.begin(numbers, wanted=first + count - int(numbers[0]))

    def step(
        self, brain: Brain, scene: Scene, tampering: Tampering | None = None
    ) -> tuple[Scene, Seen]:
        time = np.int32(scene.time)
        play, seen = self._step(brain, scene.play, scene.keys, time, tampering or self.untouched)
        seen = jax.tree.map(np.asarray, seen)
        return Scene(scene.keys, scene.time + 1, play, scene.running & ~seen.done), seen

    def play(
        self, brain: Brain, scene: Scene, tamper: Callable[[int], Tampering] | None = None
    ) -> Iterator[tuple[Scene, Seen]]:
        """Each step, with the scene before it, until every episode has ended."""
        while scene.running.any() and scene.time < self.team.spec.max_steps:
            after, seen = self.step(brain, scene, tamper(scene.time) if tamper else None)
            yield scene, seen
            scene = after

    def _begin_all(self, seed: Array, numbers: Array) -> tuple[PRNGKeyArray, Play]:
        keys = self.episodes.keys(seed, numbers)
        return keys, jax.vmap(self.episodes.begin)(keys)

    def _step_one(
        self, brain: Brain, play: Play, key: PRNGKeyArray, time: Array, tampering: Tampering
    ) -> tuple[Play, Seen]:
        channel = Chain((Replace(tampering.replaced, tampering.messages), Mute(tampering.muted)))
        _, outcome, after = self.episodes.step(brain, play, key, time, channel)
        payload, sent, _ = outcome.packets.message
        everyone = jnp.arange(self.team.spec.agents)
        return after, Seen(
            alive=play.now.alive,
            fresh=play.now.joined,
            action=outcome.decision.action,
            log_probs=outcome.policy.log_probs,
            links=outcome.packets.links.any(0),
            said=Message(payload[:, everyone, everyone], sent[:, everyone, everyone]),
            score=after.totals["score"],
            done=after.now.done,
        )
