"""The one step of a whole team, which training, evaluation and the audit all share."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from heedful.brain import Brain, Memory, Percept
from heedful.channels import Channel, Conditions, Packets, faults
from heedful.core import Spec, TimeStep, select
from heedful.distributions import Categorical
from heedful.methods import Cues, Heard, Inbox, Message, Method, Sizes
from heedful.settings import ChannelSettings, ModelSettings

Mode = Literal["train", "sample", "greedy"]


class View(NamedTuple):
    """The part of a time step that a team may use."""

    observation: Float[Array, "agents values"]
    alive: Bool[Array, " agents"]
    fresh: Bool[Array, " agents"]  # agents that start from a blank memory
    action_mask: Bool[Array, "agents actions"] | None = None
    links: Bool[Array, "agents agents"] | None = None
    distances: Float[Array, "agents agents"] | None = None
    signals: Bool[Array, " agents"] | None = None

    @classmethod
    def of(cls, now: TimeStep) -> "View":
        fresh = now.joined | ~now.alive
        return cls(
            now.observation,
            now.alive,
            fresh,
            now.action_mask,
            now.links,
            now.distances,
            now.signals,
        )


class Mind(NamedTuple):
    """What each agent keeps from step to step. None where the team has no use for it."""

    memory: Memory
    said: Message | None
    choice: Int[Array, " agents"] | None


class Carry(NamedTuple):
    mind: Mind
    held: tuple[tuple[Any, ...], ...]  # by each channel, in each round


class Decision(NamedTuple):
    action: Int[Array, " agents"]
    choice: Int[Array, " agents"] | None


class Outcome(NamedTuple):
    decision: Decision
    policy: Categorical
    choice_policy: Categorical | None
    value: Float[Array, " agents"]
    goal_logits: Float[Array, "agents goals"]
    # These three have a leading axis of rounds.
    sent: Bool[Array, "rounds agents"]
    packets: Packets  # as they were delivered
    heard: Heard

    @property
    def log_prob(self) -> Float[Array, " agents"]:
        action, choice = self.decision
        if self.choice_policy is None or choice is None:
            return self.policy.log_prob(action)
        return self.policy.log_prob(action) + self.choice_policy.log_prob(choice)


@dataclass(frozen=True)
class Team:
    """A team's shape. Its weights are a `Brain`, with an axis of agents unless they are shared."""

    spec: Spec
    method: Method
    model: ModelSettings
    channel: ChannelSettings

    def build(self, seed: int) -> Brain:
        rng = np.random.default_rng(seed)

        def one() -> Brain:
            weights = self.method.build(Sizes(self.model.width, self.spec.agents), rng)
            return Brain(self.spec, self.model, weights, self.widths[1], self.method.choices, rng)

        if self.model.shared:
            return one()
        return jax.tree.map(lambda *each: np.stack(each), *(one() for _ in range(self.spec.agents)))

    @cached_property
    def widths(self) -> tuple[int, int]:
        """Of a payload, and of what a receiver makes of its inbox."""
        agents = self.spec.agents
        weights = self.method.build(Sizes(self.model.width, agents), np.random.default_rng(0))

        def exchange() -> tuple[Array, Array]:
            thought = jnp.zeros(self.model.width)
            cues = Cues(jnp.int32(0), jnp.bool_(False), jax.random.key(0), training=False)
            payload = self.method.send(weights, thought, cues).payload
            everyone = jnp.ones(agents, bool)
            inbox = Inbox(jnp.tile(payload, (agents, 1)), everyone, everyone, payload)
            return payload, self.method.receive(weights, thought, inbox).content

        payload, heard = jax.eval_shape(exchange)
        return payload.size, heard.size

    @cached_property
    def faults(self) -> tuple[Channel, ...]:
        return faults(self.channel, discrete=self.method.discrete_bits is not None)

    @property
    def message_bits(self) -> float:
        return self.method.discrete_bits or self.widths[0] * (self.channel.bits or 32)

    def start(self) -> Carry:
        n, method = self.spec.agents, self.method
        odds = jnp.zeros((n, method.choices)) if method.samples_words else None
        silence = Message(jnp.zeros((n, self.widths[0])), jnp.zeros(n, bool), odds)
        states = {"none": 0, "gru": 1, "lstm": 2}[self.model.memory]
        mind = Mind(
            memory=tuple(jnp.zeros((n, self.model.width)) for _ in range(states)),
            said=silence if method.listens_first else None,
            choice=jnp.full(n, -1, int) if method.choices else None,
        )
        nothing = Packets(silence, jnp.zeros((n, n), bool))
        held = tuple(fault.start(nothing) for fault in self.faults)
        return Carry(mind, (held,) * method.exchanges)

    def perceive(self, brain: Brain, view: View) -> Percept:
        """The part of a step that needs no memory, so that a replay can do all steps at once."""
        return self._each(Brain.perceive, brain, view.observation, jnp.arange(self.spec.agents))

    def step(
        self,
        brain: Brain,
        carry: Carry,
        view: View,
        key: PRNGKeyArray,
        mode: Mode,
        *,
        intervention: Channel | None = None,
        percept: Percept | None = None,
        decision: Decision | None = None,
    ) -> tuple[Carry, Outcome]:
        """Talk and act, in one world. With the same key and `decision`, it replays a step."""
        method = self.method
        action_key, choice_key, speech_key, *round_keys = jax.random.split(
            key, 3 + method.exchanges
        )
        mind = select(view.fresh, self.start().mind, carry.mind)
        thought, attributes = percept or self.perceive(brain, view)
        thought = self._each(Brain.recollect, brain, thought, mind.memory)

        rounds, held = [], []
        for index, round_key in enumerate(round_keys):
            if index == 0 and mind.said is not None:
                message = mind.said
            else:
                message = self._speak(brain, thought, mind.choice, view, round_key, mode)
            now = Conditions(view.fresh, view.distances, index, round_key)
            packets, kept = self._transmit(message, view, carry.held[index], now, intervention)
            heard = self._listen(brain, thought, message, packets)
            thought = self._each(Brain.read, brain, thought, heard.content, attributes)
            rounds.append((message.sent, packets, heard))
            held.append(kept)

        thought, memory = self._each(Brain.remember, brain, thought, mind.memory)
        heads = self._each(Brain.decide, brain, thought)
        policy = Categorical.of(heads.action * method.learns, view.action_mask)
        choice_policy = Categorical.of(heads.choice) if method.choices else None
        if decision is None:
            pick = partial(_pick, greedy=mode == "greedy" and method.learns)
            choice = choice_policy and pick(choice_policy, choice_key)
            decision = Decision(pick(policy, action_key), choice)
        said = mind.said and self._speak(brain, thought, decision.choice, view, speech_key, mode)
        if said and choice_policy and method.samples_words:
            said = said._replace(odds=choice_policy.probs * (mode != "greedy"))

        talk = jax.tree.map(lambda *each: jnp.stack(each), *rounds)
        outcome = Outcome(decision, policy, choice_policy, heads.value[:, 0], heads.goal, *talk)
        return Carry(Mind(memory, said, decision.choice), tuple(held)), outcome

    def _speak(
        self,
        brain: Brain,
        thought: Array,
        choice: Array | None,
        view: View,
        key: PRNGKeyArray,
        mode: Mode,
    ) -> Message:
        def send(brain: Brain, thought: Array, *cues: Any) -> Message:
            return self.method.send(brain.method, thought, Cues._make((*cues, mode == "train")))

        keys = jax.random.split(jax.random.fold_in(key, len(self.faults)), self.spec.agents)
        payload, sent, _ = self._each(send, brain, thought, choice, view.signals, keys)
        return Message(payload.astype(float), view.alive & sent)

    def _transmit(
        self,
        message: Message,
        view: View,
        held: tuple[Any, ...],
        now: Conditions,
        intervention: Channel | None,
    ) -> tuple[Packets, tuple[Any, ...]]:
        links = view.alive[:, None] & view.alive[None] & ~np.eye(self.spec.agents, dtype=bool)
        packets = Packets(message, links if view.links is None else links & view.links)
        kept = []
        for index, (fault, state) in enumerate(zip(self.faults, held, strict=True)):
            key = jax.random.fold_in(now.key, index)
            packets, state = fault(packets, state, now._replace(key=key))
            kept.append(state)
        return intervention.change(packets, now) if intervention else packets, tuple(kept)

    def _listen(self, brain: Brain, thought: Array, own: Message, packets: Packets) -> Heard:
        payloads = packets.message.payload
        is_broadcast = payloads.ndim == 2

        def receive(brain: Brain, thought: Array, row: Any, *rest: Array) -> Heard:
            inbox = Inbox(payloads if is_broadcast else row, *rest)
            return self.method.receive(brain.method, thought, inbox)

        rows = None if is_broadcast else payloads
        return self._each(
            receive, brain, thought, rows, packets.arrived, packets.links, own.payload
        )

    def _each(self, function: Callable[..., Any], brain: Brain, *args: Any) -> Any:
        """Run a function written for one agent for all of them."""
        axes = (None if self.model.shared else 0,) + (0,) * len(args)
        return jax.vmap(function, axes)(brain, *args)


def _pick(distribution: Categorical, key: PRNGKeyArray, greedy: bool) -> Array:
    return distribution.mode() if greedy else distribution.sample(key)
