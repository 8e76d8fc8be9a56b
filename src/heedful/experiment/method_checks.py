"""Finds, before training, what in a method would make its result wrong."""

import dataclasses
import math
from collections.abc import Iterator
from types import FunctionType

import numpy as np

from heedful.config.settings import TrainSettings
from heedful.experiment.method_trials import SAMPLES, losses_reach_speaker, tried
from heedful.limits import blaming
from heedful.methods import Message, Method
from heedful.methods.base import is_built_in, overrides, samples_words
from heedful.report.numbers import counted
from heedful.runs.own_code import codes_in
from heedful.team.step import Team

#: A value that hardly ever repeats in `SAMPLES` messages carries at least this many bits.
BITS_OF_A_REAL = 12
#: Settings that the built-in methods have, and the property through which each takes effect.
TAKES_EFFECT_BY = {
    "rounds": "exchanges",
    "manipulation_reward": "intrinsic_weight",
    "manipulation_loss": "listening_weight",
}


def problems(team: Team, train: TrainSettings, name: str) -> Iterator[str]:
    """List each problem in a sentence that names its cause, and the method by its `name`."""
    method = team.method
    if not method.learns:
        return
    teaches_itself = False
    if overrides(method, "losses"):
        with blaming(f"{name}'s losses cannot be traced by JAX"):
            teaches_itself = losses_reach_speaker(team)
    if not team.payload_size or team.is_member.sum() < 2:
        return
    learns_by_gradient = not (samples_words(method) or method.needs_signals)
    if not is_built_in(method):
        with blaming(f"{name} cannot be traced by JAX"):
            trial = tried(team)
        learns_by_gradient = bool(trial.has_gradient)
        if trial.leaks:
            yield (
                f"{name} leaks past the channel: what it hears depends on messages that did not"
                " arrive. Read inbox.payloads, or pass inbox.unmasked through inbox.total."
            )
        if trial.has_voice and not (trial.has_gradient or teaches_itself or method.choices):
            yield (
                f"No gradient reaches {name}'s speaker, so it cannot learn what to say. While"
                " cues.training, send and receive must not round, threshold or stop it, unless"
                " one of the method's own losses teaches the speaker."
            )
        rounds = map(Message, trial.deployed.payload, trial.deployed.sent, strict=True)
        yield from dict.fromkeys(
            text for said in rounds for text in _miscounted_bits(method, said, name)
        )
        yield from _unread_settings(method, name)
    learns_by_gradient |= method.straight_through
    if (learns_by_gradient or method.intrinsic_weight) and train.rollout <= team.lag:
        lesson = "gradient" if learns_by_gradient else "manipulation reward"
        yield (
            f"No {lesson} reaches {name}'s speaker: a message is heard"
            f" {counted(team.lag, 'step')} after it is chosen, which is beyond its rollout."
            f" Raise train.rollout from {train.rollout} to more than {team.lag}."
        )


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
    if math.log2(max(int(payloads.any(1).sum()), 1)) > bits + 1e-6 or BITS_OF_A_REAL * reals > bits:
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
