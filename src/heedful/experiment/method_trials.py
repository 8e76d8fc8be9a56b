"""Tries a user's method on made-up thoughts, to see what it says, hears and can learn."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from heedful.env.arrays import stacked
from heedful.methods import Batch, Cues, Heard, Inbox, Message, Weights
from heedful.methods.base import overrides
from heedful.team import constants
from heedful.team.step import Team
from heedful.training.method_losses import agent_losses, link_losses
from heedful.xla.options import compiled

SAMPLES, RECEIVERS, STEPS = 512, 4, 7


class Trial(NamedTuple):
    """What the method did, in any of its rounds."""

    leaks: Any  # whether what it hears depends on a message that did not arrive
    has_voice: Any  # whether its weights change what it says
    has_gradient: Any  # whether a listener's gradient reaches those weights
    deployed: Message  # `SAMPLES` of them for each round, as they are outside training


class _Bench:
    """A method on its own. The receiver has the first place in its own list."""

    def __init__(self, team: Team):
        self.team, self.method, self._rng = team, team.method, np.random.default_rng(0)
        self.thoughts = np.maximum(self.normal(SAMPLES, team.model.width), 0)
        places = self.places = team.sizes.senders
        self.is_other = np.arange(places) >= (1 if team.layout.list_length is None else 0)
        self.senders = self.thoughts[np.arange(places) % SAMPLES]
        self._offsets = self.normal(places, team.sizes.offset)

    def normal(self, *shape: int) -> np.ndarray:
        """Draw an array."""
        return self._rng.normal(size=shape).astype("f")

    def shaken(self) -> Weights:
        """Draw wrapped weights, with noise, since any that start at 0 would hide every effect."""
        weights = self.team.method_weights(self._rng)
        return jax.tree.map(lambda w: w + 0.1 * self.normal(*np.shape(w)), weights)

    def said(self, weights: Weights, thoughts: Any, training: bool, round_: int) -> Message:
        """Give a message for each thought, under all sorts of cues."""

        def send(thought: Array, index: Array) -> Message:
            choice, agent = index % max(self.method.choices, 1), index % self.team.spec.agents
            cues = Cues(choice, index % 2 == 0, jax.random.key(index), training, agent, round_)
            message = self.method.send(constants.unwrapped(weights), thought, cues)
            return Message(jnp.asarray(message.payload, float), jnp.asarray(message.sent) != 0)

        return jax.vmap(send)(jnp.asarray(thoughts), jnp.arange(len(thoughts)))

    def heard(
        self,
        weights: Weights,
        payloads: Array,
        arrived: np.ndarray,
        round_: int,
        receivers: int = RECEIVERS,
    ) -> Heard:
        """Give what each of some receivers makes of one inbox."""
        offsets = (
            jnp.where(arrived[:, None], self._offsets, 0) if self.method.needs_offsets else None
        )
        senders = jnp.where(arrived, np.arange(self.places) % self.team.spec.agents, -1)
        own = self.said(weights, self.senders[:1], True, round_).payload[0]
        masks = jnp.asarray(arrived), jnp.asarray(self.is_other)
        inbox = Inbox(payloads, *masks, own, senders, offsets, round_)
        weights = constants.unwrapped(weights)
        return jax.vmap(lambda own: self.method.receive(weights, own, inbox))(
            self.thoughts[-receivers:]
        )


def tried(team: Team) -> Trial:
    """Try a method's messages, with other weights and with forged ones that did not arrive."""
    bench = _Bench(team)
    noise = np.tanh(bench.normal(bench.places, team.payload_size))

    def in_round(weights: Weights, others: Weights, round_: int) -> Trial:
        def effect(speakers_weights: Weights) -> Array:
            payloads = bench.said(speakers_weights, bench.senders, True, round_).payload
            heard = bench.heard(weights, payloads, bench.is_other, round_)
            total = heard.content.ravel() @ jnp.cos(jnp.arange(heard.content.size))
            if overrides(team.method, "loss"):
                target = jnp.ones((1, RECEIVERS, bench.places), bool)
                total += link_losses(
                    team.method, jax.tree.map(lambda x: x[None], heard), target
                ).sum()
            return total

        payloads, leaks = bench.said(weights, bench.senders, True, round_).payload, jnp.bool_(False)
        for arrived in (np.zeros(bench.places, bool), np.arange(bench.places) % 2 == 1):
            forged = jnp.where((bench.is_other & ~arrived)[:, None], noise, payloads)
            first, second = (
                bench.heard(weights, x, arrived, round_).content for x in (payloads, forged)
            )
            leaks |= ~jnp.isclose(first, second, atol=1e-5, equal_nan=True).all()
        spoken = [
            bench.said(each, bench.thoughts, True, round_).payload for each in (weights, others)
        ]
        deployed = bench.said(weights, bench.thoughts, False, round_)
        return Trial(
            leaks, (spoken[0] != spoken[1]).any(), _is_any(jax.grad(effect)(weights)), deployed
        )

    def trial(weights: Weights, others: Weights) -> Trial:
        each = [in_round(weights, others, round_) for round_ in range(team.method.exchanges)]
        found = stacked(each)
        is_taught = found.has_gradient | ~found.has_voice
        has_gradient = is_taught.all() & found.has_gradient.any()
        return Trial(found.leaks.any(), found.has_voice.any(), has_gradient, found.deployed)

    return jax.device_get(compiled(trial)(bench.shaken(), bench.shaken()))


def losses_reach_speaker(team: Team) -> bool:
    """Try `Method.losses` on a made-up batch, and say whether they teach what a message holds."""
    bench, spec, sizes, choices = _Bench(team), team.spec, team.sizes, team.method.choices
    seen, after = bench.normal(2, STEPS, sizes.observation)
    always, thoughts = jnp.ones(STEPS, bool), bench.thoughts[:STEPS]
    action_shape = (STEPS,) if spec.is_plain else (STEPS, spec.picks + spec.controls)

    def total(weights: Weights, fixed: Weights, round_: int) -> Array:
        payloads = bench.said(weights, bench.senders, True, round_).payload
        own = bench.said(weights, thoughts, True, round_)
        batch = Batch(
            acts=always,
            observation=jnp.asarray(seen),
            next_observation=jnp.asarray(after),
            continues=always,
            thought=jnp.asarray(thoughts),
            message=own.payload,
            sent=own.sent,
            inbox=jnp.tile(jnp.where(bench.is_other[:, None], payloads, 0), (STEPS, 1, 1)),
            arrived=jnp.tile(bench.is_other, (STEPS, 1)),
            heard=bench.heard(fixed, payloads, bench.is_other, round_, STEPS),
            policy=jax.nn.softmax(bench.normal(STEPS, sizes.policy)),
            action=jnp.zeros(action_shape, float if spec.controls else int),
            choice_policy=jax.nn.softmax(bench.normal(STEPS, choices)) if choices else None,
            choice=jnp.arange(STEPS) % choices if choices else None,
            reward=jnp.asarray(bench.normal(STEPS)),
            round=round_,
        )
        return sum(
            agent_losses(team.method, constants.unwrapped(weights), batch).values(), jnp.zeros(())
        )

    def reaches(weights: Weights) -> Array:
        found = []
        for round_ in range(team.method.exchanges):
            taught = jax.grad(total)(weights, weights, round_)
            # A payload may stop its own gradient, so see whether the lesson changes what is said.
            moved = jax.tree.map(lambda w, slope: w + jnp.sign(slope), weights, taught)
            before, after = (
                bench.said(w, bench.thoughts, True, round_).payload for w in (weights, moved)
            )
            found.append((before != after).any())
        return jnp.stack(found).any()

    return bool(compiled(reaches)(bench.shaken()))


def _is_any(gradient: Any) -> Array:
    return jnp.array([(slope != 0).any() for slope in jax.tree.leaves(gradient)]).any()
