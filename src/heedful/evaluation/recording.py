"""Records an episode for a replay: its scenes, its talk, and what each message changed."""

import io
import logging
from concurrent.futures import Future
from contextlib import suppress
from functools import cached_property, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array
from PIL import Image

from heedful.evaluation.audit_player import SMALL_TEAM
from heedful.evaluation.episodes import EpisodeSource, Player
from heedful.limits import TrainingError, UsageError
from heedful.methods import Message
from heedful.methods.base import samples_words
from heedful.play.stepper import PlayedStep
from heedful.runs.findings import ReplayAbout, ReplayLayer
from heedful.runs.replays import Replay
from heedful.scene import Shapes
from heedful.team.counterfactual import on_each_link
from heedful.team.network import Params

log = logging.getLogger(__name__)
MOST_STEPS, FEWEST_STEPS = 500, 10
MOST_LINKS = 500_000  # over all steps
LARGEST_PROBED_TEAM = 64  # since muting each sender in turn takes agents cubed
MOST_VALUES_SHOWN = 256
PICTURE_SIDE, MOST_PICTURE_BYTES = 360, 1_000_000


class Recorder:
    """Records replays of any weights in one game. It compiles once, however often it is called."""

    def __init__(self, source: EpisodeSource, renders: bool = True):
        self._source, self._camera, self._renders = source, _Camera(source), renders

    @cached_property
    def _player(self) -> Player:
        is_brief = self._source.game.team.spec.agents <= SMALL_TEAM
        return Player(self._source, self._camera.frame, 1, self._renders, is_brief=is_brief)

    def compile_ahead(self, params: Params) -> list[Future[Any]]:
        """Begin to compile in the background, for a world in JAX."""
        if self._source.game.world.in_jax:
            with suppress(UsageError):  # a broken scene must not stop a training
                return self._player.compile_ahead(params)
        return []

    def __call__(self, params: Params, seed: int, trained_steps: int) -> Replay:
        """Record the first of the seed's evaluation episodes, which is the same for any method."""
        try:
            return self._record(params, seed, trained_steps)
        except (TrainingError, UsageError) as error:  # a broken renderer must not cost the report
            log.warning("The replay has no frames, because rendering failed. %s", error)
            self._source.game.world.close()
            return Recorder(self._source, renders=False)._record(params, seed, trained_steps)

    def _record(self, params: Params, seed: int, trained_steps: int) -> Replay:
        player, game = self._player, self._source.game
        most = min(max(MOST_LINKS // game.team.spec.agents**2, FEWEST_STEPS), MOST_STEPS)
        batch, frames, pictures = next(player.batches(seed, 1)), list[Any](), list[bytes]()
        params = jax.device_put(params)
        while (
            batch.running[0]
            and len(frames) < most
            and sum(len(picture) for picture in pictures) < MOST_PICTURE_BYTES
        ):
            if self._renders and (picture := player.envs.picture()) is not None:
                pictures.append(_compressed(picture))
            batch, frame = player.step(params, batch)
            frames.append(frame)
        arrays = jax.tree.map(lambda *each: np.concatenate(each), *frames)
        layout = game.world.agent_layout
        if layout.origins and "observation" in arrays:  # in float64, which the origins need
            origin = layout.origin[:, :MOST_VALUES_SHOWN]
            is_here = arrays["alive"][..., None]
            arrays["observation"] = np.where(is_here, arrays["observation"] + origin, 0)
        if pictures:
            arrays["pictures"] = np.frombuffer(b"".join(pictures), np.uint8)
            arrays["picture_ends"] = np.cumsum([*map(len, pictures)])
        about = self._camera.about.copy()
        about["trained_steps"], about["is_whole"] = trained_steps, not batch.running[0]
        return Replay(about, arrays)


class _Camera:
    def __init__(self, source: EpisodeSource):
        self._source, self._game, self._team = source, source.game, source.game.team
        self.about: ReplayAbout  # what is the same on every step, filled in by tracing

    def frame(self, params: Params, played: PlayedStep) -> dict[str, Array]:
        """Give one step's arrays, by their names in a replay."""
        game, spec, output, now = self._game, self._team.spec, played.output, played.before.now
        scene = game.world.scene(played.before.env_state, now)
        layers = [*scene.things, scene.agents._replace(shown=now.alive & scene.agents.shown)]
        self.about = {
            "agents": game.world.agent_layout.agents,
            "width": float(scene.width),
            "height": float(scene.height),
            "layers": [_unchanging(layer) for layer in layers],
            "outline": _outline_names(spec, scene.actions),
            "names_actions": bool(scene.actions),
            "trained_steps": 0,
            "is_whole": False,
        }
        arrays = {f"layer.{index}": _geometry(layer) for index, layer in enumerate(layers)} | {
            "score": played.after.totals["score"],
            "alive": now.alive,
            "action": game.world.in_units(output.decision.action).reshape(spec.agents, -1),
            "policy": output.policy.parameters,
        }
        if all(layer.seen_by is None for layer in layers):
            arrays["observation"] = now.observation[:, :MOST_VALUES_SHOWN]
        return arrays | (self._talk(params, played) if self._team.payload_size else {})

    def _talk(self, params: Params, played: PlayedStep) -> dict[str, Array]:
        team, talk, senders = self._team, played.output.talk, played.output.senders
        said, by_link = talk.packets.message, {"arrived": talk.arrived.any(0)}
        if talk.heard.attention is not None:
            by_link["attention"] = talk.heard.attention[-1]
        if (target := self._game.target(played.before.now, played.after.now, senders)) is not None:
            by_link["target"] = target & talk.packets.links[-1]
        arrays = {}
        if team.method.discrete_bits is not None:
            arrays["raised"] = said.sent[0] & (said.payload[0] > 0.5).any(-1)
        if samples_words(team.method):
            arrays["word"] = said.payload[0].argmax(-1)
        if team.spec.agents * team.sizes.senders**2 <= LARGEST_PROBED_TEAM**3:
            muted = self._muted(params, played)
            nats = jnp.maximum(jax.vmap(played.output.policy.kl)(muted).T, 0) * by_link["arrived"]
            by_link["influence"] = nats
            arrays["without"] = muted.parameters[nats.argmax(1), jnp.arange(len(nats))]
        return arrays | {name: senders.as_matrix(values) for name, values in by_link.items()}

    def _muted(self, params: Params, played: PlayedStep) -> Any:
        """Each receiver's policy without each message in turn, as [places, receivers]."""
        team, before, mode = self._team, played.before, self._source.mode
        inputs, said = team.inputs(before.now), played.output.talk.packets.message
        features = team.encode(params, inputs, played.key, mode)
        step = partial(
            team.step, params, before.team_state, inputs, played.key, mode, features=features
        )
        silence = Message(jnp.zeros_like(said.payload)[None], jnp.zeros_like(said.sent)[None])
        muted = on_each_link(team, step, silence, lambda output: output.policy)
        return jax.tree.map(lambda x: x[:, 0], muted)


def _unchanging(layer: Shapes) -> ReplayLayer:
    seen_by = None if layer.seen_by is None else np.asarray(layer.seen_by).tolist()
    return {"name": layer.name, "form": layer.form, "colour": layer.colour, "seen_by": seen_by}


def _geometry(layer: Shapes) -> Array:
    """Each thing's coordinates and then its size, or zeros if it is not shown."""
    at = jnp.asarray(layer.at, float)
    size, shown = (jnp.broadcast_to(x, len(at))[:, None] for x in (layer.size, layer.shown))
    return jnp.where(shown, jnp.concatenate([at, size], axis=1), 0)


def _outline_names(spec: Any, actions: tuple[str, ...]) -> list[str]:
    options = actions or [str(option) for option in range(spec.actions)]
    prefixes = [""] if spec.picks == 1 else [f"pick {pick}: " for pick in range(spec.picks)]
    picks = [prefix + option for prefix in prefixes for option in options]
    return picks + [f"control {index}" for index in range(spec.controls)]


def _compressed(picture: np.ndarray) -> bytes:
    image, file = Image.fromarray(np.uint8(picture)).convert("RGB"), io.BytesIO()
    image.thumbnail((PICTURE_SIDE, PICTURE_SIDE))
    image.save(file, "WEBP", quality=60, method=0)
    return file.getvalue()
