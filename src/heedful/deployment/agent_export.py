"""One agent's parts of a step, as functions of named arrays, which is what an export holds."""

from dataclasses import replace
from functools import reduce
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from heedful.deployment.ranges import message_range
from heedful.env.agent_layout import LARGEST_FLOAT, Units
from heedful.layers import Vector
from heedful.methods import Heard, Inbox, Message
from heedful.team import delivery
from heedful.team.encoding import padded
from heedful.team.network import Params
from heedful.team.normalisation import row_of
from heedful.team.step import Team
from heedful.team.types import AgentState, Features, Mode, SamplingNoise, TeamInput

Named = dict[str, Array]
LARGEST_UNSCALED = 1e12  # of an observed value or an offset, so that no layer overflows
LARGEST_DRAW = 1 - 2**-24  # a draw that was rounded to 1 would sample an infinite control


class AgentExport:
    """The team's own phases, run for one agent. Each takes and gives arrays by name."""

    def __init__(self, team: Team, params: Params, mode: Mode):
        self._team, self._mode = team, mode
        self._params = params._replace(critic=None, teacher=None)
        #: Runs one agent on the weights that `_own_params` picks for it.
        self._alone = replace(
            team, members=None, model=team.model.model_copy(update={"shared": True})
        )
        self.message_range = message_range(team, params, mode)
        leaves, self._state_structure = jax.tree.flatten(team.blank(1))
        self._blank = [np.asarray(leaf) for leaf in leaves]

    def examples(self) -> dict[str, np.ndarray]:
        """Give every input as it is when an episode begins. All that an agent keeps is 0 then."""
        team, spec, places = self._team, self._team.spec, self._team.sizes.senders
        shapes: dict[str, Any] = {
            "observation": ((spec.observation_size,), np.float32),
            "memory": ((1 + sum(leaf.size for leaf in self._blank),), np.float32),
            "signal": ((), bool),
            "messages": ((places, max(team.payload_size, 1)), np.float32),
            "arrived": ((places,), bool),
            "linked": ((places,), bool),
            "action_mask": (team.layout.unpadded.shape[1:], bool),
            "draws": ((spec.draws + 1,), np.float32),
            "agent": ((), np.int32),
        }
        if team.layout.list_length is not None:
            shapes["senders"] = (places,), np.int32
        if team.method.needs_offsets:
            shapes["offsets"] = (places, team.sizes.offset), np.float32
        inputs = {name: np.zeros(*shape) for name, shape in shapes.items()}
        spoken = jax.eval_shape(self.speak, inputs)
        return inputs | {"thought": np.zeros(spoken["next_thought"].shape, np.float32)}

    def speak(self, given: Named) -> Named:
        """Encode the observation, and make the first round's message."""
        team, (params, state, inputs) = self._alone, self._unpacked(given)
        groups = range(len(team.encoding.spaces))
        each = [self._encoded(group, params, given["observation"]) for group in groups]
        features = _chosen(jnp.asarray(team.encoding.group_of)[given["agent"]], each)
        features = team.recollect(params, state, jax.tree.map(lambda x: x[None], features))
        return self._spoken(
            features, team.speak(params, state, features, inputs, 0, None, self._mode), 0
        )

    def relay(self, given: Named) -> Named:
        """Listen, and speak again: for each round after the first."""
        (params, state, inputs), each = self._unpacked(given), []
        for round_ in range(1, self._team.method.exchanges):
            features, _ = self._listened(params, given, round_ - 1)
            message = self._alone.speak(params, state, features, inputs, round_, None, self._mode)
            each.append(self._spoken(features, message, round_))
        return _chosen(given["thought"][-1], each)

    def act(self, given: Named) -> Named:
        """Listen, remember and decide."""
        team, layout, agent = self._alone, self._team.layout, given["agent"]
        params, state, inputs = self._unpacked(given)
        legal = given["action_mask"] & jnp.asarray(layout.unpadded)[agent]
        inputs = inputs._replace(action_mask=layout.or_any(legal, agent, jnp)[None])
        draws = given["draws"].clip(0, LARGEST_DRAW)[None]
        noise = SamplingNoise(draws[:, :-1], draws[:, -1:], None)
        features, heard = self._listened(params, given, team.method.exchanges - 1)
        state, _, output = team.conclude(params, state, features, heard, inputs, noise, self._mode)
        units = Units._make(jnp.asarray(by_agent, float)[agent] for by_agent in layout.units)
        pairs = zip(jax.tree.leaves(state), self._blank, strict=True)
        kept = [leaf.astype(float).ravel() - blank.ravel().astype("f") for leaf, blank in pairs]
        action = units.convert(output.decision.action.reshape(-1).astype(float), jnp)
        return {
            "action": action if team.spec.controls else action.astype(int),
            "policy": output.policy.parameters[0],
            # A spare value keeps it from being empty. A constant would make onnxruntime warn.
            "next_memory": jnp.concatenate([*kept, 0 * given["memory"][-1:]]),
        }

    def _own_params(self, agent: Array) -> Params:
        """The agent's own, as those of a team of one."""
        team, params = self._team, jax.tree.map(jnp.asarray, self._params)
        if team.has_weights_by_side:
            side = jnp.asarray(team.sides.argmax(0), int)[agent]
            params = jax.tree.map(lambda leaf: leaf[side], params)
        elif not team.model.shared:
            params = jax.tree.map(lambda leaf: leaf[agent], params)
        by_name = params.network.trunk.names, params.normalisers
        names, normalisers = jax.tree.map(lambda rows: row_of(rows, agent)[None], by_name)
        if names is not None:
            params = eqx.tree_at(lambda params: params.network.trunk.names, params, names)
        return params._replace(normalisers=normalisers)

    def _unpacked(self, given: Named) -> tuple[Params, AgentState, TeamInput]:
        agent, parts = given["agent"], _cut(given["memory"], [leaf.size for leaf in self._blank])
        leaves = [
            (part.reshape(blank.shape) + blank.astype("f")).astype(blank.dtype)
            for part, blank in zip(parts, self._blank, strict=True)
        ]
        inputs = TeamInput(
            observation=jnp.zeros((1, 1)),
            # To a team of one, being absent and being outside the talk are the same.
            alive=jnp.asarray(self._team.is_member)[agent][None],
            fresh=jnp.zeros(1, bool),
            signals=given["signal"][None],
            agents=agent[None],
        )
        return self._own_params(agent), jax.tree.unflatten(self._state_structure, leaves), inputs

    def _encoded(self, group: int, params: Params, observation: Vector) -> Features:
        """A value that is not finite becomes its mean in training or, with no scaling, 0."""
        usual: Any = 0
        if params.normalisers:
            pairs = zip(self._team.encoding.parts, params.normalisers, strict=True)
            means = [
                part.to_values(it.moments.mean[0]) for part, it in pairs if part.group == group
            ]
            usual = padded(jnp.concatenate([jnp.zeros(0), *means]), len(observation))
        held = (
            observation
            if params.normalisers
            else observation.clip(-LARGEST_UNSCALED, LARGEST_UNSCALED)
        )
        sound = jnp.where(_is_finite(observation), held, usual)
        return self._alone.encode_one(group, params, sound, jnp.int32(0), None)._replace(
            observation=None
        )

    def _spoken(self, features: Features, message: Message, round_: int) -> Named:
        payload, sent = message.payload[0], message.sent
        parts = [features.thought[0], features.attributes[0], payload, sent.astype(float)]
        if self._team.method.exchanges > 2:  # so that the one relay knows which round it is in
            parts.append(jnp.full(1, float(round_)))
        return {
            # The link's other impairments are the real radio's to make.
            "message": delivery.rounded(self._team, payload) if payload.size else jnp.zeros(1),
            "sent": sent[0],
            "next_thought": jnp.concatenate([part for part in parts if part.size]),
        } | ({} if message.to is None else {"to": message.to[0] & sent})

    def _listened(self, params: Params, given: Named, round_: int) -> tuple[Features, Heard]:
        team = self._team
        sizes = [team.model.width, team.encoding.attributes, team.payload_size, 1]
        thought, attributes, payload, sent = (part[None] for part in _cut(given["thought"], sizes))
        inbox = jax.tree.map(lambda x: x[None], self._inbox(given, payload[0], sent[0] != 0))
        return self._alone.listen(params, Features(thought, attributes), inbox, round_)

    def _inbox(self, given: Named, own: Vector, has_sent: Array) -> Inbox:
        """What the radio gave, less what training's link would never have delivered."""
        team, agent, messages = self._team, given["agent"], given["messages"]
        everyone = jnp.arange(team.spec.agents)
        senders, is_member = given.get("senders", everyone), jnp.asarray(team.is_member)
        is_known = ((senders[:, None] == everyone[None]) & is_member[None]).any(1)
        is_sound = _is_finite(messages).all(1)
        if (offsets := given.get("offsets")) is not None:
            is_sound &= _is_finite(offsets).all(1)
        # A lost message takes its link with it, as under `channel.drop`.
        links = (given["linked"] | given["arrived"]) & (is_sound | ~given["arrived"])
        links &= is_known & is_member[agent] & (senders != agent)
        arrived = given["arrived"] & links
        low, high = self.message_range.astype(np.float32)[:, None]
        payloads = jnp.where(arrived[:, None], messages[:, : team.payload_size].clip(low, high), 0)
        if "senders" not in given:  # as in training, where all share one inbox
            payloads = jnp.where(((senders == agent) & has_sent)[:, None], own[None], payloads)
        if offsets is not None:
            offsets = jnp.where(
                arrived[:, None], offsets.clip(-LARGEST_UNSCALED, LARGEST_UNSCALED), 0
            )
        return Inbox(payloads, arrived, links, own, jnp.where(arrived, senders, -1), offsets, None)  # type: ignore[arg-type]


def _chosen(index: Array, options: list[Any]) -> Any:
    """One of some trees. A model has no branches, so all are computed."""

    def take(chosen: Any, option: tuple[int, Any]) -> Any:
        return jax.tree.map(
            lambda old, new: jnp.where(index == option[0], new, old), chosen, option[1]
        )

    return reduce(take, list(enumerate(options))[1:], options[0])


def _is_finite(values: Array) -> Array:
    return jnp.abs(values) <= LARGEST_FLOAT  # ONNX has no one operation for it


def _cut(vector: Array, sizes: list[int]) -> list[Array]:
    ends = np.cumsum(sizes, dtype=int)
    return [vector[end - size : end] for size, end in zip(sizes, ends, strict=True)]
