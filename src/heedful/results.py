"""A run and a comparison, as the Python interface hands them out."""

import logging
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

from heedful.config import parsing
from heedful.config.parsing import Flat
from heedful.config.recipe import Recipe, checked_seed
from heedful.deployment.export import export
from heedful.deployment.policy import Policy
from heedful.env.agent_layout import AgentLayout
from heedful.env.base import Spec
from heedful.evaluation.audit import audit
from heedful.evaluation.episodes import EpisodeSource
from heedful.evaluation.evaluation import Evaluator
from heedful.evaluation.recording import record
from heedful.experiment.benefit import benefit
from heedful.experiment.build import game_of, team_of
from heedful.limits import UsageError, listed, require
from heedful.play.game import Game
from heedful.report import gif, page, rebuild, verdict
from heedful.runs import checkpoints
from heedful.runs.files import write_atomically
from heedful.runs.fingerprint import Fingerprint, running
from heedful.runs.folder import RunFolder
from heedful.runs.records import Record
from heedful.runs.replays import Replay
from heedful.team.network import AgentNetwork
from heedful.team.step import Team
from heedful.team.types import Mode

log = logging.getLogger(__name__)
Place = str | Path
Given = Mapping[str, Any] | None


class _Loaded(NamedTuple):
    game: Game
    brain: AgentNetwork
    trained_steps: int
    changed_code: list[str]


@dataclass(frozen=True, repr=False)
class Run:
    """A trained team in its folder."""

    path: Path
    recipe: Recipe

    def __repr__(self) -> str:
        return f"<Run of {self.recipe.method} on {self.recipe.world} in {self.path}>"

    @property
    def settings(self) -> Flat:
        return self.recipe.flat()

    @property
    def result(self) -> dict[str, Any] | None:
        """What `heedful train --json` prints, or None if training has not finished."""
        result = RunFolder(self.path).result()
        return result and result | {"run": str(self.path)}

    @property
    def log(self) -> list[dict[str, Any]]:
        return RunFolder(self.path).log()

    def evaluate(
        self, episodes: int | None = None, settings: Given = None, seed: int | None = None
    ) -> dict[str, Any]:
        """Play new episodes, perhaps under other `world.*` or `channel.*` settings.

        If the user's own code has changed since training, `code_differs` lists where.
        """
        recipe = self._changed(settings, episodes, seed)
        train = recipe.settings.train
        with self._playing(recipe) as (game, brain, _, changed):
            result = Evaluator(game, train.greedy)(brain, train.eval_episodes, recipe.seed)
        return result | {"code_differs": changed} if changed else result

    def audit(
        self,
        silent: Sequence["Run | Place"] = (),
        episodes: int | None = None,
        seed: int | None = None,
    ) -> dict[str, Any]:
        """Do the messages matter, and whose? `silent` names `il` runs to compare with."""
        recipe = self._changed(None, episodes, seed)
        gain = benefit(
            self.path, [run.path if isinstance(run, Run) else Path(run) for run in silent]
        )
        train = recipe.settings.train
        with self._playing(recipe) as (game, brain, steps, changed):
            played = EpisodeSource(game, train.greedy)
            count = played.batch_size if episodes is None else train.eval_episodes
            found = audit(played, brain, count, recipe.seed)
        result = self.result
        if result is None or "scores_cancel" not in result or changed:
            result = self.evaluate(count)
        found |= {"method": recipe.method, "trained_steps": steps, "code_differs": changed}
        found["scores_cancel"] = result["scores_cancel"]
        attention = {"precision": None, "recall": None, "faithfulness": found.pop("faithfulness")}
        attention |= result["attention"] or {}
        has_attention = any(value is not None for value in attention.values())
        found |= {"attention": attention if has_attention else None, "benefit": gain}
        found["sentences"] = verdict.sentences(found)
        if os.access(self.path, os.W_OK):
            RunFolder(self.path).write_audit(found)
            for folder in filter(None, [self.path, RunFolder(self.path).comparison]):
                if (folder / page.FILE).exists():
                    page.write(folder)
        return found

    def replay(self, settings: Given = None, seed: int | None = None) -> Replay:
        """An episode: the one that the report shows, unless settings or a seed are given."""
        folder, is_own = RunFolder(self.path), not settings and seed is None
        if is_own and (stored := folder.replay()):
            return stored
        recipe = self._changed(settings, None, seed)
        with self._playing(recipe) as (game, brain, steps, changed):
            episodes = EpisodeSource(game, recipe.settings.train.greedy)
            replay = record(episodes, brain, recipe.seed, steps)
        if is_own and not changed and os.access(self.path, os.W_OK):
            replay.save(self.path)
        return replay

    def render(
        self, out: Place, settings: Given = None, seed: int | None = None, frames: int | None = None
    ) -> Path:
        """Write an episode as a GIF."""
        path = Path(out).expanduser()
        if path.suffix.lower() != ".gif" or path.exists():
            raise UsageError(
                f"{path} {'exists' if path.exists() else 'is no .gif'}. Choose another --out."
            )
        if frames is not None and frames < 1:
            raise UsageError(f"A GIF needs at least one frame, not {frames}.")
        content = gif.animated(self.replay(settings, seed), frames)
        path.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(path, content)
        return path

    def report(self) -> Path:
        """Rebuild `report.html`."""
        return rebuild.rebuild(self.path, lambda path: self)

    def _repr_html_(self) -> str:
        return page.framed(self.path)

    def policy(self, greedy: bool | None = None, seed: int = 0) -> Policy:
        """The team, to act with. `greedy` defaults to `train.greedy`."""
        return Policy(*self._deployed(greedy), checked_seed(seed))

    def export(self, out: Place, greedy: bool | None = None) -> dict[str, Any]:
        """Write one agent's halves of a step as ONNX models. Needs the `onnx` extra."""
        require("jax2onnx", "onnx", "An export")
        return export(*self._deployed(greedy), Path(out).expanduser())

    def _deployed(self, greedy: bool | None) -> tuple[Team, AgentNetwork, AgentLayout, Mode]:
        stored, recipe = RunFolder(self.path).record(), self.recipe
        method_alone = replace(
            recipe, allowed={k: v for k, v in recipe.allowed.items() if k == "method"}
        )
        self._changed_code(stored, method_alone)
        layout = stored.agent_layout or game_of(recipe).world.agent_layout
        with running(method_alone):
            team = team_of(recipe, Spec(**stored.spec), layout.agents)
        is_greedy = recipe.settings.train.greedy if greedy is None else greedy
        return team, self._weights(team, stored)[0], layout, "greedy" if is_greedy else "sample"

    def _changed(self, settings: Given, episodes: int | None, seed: int | None) -> Recipe:
        given = parsing.flatten(settings or {})
        for key in given:
            if not key.startswith(("world.", "channel.")) and key != "train.greedy":
                raise UsageError(
                    f"{key} is fixed by training. Set world.*, channel.* or train.greedy."
                )
        if episodes is not None:
            given["train.eval_episodes"] = episodes
        seed = self.recipe.seed if seed is None else checked_seed(seed)
        return replace(self.recipe.changed(given), seed=seed)

    @contextmanager
    def _playing(self, recipe: Recipe) -> Iterator[_Loaded]:
        stored = RunFolder(self.path).record()
        changed = self._changed_code(stored, self.recipe)
        with running(recipe):
            game = game_of(recipe, stored.agent_layout)
            with closing(game.world):
                _require_same_agents(game, stored)
                if stored.world_version != game.world.version:
                    versions = stored.world_version, game.world.version
                    log.warning("Trained on version %s of this world, not %s.", *versions)
                    changed.append("the world's version")
                yield _Loaded(game, *self._weights(game.team, stored), changed)

    def _changed_code(self, stored: Record, recipe: Recipe) -> list[str]:
        """The parts of the user's code that are not as they were in training."""
        if stored.fingerprint is None:
            return []
        changes = stored.fingerprint.changes(Fingerprint.of(recipe).completed(recipe))
        if changes:
            log.warning(
                "The code differs from what %s trained with: %s.", self.path, listed(changes)
            )
        return changes

    def _weights(self, team: Team, stored: Record) -> tuple[AgentNetwork, int]:
        """With the steps that they were trained for."""
        brain = team.build(self.recipe.seed)
        if not team.method.learns:
            return brain, 0
        if team.method.exchanges != stored.rounds:
            raise UsageError(
                f"This team talked in {stored.rounds} rounds, but its method's `exchanges` is now"
                f" {team.method.exchanges}."
            )
        checkpoint = checkpoints.required(RunFolder(self.path))
        if checkpoint.steps < self.recipe.settings.train.steps:
            log.warning("%s is unfinished: using step %s.", self.path, f"{checkpoint.steps:,}")
        return checkpoint.weights(brain), checkpoint.steps


def _require_same_agents(game: Game, stored: Record) -> None:
    """Unless the team's weights are the same for every agent, and so fit any."""
    model, names = game.team.model, game.world.agent_names
    if not game.team.method.learns or (model.shared and not model.names):
        return
    if len(names) != stored.spec["agents"]:
        raise UsageError("A team can change size only if model.shared and not model.names.")
    if stored.agent_layout and names != stored.agent_layout.agents:
        new = [name for name in names if name not in stored.agent_layout.agents]
        raise UsageError(
            f"This team has no weights for {listed(new)}. Its agents are"
            f" {listed([*stored.agent_layout.agents])}."
        )


@dataclass(frozen=True)
class Comparison:
    path: Path
    table: dict[str, Any]  # what `heedful compare --json` prints

    @property
    def rows(self) -> list[dict[str, Any]]:
        return self.table["rows"]

    def _repr_html_(self) -> str:
        return page.framed(self.path)
