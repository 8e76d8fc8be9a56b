"""The one step of a whole team, which training, evaluation and the audit all share."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from operator import itemgetter
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PRNGKeyArray

from heedful.config.settings import ChannelSettings, ModelSettings
from heedful.env.base import Spec, default_key, select
from heedful.methods import Cues, Heard, Inbox, Message, Method, Sizes
from heedful.team.channels import Channel, Conditions, Packets, Quantise, faults
from heedful.team.distributions import Categorical, Compound, Distribution
from heedful.team.network import AgentNetwork, Features
from heedful.team.types import (
    AgentState,
    Decision,
    Mode,
    SamplingNoise,
    TeamInput,
    TeamOutput,
    TeamState,
)


@dataclass(frozen=True)
class Team:
    """A team's shape, with any other agents that learn beside it.

    Its weights have an axis of agents unless the agents share them, and an axis of two sides if
    they do but are not all `members`.
    """

    spec: Spec
    method: Method
    model: ModelSettings
    channel: ChannelSettings
    #: Which agents use the channel and make the score. None if all do.
    members: tuple[bool, ...] | None = None

    @cached_property
    def is_member(self) -> np.ndarray:
        return np.array(self.members or [True] * self.spec.agents)

    @cached_property
    def sides(self) -> np.ndarray:
        """[sides, agents]: who is in the team and then, if there are any, who is not."""
        return np.stack([self.is_member, ~self.is_member][: 2 if self.members else 1])

    @property
    def has_weights_by_side(self) -> bool:
        return self.model.shared and self.members is not None

    @property
    def lag(self) -> int:
        """The steps from the thought behind a message to the action that it can first change."""
        return self.channel.delay + (self.method.listens_first and self.method.exchanges == 1)

    def build(self, seed: int) -> AgentNetwork:
        rng = np.random.default_rng(seed)

        def one() -> AgentNetwork:
            weights = self.method.build(Sizes(self.model.width, self.spec.agents), rng)
            return AgentNetwork(
                self.spec, self.model, weights, self.widths[1], self.method.choices, rng
            )

        if self.model.shared and self.members is None:
            return one()
        copies = len(self.sides) if self.model.shared else self.spec.agents
        return jax.tree.map(lambda *each: np.stack(each), *(one() for _ in range(copies)))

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
        """At least 1, since even an empty message tells that it was sent."""
        return max(self.method.discrete_bits or self.widths[0] * (self.channel.bits or 32), 1)

    def rounded(self, payload: Array) -> Array:
        """A payload as it leaves its sender: rounded to `channel.bits`, if that applies."""
        for fault in self.faults:
            if isinstance(fault, Quantise):
                return fault.rounded(payload)
        return payload

    def blank(self, n: int) -> AgentState:
        method = self.method
        odds = jnp.zeros((n, method.choices)) if method.samples_words else None
        states = {"none": 0, "gru": 1, "lstm": 2}[self.model.memory]
        return AgentState(
            memory=tuple(jnp.zeros((n, self.model.width)) for _ in range(states)),
            said=self._silence(n)._replace(odds=odds) if method.listens_first else None,
            choice=jnp.full(n, -1, int) if method.choices else None,
        )

    def start(self) -> TeamState:
        n = self.spec.agents
        mind = self.blank(n)
        nothing = Packets(mind.said or self._silence(n), jnp.zeros((n, n), bool))
        held = tuple(fault.start(nothing) for fault in self.faults)
        return TeamState(mind, (held,) * self.method.exchanges)

    def perceive(self, brain: AgentNetwork, view: TeamInput) -> Features:
        """The part of a step that no message or memory changes."""
        names = jnp.arange(len(view.observation))
        return self._each(AgentNetwork.perceive, brain, view.observation, names)

    def step(
        self,
        brain: AgentNetwork,
        carry: TeamState,
        view: TeamInput,
        key: PRNGKeyArray,
        mode: Mode,
        *,
        intervention: Channel | None = None,
        features: Features | None = None,
        decision: Decision | None = None,
    ) -> tuple[TeamState, TeamOutput]:
        """Talk and act, in one world. With the same key and `decision`, it replays a step."""
        agents = self.spec.agents
        action_key, choice_key, speech_key, *round_keys = jax.random.split(
            key, 3 + self.method.exchanges
        )

        def voices(key: PRNGKeyArray) -> PRNGKeyArray:
            return jax.random.split(jax.random.fold_in(key, len(self.faults)), agents)

        mind = select(view.fresh, self.blank(agents), carry.mind)
        features = self.recollect(brain, mind, features or self.perceive(brain, view))
        reaches_all = not (self.faults or self.members or intervention or view.links is not None)
        rounds, held = [], []
        for index, round_key in enumerate(round_keys):
            message = self.speak(brain, mind, features, view, index, voices(round_key), mode)
            now = Conditions(view.fresh, view.distances, index, round_key)
            packets, kept = self._transmit(message, view, carry.held[index], now, intervention)
            features, heard = self.listen(brain, features, message, packets, reaches_all)
            rounds.append((message.sent, packets, heard))
            held.append(kept)
        luck = SamplingNoise(
            jax.random.uniform(action_key, (agents, self.spec.draws)),
            jax.random.uniform(choice_key, (agents, 1)),
            voices(speech_key),
        )
        mind, outcome = self.conclude(brain, mind, features, heard, view, luck, mode, decision)
        mind = select(view.alive, mind, self.blank(agents))  # whoever fills the slot starts blank
        sent, packets, heard = jax.tree.map(lambda *each: jnp.stack(each), *rounds)
        return TeamState(mind, tuple(held)), outcome._replace(
            sent=sent, packets=packets, heard=heard
        )

    # The phases of a step. Each works on any number of agents, so an export can run one alone.

    def recollect(self, brain: AgentNetwork, mind: AgentState, features: Features) -> Features:
        thought = self._each(AgentNetwork.recollect, brain, features.thought, mind.memory)
        return features._replace(thought=thought)

    def speak(
        self,
        brain: AgentNetwork,
        mind: AgentState,
        features: Features,
        view: TeamInput,
        turn: int,
        keys: PRNGKeyArray | None,
        mode: Mode,
    ) -> Message:
        if turn == 0 and mind.said is not None:
            return mind.said

        def send(brain: AgentNetwork, thought: Array, *given: Any) -> Message:
            cues = Cues._make((*given, mode == "train"))
            try:
                return self.method.send(brain.method, thought, cues)
            except NotImplementedError:  # `jax.random.poisson` refuses heedful's kind of key
                cues = cues._replace(key=default_key(cues.key))
                return self.method.send(brain.method, thought, cues)

        payload, sent, _ = self._each(
            send, brain, features.thought, mind.choice, view.signals, keys
        )
        return Message(payload.astype(float), self._in_talk(view) & (sent != 0))

    def listen(
        self,
        brain: AgentNetwork,
        features: Features,
        own: Message,
        packets: Packets,
        reaches_all: bool,
    ) -> tuple[Features, Heard]:
        """Take in one round of messages.

        `reaches_all` promises that whatever was sent arrived everywhere as it was sent, so that
        all receivers can share one inbox.
        """
        payloads = packets.message.payload
        if not self.method.is_built_in:  # so that nothing can be read that did not arrive
            payloads = _if_sent(packets.message) if reaches_all else _inboxes(own, packets)
        is_broadcast = payloads.ndim == 2

        def receive(brain: AgentNetwork, thought: Array, row: Any, *rest: Array) -> Heard:
            inbox = Inbox(payloads if is_broadcast else row, *rest)
            return self.method.receive(brain.method, thought, inbox)

        inbox = None if is_broadcast else payloads, packets.arrived, packets.links, own.payload
        heard = self._each(receive, brain, features.thought, *inbox)
        thought = self._each(
            AgentNetwork.read, brain, features.thought, heard.content, features.attributes
        )
        return features._replace(thought=thought), heard

    def conclude(
        self,
        brain: AgentNetwork,
        mind: AgentState,
        features: Features,
        heard: Heard,
        view: TeamInput,
        luck: SamplingNoise,
        mode: Mode,
        decision: Decision | None = None,
    ) -> tuple[AgentState, TeamOutput]:
        """Remember, decide and, if the method listens first, prepare the next step's message."""
        method, spec = self.method, self.spec
        thought, memory = self._each(AgentNetwork.remember, brain, features.thought, mind.memory)
        features = features._replace(thought=thought)
        heads = self._each(AgentNetwork.decide, brain, features, heard.content, memory)
        outputs = heads.action * method.learns
        policy: Distribution = (
            Categorical.of(outputs, view.action_mask)
            if spec.is_plain
            else Compound.of(outputs, view.action_mask, spec.picks, spec.actions)
        )
        choice_policy = Categorical.of(heads.choice) if method.choices else None

        def pick(distribution: Distribution, draws: Array) -> Array:
            if mode == "greedy" and method.learns:
                return distribution.mode()
            return distribution.sample(draws, blindly=not method.learns)

        if decision is None:
            choice = choice_policy and pick(choice_policy, luck.choice)
            decision = Decision(pick(policy, luck.action), choice)
        after = AgentState(memory, None, decision.choice)
        said = mind.said and self.speak(brain, after, features, view, 0, luck.speech, mode)
        if said and choice_policy and method.samples_words:
            said = said._replace(odds=choice_policy.probs * (mode != "greedy"))
        outcome = TeamOutput(decision, policy, choice_policy, heads.value[:, 0], heads.goal)
        return after._replace(said=said), outcome

    def _in_talk(self, view: TeamInput) -> Array:
        return view.alive if self.members is None else view.alive & self.is_member

    def _silence(self, n: int) -> Message:
        return Message(jnp.zeros((n, self.widths[0])), jnp.zeros(n, bool))

    def _transmit(
        self,
        message: Message,
        view: TeamInput,
        held: tuple[Any, ...],
        now: Conditions,
        intervention: Channel | None,
    ) -> tuple[Packets, tuple[Any, ...]]:
        talks = self._in_talk(view)
        links = talks[:, None] & talks[None] & ~np.eye(self.spec.agents, dtype=bool)
        packets = Packets(message, links if view.links is None else links & view.links)
        kept = []
        for index, (fault, state) in enumerate(zip(self.faults, held, strict=True)):
            key = jax.random.fold_in(now.key, index)
            packets, state = fault(packets, state, now._replace(key=key))
            kept.append(state)
        return intervention.change(packets, now) if intervention else packets, tuple(kept)

    def _each(self, function: Callable[..., Any], brain: AgentNetwork, *args: Any) -> Any:
        """Run a function written for one agent for all of them."""
        each = jax.vmap(function, (None if self.model.shared else 0,) + (0,) * len(args))
        if not self.has_weights_by_side:
            return each(brain, *args)
        rows = [np.flatnonzero(side) for side in self.sides]
        parts = [
            each(jax.tree.map(itemgetter(side), brain), *jax.tree.map(itemgetter(own), args))
            for side, own in enumerate(rows)
        ]
        places = np.argsort(np.concatenate(rows))
        return jax.tree.map(lambda *both: jnp.concatenate(both)[places], *parts)


def _if_sent(message: Message) -> Array:
    return jnp.where(message.sent[..., None], message.payload, 0)


def _inboxes(own: Message, packets: Packets) -> Array:
    """[receivers, senders, width]: what arrived, and what the receiver itself sent.

    A shared inbox cannot leave out the receiver's own row, so these hold it too. Otherwise a
    method that reads that row would act differently in an audit.
    """
    arrived = _if_sent(Message(jnp.array(packets.message.payload, ndmin=3), packets.arrived))
    return jnp.where(np.eye(len(arrived), dtype=bool)[..., None], _if_sent(own)[None], arrived)
