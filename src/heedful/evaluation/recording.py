"""Records an episode for a replay: its scenes, its talk, and what each message changed."""

import io
import logging
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array
from PIL import Image

from heedful.evaluation.episodes import EpisodeSource, PlayedStep, Player
from heedful.limits import TrainingError, UsageError
from heedful.methods import Message
from heedful.runs.replays import Replay
from heedful.scene import Shapes
from heedful.team.counterfactual import on_each_edge
from heedful.team.network import AgentNetwork
from heedful.team.types import TeamInput

log = logging.getLogger(__name__)
MOST_STEPS, FEWEST_STEPS = 500, 10
MOST_EDGES = 500_000  # over all steps
LARGEST_PROBED_TEAM = 64  # since muting each sender in turn takes agents cubed
MOST_VALUES_SHOWN = 256
PICTURE_SIDE, MOST_PICTURE_BYTES = 360, 1_000_000


def record(episodes: EpisodeSource, brain: AgentNetwork, seed: int, trained_steps: int) -> Replay:
    """The first of the seed's evaluation episodes, so the same for every method."""
    try:
        return _record(episodes, brain, seed, trained_steps, rendering=True)
    except (TrainingError, UsageError) as error:  # a broken renderer must not cost the report
        log.warning("The replay has no frames, because rendering failed. %s", error)
        episodes.game.world.close()
        return _record(episodes, brain, seed, trained_steps, rendering=False)


def _record(
    episodes: EpisodeSource, brain: AgentNetwork, seed: int, trained_steps: int, rendering: bool
) -> Replay:
    camera, spec = _Camera(episodes), episodes.game.team.spec
    player = Player(episodes, camera.frame, size=1, rendering=rendering)
    most = min(max(MOST_EDGES // spec.agents**2, FEWEST_STEPS), MOST_STEPS)
    position, frames, pictures = next(player.positions(seed, 1)), list[Any](), list[bytes]()
    brain = jax.device_put(brain)
    while (
        position.running[0]
        and len(frames) < most
        and sum(len(picture) for picture in pictures) < MOST_PICTURE_BYTES
    ):
        if rendering and player.pool and (picture := player.pool.picture()) is not None:
            pictures.append(_compressed(picture))
        position, frame = player.step(brain, position)
        frames.append(frame)
    arrays = jax.tree.map(lambda *each: np.concatenate(each), *frames)
    layout = episodes.game.world.agent_layout
    if layout.origins and "observation" in arrays:  # in float64, which the origins need
        origin = layout.origin[:, :MOST_VALUES_SHOWN]
        is_here = arrays["alive"][..., None]
        arrays["observation"] = np.where(is_here, arrays["observation"] + origin, 0)
    if pictures:
        arrays["pictures"] = np.frombuffer(b"".join(pictures), np.uint8)
        arrays["picture_ends"] = np.cumsum([*map(len, pictures)])
    about = camera.about | {"trained_steps": trained_steps, "is_whole": not position.running[0]}
    return Replay(about, arrays)


class _Camera:
    def __init__(self, episodes: EpisodeSource):
        self._episodes, self._game, self._team = episodes, episodes.game, episodes.game.team
        self.about: dict[str, Any] = {}  # what is the same on every step, filled in by tracing

    def frame(self, brain: AgentNetwork, moment: PlayedStep) -> dict[str, Array]:
        game, spec, outcome, now = self._game, self._team.spec, moment.outcome, moment.before.now
        scene = game.world.scene(moment.before.state, now)
        layers = [*scene.things, scene.agents._replace(shown=now.alive & scene.agents.shown)]
        self.about = {
            "agents": game.world.agent_layout.agents,
            "width": float(scene.width),
            "height": float(scene.height),
            "layers": [_unchanging(layer) for layer in layers],
            "outline": _outline_names(spec, scene.actions),
            "names_actions": bool(scene.actions),
        }
        arrays = {f"layer.{index}": _geometry(layer) for index, layer in enumerate(layers)} | {
            "score": moment.after.totals["score"],
            "alive": now.alive,
            "action": game.world.in_units(outcome.decision.action).reshape(spec.agents, -1),
            "policy": outcome.policy.outline,
        }
        if all(layer.seen_by is None for layer in layers):
            arrays["observation"] = now.observation[:, :MOST_VALUES_SHOWN]
        return arrays | (self._talk(brain, moment) if self._team.widths[0] else {})

    def _talk(self, brain: AgentNetwork, moment: PlayedStep) -> dict[str, Array]:
        team, outcome, play = self._team, moment.outcome, moment.before
        said, arrays = outcome.packets.message, {"arrived": outcome.packets.arrived.any(0)}
        if outcome.heard.attention is not None:
            arrays["attention"] = outcome.heard.attention[-1]
        if (target := self._game.target(play.now, moment.after.now)) is not None:
            arrays["target"] = target & outcome.packets.links[-1]
        if team.method.discrete_bits is not None:
            arrays["raised"] = said.sent[0] & (said.payload[0] > 0.5).any(-1)
        if team.method.samples_words:
            arrays["word"] = said.payload[0].argmax(-1)
        if team.spec.agents <= LARGEST_PROBED_TEAM:
            view, mode = TeamInput.of(play.now), self._episodes.mode
            step = partial(team.step, brain, play.carry, view, moment.key, mode)
            step = partial(step, features=team.perceive(brain, view))
            silence = Message(jnp.zeros_like(said.payload)[None], jnp.zeros_like(said.sent)[None])
            muted = on_each_edge(team, step, silence, lambda outcome: outcome.policy)
            muted = jax.tree.map(lambda x: x[:, 0], muted)  # [sender, receiver]
            nats = jnp.maximum(jax.vmap(outcome.policy.kl)(muted).T, 0) * arrays["arrived"]
            without = muted.outline[nats.argmax(1), jnp.arange(len(nats))]
            arrays |= {"influence": nats, "without": without}
        return arrays


def _unchanging(layer: Shapes) -> dict[str, Any]:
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
