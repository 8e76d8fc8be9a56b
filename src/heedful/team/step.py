"""The one step of a whole team, which training, evaluation, the audit and the export all share."""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from heedful.env.arrays import default_key, select, stacked
from heedful.env.timestep import TimeStep
from heedful.layers import Vector
from heedful.methods import Cues, Heard, Inbox, Message
from heedful.methods.base import samples_words
from heedful.team import constants, delivery
from heedful.team.channels import Channel, Conditions
from heedful.team.distributions import Categorical, Compound, Distribution
from heedful.team.encoding import padded
from heedful.team.network import AgentNetwork, Params
from heedful.team.senders import Senders
from heedful.team.shape import TeamShape
from heedful.team.types import (
    AgentState,
    Decision,
    Exploration,
    Features,
    Mode,
    SamplingNoise,
    Speech,
    Talk,
    TeamInput,
    TeamOutput,
    TeamState,
)

ENCODER_KEY = 2**31 - 1  # folded into a step's key, and far from the indices that split it


@dataclass(frozen=True)
class Team(TeamShape):
    """A team's behaviour, as pure functions of its `Params`, in one world."""

    def inputs(self, now: TimeStep) -> TeamInput:
        """Take from a time step what the team may use, with all that is by link put in lists."""
        senders = Senders.of(now.senders)
        links = None if now.links is None else senders.pick(now.links)
        if now.leaving is not None:  # it listens once more, for its value, but has left the talk
            shape = len(now.alive), self.sizes.senders
            stays = jnp.broadcast_to(senders.gather(~now.leaving), shape)
            links = stays if links is None else links & stays
        offsets = None if now.positions is None else senders.displacements(now.positions)
        distances = None if now.distances is None else senders.pick(now.distances)
        if distances is None and offsets is not None:
            distances = jnp.linalg.norm(offsets, axis=-1)
        return TeamInput(
            observation=now.observation,
            alive=now.alive,
            fresh=now.joined | ~now.alive,
            action_mask=now.action_mask,
            senders=senders._replace(offsets=offsets if self.method.needs_offsets else None),
            links=links,
            distances=None if self.channel.range is None else distances,
            signals=now.signals,
        )

    def blank(self, count: int) -> AgentState:
        """Give the state of `count` agents that have just begun."""
        method = self.method
        odds = jnp.zeros((count, method.choices)) if samples_words(method) else None
        said = delivery.silence(self, count)._replace(odds=odds)
        states = {"none": 0, "gru": 1, "lstm": 2}[self.model.memory]
        return AgentState(
            memory=tuple(jnp.zeros((count, self.model.width)) for _ in range(states)),
            said=said if method.listens_first else None,
            choice=jnp.full(count, -1, int) if method.choices else None,
        )

    def start(self) -> TeamState:
        """Give the team's state as an episode begins."""
        agents = self.blank(self.spec.agents)
        said = agents.said or delivery.silence(self, self.spec.agents)
        nothing = delivery.nothing_in_flight(self, said)
        held = tuple(channel.start(nothing) for channel in self.impairments)
        return TeamState(agents, (held,) * self.method.exchanges)

    def step(
        self,
        params: Params,
        state: TeamState,
        inputs: TeamInput,
        key: PRNGKeyArray,
        mode: Mode,
        *,
        intervention: Channel | None = None,
        features: Features | None = None,
        decision: Decision | None = None,
        explore: Exploration | None = None,
    ) -> tuple[TeamState, TeamOutput]:
        """Encode, recollect, talk for some rounds, remember and decide.

        Args:
            params: The team's weights.
            state: From `start`, or from the last step.
            inputs: From `inputs`.
            key: The source of all the step's randomness.
            mode: Whether it is training, and whether actions are sampled.
            intervention: A channel after the link's own, for the audit.
            features: What `encode` gave, if the same step is played several times.
            decision: What was sampled before. With the same key, the step is then recomputed.
            explore: How actions are drawn from the policy, if not by sampling it.

        Returns:
            The next state, and what was said and done.
        """
        count, method = self.spec.agents, self.method
        keys = jax.random.split(key, 3 + method.exchanges)
        action_key, choice_key, speech_key, *round_keys = keys

        def speakers_keys(key: PRNGKeyArray) -> PRNGKeyArray:
            return jax.random.split(jax.random.fold_in(key, len(self.impairments)), count)

        agents = select(inputs.fresh, self.blank(count), state.agents)
        features = features or self.encode(params, inputs, key, mode)
        features = self.recollect(params, agents, features)
        is_selective = self.message_shape.is_addressed or inputs.senders.index is not None
        is_impaired = self.impairments or intervention or inputs.links is not None
        reaches_all = not (self.members or is_selective or is_impaired)
        speeches, rounds, held = [], [], []
        for index, round_key in enumerate(round_keys):
            own_keys = speakers_keys(round_key)
            message = self.speak(params, agents, features, inputs, index, own_keys, mode)
            speeches.append(Speech(features.thought, message))
            now = Conditions(inputs.fresh, inputs.distances, index, round_key)
            sent = delivery.on_links(self, inputs, message)
            packets, kept = delivery.transmitted(self, sent, state.held[index], now)
            packets = intervention.change(packets, now) if intervention else packets
            inboxes = delivery.inboxes(self, message, packets, reaches_all)
            features, heard = self.listen(params, features, inboxes, index)
            rounds.append((delivery.cost(self, sent, now), packets, inboxes.arrived, heard))
            held.append(kept)
        noise = SamplingNoise(
            jax.random.uniform(action_key, (count, self.spec.draws)),
            jax.random.uniform(choice_key, (count, 1)),
            speakers_keys(speech_key),
        )
        agents, features, output = self.conclude(
            params, agents, features, heard, inputs, noise, mode, decision, explore
        )
        if agents.said is not None:  # its first message was the last step's, and its last is new
            speeches = [*speeches[1:], Speech(features.thought, agents.said)]
        # Whoever fills an empty slot starts blank.
        agents = select(inputs.alive, agents, self.blank(count))
        speeches = [Speech(thought, said._replace(odds=None)) for thought, said in speeches]
        talk = Talk(stacked(speeches), *stacked(rounds))
        return TeamState(agents, tuple(held)), output._replace(senders=packets.senders, talk=talk)

    # The phases of a step. Each works on any number of agents, so an export can run one alone.

    def normalised(self, group: int, params: Params, observation: Vector, agent: Array) -> Vector:
        """Scale one agent's flat observation as its network expects."""
        pieces = []
        for index, part in enumerate(self.encoding.parts):
            if part.group == group:
                values = part.of(observation)
                if params.normalisers:
                    values = params.normalisers[index].standardise(part, values, agent)
                elif part.is_bytes:
                    values = values / 255
                pieces.append(values)
        return padded(jnp.concatenate(pieces or [observation[:0]]), len(observation))

    def encode_one(
        self,
        group: int,
        params: Params,
        observation: Vector,
        agent: Array,
        key: PRNGKeyArray | None,
    ) -> Features:
        """Make one agent's first thought. Only training gives a key."""
        observation = self.normalised(group, params, observation, agent)
        attributes = observation[len(observation) - self.encoding.attributes :]
        thought = params.network.trunk(self.encoding, group, observation, agent, key)
        return Features(thought, attributes, observation)

    def encode(self, params: Params, inputs: TeamInput, key: PRNGKeyArray, mode: Mode) -> Features:
        """Do the part of a step that no message or memory changes."""
        count, keys = self.spec.agents, None
        if self.encoder is not None and mode == "train":
            keys = jax.random.split(jax.random.fold_in(key, ENCODER_KEY), count)
        return self.each_by_group(
            self.encode_one, params, inputs.observation, jnp.arange(count), keys
        )

    def recollect(self, params: Params, agents: AgentState, features: Features) -> Features:
        """Mix each agent's memory into its thought."""
        recollect = AgentNetwork.recollect
        thought = self.each_agent(recollect, params.network, features.thought, agents.memory)
        return features._replace(thought=thought)

    def speak(
        self,
        params: Params,
        agents: AgentState,
        features: Features,
        inputs: TeamInput,
        round_: int,
        keys: PRNGKeyArray | None,
        mode: Mode,
    ) -> Message:
        """Give each agent's message for a round. The first may have waited since the last step."""
        if round_ == 0 and agents.said is not None:
            return agents.said

        def send(
            weights: Any, thought: Array, choice: Any, signal: Any, key: Any, agent: Any
        ) -> Any:
            weights = constants.unwrapped(weights)
            cues = Cues(choice, signal, key, mode == "train", agent, round_)
            try:
                message = self.method.send(weights, thought, cues)
            except NotImplementedError:  # `jax.random.poisson` refuses heedful's kind of key
                message = self.method.send(weights, thought, cues._replace(key=default_key(key)))
            to = None if message.to is None else jnp.asarray(message.to)
            return message.payload, message.sent, to

        own = jnp.arange(self.spec.agents) if inputs.agents is None else inputs.agents
        given = features.thought, agents.choice, inputs.signals, keys, own
        payload, sent, to = self.each_agent(send, params.network.method, *given)
        sent = delivery.in_talk(self, inputs) & (sent != 0)
        return Message(payload.astype(float), sent, to=None if to is None else to != 0)

    def listen(
        self, params: Params, features: Features, inboxes: Inbox, round_: int
    ) -> tuple[Features, Heard]:
        """Take in one round of messages, from what `delivery.inboxes` gives."""
        # Kept outside `vmap`, so that a method's work on a broadcast is done once for everyone.
        shared = {"unmasked": inboxes.unmasked[0]} if len(inboxes.unmasked) == 1 else {}
        separate = {k: v for k, v in inboxes._asdict().items() if k not in (*shared, "round")}

        def receive(weights: Any, thought: Array, own: dict[str, Any]) -> Heard:
            inbox = Inbox(**own, **shared, round=round_)
            return self.method.receive(constants.unwrapped(weights), thought, inbox)

        heard = self.each_agent(receive, params.network.method, features.thought, separate)
        given = features.thought, heard.content, features.attributes
        thought = self.each_agent(AgentNetwork.read, params.network, *given)
        return features._replace(thought=thought), heard

    def conclude(
        self,
        params: Params,
        agents: AgentState,
        features: Features,
        heard: Heard,
        inputs: TeamInput,
        noise: SamplingNoise,
        mode: Mode,
        decision: Decision | None = None,
        explore: Exploration | None = None,
    ) -> tuple[AgentState, Features, TeamOutput]:
        """Remember, decide and, if the method listens first, prepare the next step's message."""
        method, network = self.method, params.network
        thought, memory = self.each_agent(
            AgentNetwork.remember, network, features.thought, agents.memory
        )
        features = features._replace(thought=thought)
        heads = self.each_agent(AgentNetwork.decide, network, thought)
        outputs = heads.action if method.learns else jnp.zeros_like(heads.action)
        policy = self._policy(outputs, inputs)
        choice_policy = Categorical.of(heads.choice) if method.choices else None

        def sample(distribution: Distribution, draws: Array) -> Array:
            if mode == "greedy" and method.learns:
                return distribution.mode()
            return distribution.sample(draws, uniformly=not method.learns)

        if decision is None:
            choice = None if choice_policy is None else sample(choice_policy, noise.choice)
            decision = Decision((explore or sample)(policy, noise.action), choice)
        after = AgentState(memory, None, decision.choice)
        if method.listens_first:
            said = self.speak(params, after, features, inputs, 0, noise.speech, mode)
            if choice_policy is not None and samples_words(method):
                odds = choice_policy.probs
                said = said._replace(odds=jnp.zeros_like(odds) if mode == "greedy" else odds)
            after = after._replace(said=said)
        context = jnp.concatenate([heard.content, *memory[:1]], axis=1)
        output = TeamOutput(decision, policy, choice_policy, heads, context, features.observation)
        return after, features, output

    def _policy(self, outputs: Float[Array, "agents outputs"], inputs: TeamInput) -> Distribution:
        if self.spec.is_plain:
            return Categorical.of(outputs, inputs.action_mask)
        return Compound.of(outputs, inputs.action_mask, self.spec.picks, self.spec.actions)
