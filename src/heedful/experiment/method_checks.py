"""Tries a method on made-up thoughts, to find before training what would make its result wrong."""

import dataclasses
from collections.abc import Iterator
from types import FunctionType
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from heedful.config.settings import TrainSettings
from heedful.limits import blaming
from heedful.methods import Cues, Heard, Inbox, Message, Method, Sizes, Weights
from heedful.runs.own_code import codes_in
from heedful.team.step import Team
from heedful.training.objectives import link_losses
from heedful.xla.options import compiled

SAMPLES, RECEIVERS = 512, 4
#: A value that hardly ever repeats in `SAMPLES` messages carries at least this many bits.
BITS_OF_A_REAL = 12
#: Settings that the built-in methods have, and the property through which each takes effect.
TAKES_EFFECT_BY = {"rounds": "exchanges", "manipulation_reward": "intrinsic_weight"}


class Trial(NamedTuple):
    leaks: Any
    has_voice: Any  # whether its weights change what it says
    has_gradient: Any
    deployed: Message  # `SAMPLES` of them


def problems(team: Team, train: TrainSettings, name: str) -> Iterator[str]:
    """Each is a sentence that names the cause. `name` is the method's."""
    method = team.method
    if not method.learns or not team.widths[0] or team.is_member.sum() < 2:
        return
    learns_by_gradient = not (method.samples_words or method.needs_signals)
    if not method.is_built_in:
        with blaming(f"{name} cannot be traced by JAX"):
            trial = _tried(team)
        learns_by_gradient = bool(trial.has_gradient)
        if trial.leaks:
            yield (
                f"{name} leaks past the channel: what it hears depends on messages that did not"
                " arrive. Read inbox.payloads, or pass inbox.unmasked through inbox.total."
            )
        if trial.has_voice and not trial.has_gradient and not method.choices:
            yield (
                f"No gradient reaches {name}'s speaker, so it cannot learn what to say. While"
                " cues.training, send and receive must not round, threshold or stop it."
            )
        yield from _miscounted_bits(method, trial.deployed, name)
        yield from _unread_settings(method, name)
    if (learns_by_gradient or method.intrinsic_weight) and train.rollout <= team.lag:
        lesson = "gradient" if learns_by_gradient else "manipulation reward"
        yield (
            f"No {lesson} reaches {name}'s speaker: a message is heard {team.lag} step"
            f"{'s' * (team.lag > 1)} after it is chosen, which is beyond its rollout."
            f" Raise train.rollout from {train.rollout} to more than {team.lag}."
        )


def _tried(team: Team) -> Trial:
    method, agents, rng = team.method, team.spec.agents, np.random.default_rng(0)

    def shaken() -> Weights:  # since weights that start at 0 would hide every effect
        weights = method.build(Sizes(team.model.width, agents), rng)
        return jax.tree.map(lambda w: w + rng.normal(0, 0.1, np.shape(w)).astype("f"), weights)

    def said(weights: Weights, thoughts: Array, training: bool) -> Message:
        def send(thought: Array, index: Array) -> Message:
            choice, key = index % max(method.choices, 1), jax.random.key(index)
            message = method.send(weights, thought, Cues(choice, index % 2 == 0, key, training))
            return Message(jnp.asarray(message.payload, float), jnp.asarray(message.sent) != 0)

        return jax.vmap(send)(thoughts, jnp.arange(len(thoughts)))

    def trial(weights: Weights, others: Weights, thoughts: Array, noise: Array) -> Trial:
        senders, is_other = thoughts[np.arange(agents) % SAMPLES], np.arange(agents) > 0

        def heard(payloads: Array, arrived: np.ndarray) -> Heard:
            inbox = Inbox(payloads, jnp.asarray(arrived), jnp.asarray(is_other), payloads[0])
            return jax.vmap(lambda own: method.receive(weights, own, inbox))(thoughts[-RECEIVERS:])

        def effect(speakers_weights: Weights) -> Array:
            understood = heard(said(speakers_weights, senders, True).payload, is_other)
            content = understood.content.ravel()
            total = content @ jnp.cos(jnp.arange(len(content)))
            if method.has_loss:
                understood = jax.tree.map(lambda x: x[None], understood)
                total += link_losses(
                    method, understood, jnp.ones((1, RECEIVERS, agents), bool)
                ).sum()
            return total

        payloads, leaks = said(weights, senders, True).payload, jnp.bool_(False)
        for arrived in (np.zeros(agents, bool), np.arange(agents) % 2 == 1):
            forged = jnp.where((is_other & ~arrived)[:, None], noise, payloads)
            first, second = (heard(each, arrived).content for each in (payloads, forged))
            leaks |= ~jnp.isclose(first, second, atol=1e-5, equal_nan=True).all()
        slopes = [(slope != 0).any() for slope in jax.tree.leaves(jax.grad(effect)(weights))]
        spoken = [said(each, thoughts, True).payload for each in (weights, others)]
        has_voice = (spoken[0] != spoken[1]).any()
        return Trial(leaks, has_voice, jnp.array(slopes).any(), said(weights, thoughts, False))

    thoughts = np.maximum(rng.normal(size=(SAMPLES, team.model.width)), 0).astype("f")
    noise = rng.uniform(-1, 1, (agents, team.widths[0])).astype("f")
    return jax.device_get(compiled(trial)(shaken(), shaken(), thoughts, noise))


def _miscounted_bits(method: Method, deployed: Message, name: str) -> Iterator[str]:
    bits, payloads = method.discrete_bits, np.unique(deployed.payload[deployed.sent], axis=0)
    if bits is None:
        return
    if method.vocabulary is not None:
        words = np.asarray(method.vocabulary, np.float32)
        is_word = words.shape[1:] == payloads.shape[1:] and all(
            np.isclose(payload[None], words).all(1).any() for payload in payloads if payload.any()
        )
        if not is_word:
            yield f"{name} leaks past its bits: it sends payloads that are not in its vocabulary."
            return
    reals = sum(len(set(column)) > 0.9 * SAMPLES for column in payloads.T.tolist())
    if np.log2(max(payloads.any(1).sum(), 1)) > bits + 1e-6 or BITS_OF_A_REAL * reals > bits:
        yield (
            f"{name} leaks past its bits: outside training it sends more kinds of message than its"
            f" discrete_bits, {bits:g}, can hold."
        )


def _unread_settings(method: Method, name: str) -> Iterator[str]:
    members = [member for kind in type(method).__mro__ for member in vars(kind).values()]
    functions = [getattr(m, "fget", None) or getattr(m, "func", m) for m in members]
    read = {
        word
        for function in functions
        if isinstance(function, FunctionType) and not function.__name__.startswith("__")
        for code in codes_in(function.__code__)
        for word in code.co_names
    }
    for field in dataclasses.fields(method):
        effect = TAKES_EFFECT_BY.get(field.name)
        if (
            effect
            and field.name not in read
            and getattr(method, field.name) != getattr(method, effect)
        ):
            yield (
                f"{name} never reads method.{field.name}. To use it, return it from a property"
                f" called {effect}."
            )
