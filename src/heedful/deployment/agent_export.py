"""One agent's halves of a step, as functions of named arrays, which is what an export holds."""

from dataclasses import replace

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from heedful.deployment.ranges import message_range
from heedful.env.agent_layout import LARGEST_FLOAT, AgentLayout, Units
from heedful.methods import Heard, Message
from heedful.team.channels import Packets
from heedful.team.network import AgentNetwork, Features
from heedful.team.normalisation import row_of
from heedful.team.step import Team
from heedful.team.types import AgentState, Mode, SamplingNoise, TeamInput

Named = dict[str, Array]
LARGEST_UNSCALED = 1e12  # of an observed value, so that no layer overflows
LARGEST_DRAW = 1 - 2**-24  # a draw that was rounded to 1 would sample an infinite control


class AgentExport:
    """The team's own phases, run for one agent. Each takes and gives arrays by name."""

    def __init__(self, team: Team, brain: AgentNetwork, layout: AgentLayout, mode: Mode):
        self._team, self._brain, self._layout, self._mode = team, brain, layout, mode
        #: Runs one agent on the weights that `_weights` picks for it.
        self._alone = replace(
            team, members=None, model=team.model.model_copy(update={"shared": True})
        )
        self.message_range = message_range(team, brain, mode)
        leaves, self._mind_shape = jax.tree.flatten(team.blank(1))
        self._blank = [np.asarray(leaf) for leaf in leaves]

    def examples(self) -> dict[str, np.ndarray]:
        """Every input, as it is at the start of an episode. All that an agent keeps is 0 then."""
        team, spec = self._team, self._team.spec
        shapes = {
            "observation": ((spec.observation_size,), np.float32),
            "memory": ((1 + sum(leaf.size for leaf in self._blank),), np.float32),
            "signal": ((), bool),
            "messages": ((spec.agents, max(team.widths[0], 1)), np.float32),
            "arrived": ((spec.agents,), bool),
            "linked": ((spec.agents,), bool),
            "action_mask": (self._layout.unpadded.shape[1:], bool),
            "draws": ((spec.draws + 1,), np.float32),
            "agent": ((), np.int32),
        }
        inputs = {name: np.zeros(*shape) for name, shape in shapes.items()}
        spoken = jax.eval_shape(self.speak, inputs)
        return inputs | {"thought": np.zeros(spoken["next_thought"].shape, np.float32)}

    def speak(self, given: Named) -> Named:
        """Perceive, and make the first round's message."""
        team, (brain, mind, view) = self._alone, self._unpacked(given)
        view = view._replace(observation=_sound(given["observation"], brain)[None])
        features = team.recollect(brain, mind, team.perceive(brain, view))
        message = team.speak(brain, mind, features, view, 0, None, self._mode)
        return self._spoken(features, message)

    def relay(self, given: Named) -> Named:
        """Listen, and speak again: for each round after the first."""
        brain, mind, view = self._unpacked(given)
        features, _ = self._listened(brain, given)
        message = self._alone.speak(brain, mind, features, view, 1, None, self._mode)
        return self._spoken(features, message)

    def act(self, given: Named) -> Named:
        """Listen, remember and decide."""
        layout, agent = self._layout, given["agent"]
        brain, mind, view = self._unpacked(given)
        legal = given["action_mask"] & jnp.asarray(layout.unpadded)[agent]
        view = view._replace(action_mask=layout.or_any(legal, agent, jnp)[None])
        draws = given["draws"].clip(0, LARGEST_DRAW)[None]
        luck = SamplingNoise(draws[:, :-1], draws[:, -1:], None)
        features, heard = self._listened(brain, given)
        mind, outcome = self._alone.conclude(brain, mind, features, heard, view, luck, self._mode)
        units = Units._make(jnp.asarray(table, float)[agent] for table in layout.units)
        pairs = zip(jax.tree.leaves(mind), self._blank, strict=True)
        kept = [leaf.astype(float).ravel() - blank.ravel().astype("f") for leaf, blank in pairs]
        action = units.convert(outcome.decision.action.reshape(-1).astype(float), jnp)
        return {
            "action": action if self._team.spec.controls else action.astype(int),
            "policy": outcome.policy.outline[0],
            # A spare value keeps it from being empty. A constant would make onnxruntime warn.
            "next_memory": jnp.concatenate([*kept, 0 * given["memory"][-1:]]),
        }

    def _weights(self, agent: Array) -> AgentNetwork:
        """The agent's own, as those of a team of one."""
        team, brain = self._team, jax.tree.map(jnp.asarray, self._brain)
        if team.has_weights_by_side:
            side = jnp.asarray(team.sides.argmax(0), int)[agent]
            brain = jax.tree.map(lambda leaf: leaf[side], brain)
        elif not team.model.shared:
            brain = jax.tree.map(lambda leaf: leaf[agent], brain)
        return eqx.tree_at(_by_name, brain, replace_fn=lambda table: row_of(table, agent)[None])

    def _unpacked(self, given: Named) -> tuple[AgentNetwork, AgentState, TeamInput]:
        parts = _cut(given["memory"], [leaf.size for leaf in self._blank])
        leaves = [
            (part.reshape(blank.shape) + blank.astype("f")).astype(blank.dtype)
            for part, blank in zip(parts, self._blank, strict=True)
        ]
        # To a team of one, being absent and being outside the talk are the same.
        talks = jnp.asarray(self._team.is_member)[given["agent"]][None]
        view = TeamInput(
            jnp.zeros((1, 1)), talks, jnp.zeros(1, bool), signals=given["signal"][None]
        )
        return self._weights(given["agent"]), jax.tree.unflatten(self._mind_shape, leaves), view

    def _spoken(self, features: Features, message: Message) -> Named:
        payload, sent = message.payload[0], message.sent
        parts = [features.thought[0], features.attributes[0], payload, sent.astype(float)]
        return {
            # The link's other faults are the real radio's to make.
            "message": self._team.rounded(payload) if payload.size else jnp.zeros(1),
            "sent": sent[0],
            "next_thought": jnp.concatenate([part for part in parts if part.size]),
        }

    def _listened(self, brain: AgentNetwork, given: Named) -> tuple[Features, Heard]:
        team, width = self._team, self._team.widths[0]
        sizes = [team.model.width, len(given["thought"]) - team.model.width - width - 1, width, 1]
        thought, attributes, payload, sent = (part[None] for part in _cut(given["thought"], sizes))
        features, own = Features(thought, attributes, None), Message(payload, sent[0] != 0)
        return self._alone.listen(brain, features, own, self._packets(given, own), reaches_all=True)

    def _packets(self, given: Named, own: Message) -> Packets:
        """What the radio gave, less what training's link would never have delivered."""
        team, agent, messages = self._team, given["agent"], given["messages"]
        is_own, is_member = jnp.arange(team.spec.agents) == agent, jnp.asarray(team.is_member)
        is_corrupt = given["arrived"] & ~_is_finite(messages).all(1)
        # A lost message takes its link with it, as under `channel.drop`.
        links = (given["linked"] | given["arrived"]) & ~is_corrupt & ~is_own
        links &= is_member & is_member[agent]
        arrived = given["arrived"] & links
        low, high = self.message_range.astype(np.float32)[:, None]
        payloads = jnp.where(arrived[:, None], messages[:, : team.widths[0]].clip(low, high), 0)
        payloads = jnp.where(is_own[:, None], own.payload, payloads)
        return Packets(Message(payloads, arrived | is_own & own.sent), links[None])


def _by_name(brain: AgentNetwork) -> list[Array]:
    """The tables that have a row for each agent."""
    return jax.tree.leaves([brain.names, brain.scaling, brain.critic and brain.critic.names])


def _sound(observation: Array, brain: AgentNetwork) -> Array:
    """A value that is not finite becomes its mean in training or, with no scaling, 0."""
    is_finite = _is_finite(observation)
    if brain.scaling is None:
        return jnp.where(is_finite, observation.clip(-LARGEST_UNSCALED, LARGEST_UNSCALED), 0)
    return jnp.where(is_finite, observation, brain.scaling.scale.mean[0])


def _is_finite(values: Array) -> Array:
    return jnp.abs(values) <= LARGEST_FLOAT  # ONNX has no one operation for it


def _cut(vector: Array, sizes: list[int]) -> list[Array]:
    ends = np.cumsum(sizes, dtype=int)
    return [vector[end - size : end] for size, end in zip(sizes, ends, strict=True)]
