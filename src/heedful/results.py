"""A run and a comparison, as the Python interface hands them out."""

import logging
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple, cast

from heedful.config import parsing
from heedful.config.recipe import Recipe, checked_seed
from heedful.deployment.export import export
from heedful.deployment.policy import Policy
from heedful.env.spec import Spec
from heedful.evaluation.audit import audit
from heedful.evaluation.episodes import EpisodeSource
from heedful.evaluation.evaluation import Evaluator
from heedful.evaluation.recording import Recorder
from heedful.experiment.benefit import benefit
from heedful.experiment.build import game_of, team_of
from heedful.limits import UsageError, listed, require
from heedful.play.game import Game
from heedful.report import gif, page, rebuild, verdict
from heedful.runs import checkpoints
from heedful.runs.files import write_atomically
from heedful.runs.findings import (
    Attention,
    Audit,
    ComparisonTable,
    Evaluation,
    LogRow,
    Measures,
    Result,
    TableRow,
)
from heedful.runs.fingerprint import Fingerprint, running
from heedful.runs.folder import RunFolder
from heedful.runs.records import Record
from heedful.runs.replays import Replay
from heedful.team.network import Params
from heedful.team.step import Team
from heedful.team.types import Mode
from heedful.training.critics import initial_params
from heedful.training.stored_state import restored_params

log = logging.getLogger(__name__)


class _Loaded(NamedTuple):
    game: Game
    params: Params
    trained_steps: int
    changed_code: list[str]


@dataclass(frozen=True, repr=False)
class Run:
    """A trained team in its folder, as `train` and `load` give it."""

    #: The run's folder.
    path: Path
    #: Its world, method, seed and settings.
    recipe: Recipe

    def __repr__(self) -> str:
        return f"<Run of {self.recipe.method} on {self.recipe.world} in {self.path}>"

    @property
    def settings(self) -> dict[str, Any]:
        """Every setting by its key, such as "train.steps", with the world, method and seed."""
        return self.recipe.flat()

    @property
    def result(self) -> Result | None:
        """What `heedful train --json` prints, or None if training has not finished."""
        result = RunFolder(self.path).result()
        return None if result is None else {**result, "run": str(self.path)}

    @property
    def log(self) -> list[LogRow]:
        """The rows of the training log, oldest first."""
        return RunFolder(self.path).log()

    def evaluate(
        self,
        episodes: int | None = None,
        settings: Mapping[str, Any] | None = None,
        seed: int | None = None,
    ) -> Evaluation:
        """Play new episodes with the trained team, perhaps in another world or on another link.

        Args:
            episodes: How many. The default is the run's `train.eval_episodes`.
            settings: Changes to `world.*`, `channel.*` or `train.greedy`.
            seed: Decides the episodes. The default is the run's.

        Returns:
            What `heedful eval --json` prints. If the user's own code has changed since training,
            `code_differs` lists where.
        """
        recipe = self._changed(settings, episodes, seed)
        train = recipe.settings.train
        with self._playing(recipe) as (game, params, _, changed):
            result = Evaluator(game, train.greedy)(params, train.eval_episodes, recipe.seed)
        return {**result, "code_differs": changed} if changed else result

    def audit(
        self,
        silent: Sequence["Run | str | Path"] = (),
        episodes: int | None = None,
        seed: int | None = None,
    ) -> Audit:
        """Find out whether the team's messages matter, and whose. The run keeps the answer.

        Args:
            silent: Runs of `il` to compare with. Inside a comparison, they are found.
            episodes: How many to play. The default is 128, or fewer for a large team or a
                PettingZoo environment.
            seed: Decides the episodes. The default is the run's.

        Returns:
            What `heedful audit --json` prints. Its `sentences` put the figures into words.
        """
        recipe = self._changed(None, episodes, seed)
        gain = benefit(
            self.path, [run.path if isinstance(run, Run) else Path(run) for run in silent]
        )
        train = recipe.settings.train
        with self._playing(recipe) as (game, params, steps, changed):
            source = EpisodeSource(game, train.greedy)
            count = source.batch_size if episodes is None else train.eval_episodes
            untrained = initial_params(game.team, recipe.seed)
            measures = audit(source, params, untrained, count, recipe.seed, page.warm_up)
        result: Evaluation | None = self.result
        if result is None or "scores_cancel" not in result or changed:
            result = self.evaluate(count)
        found = cast(
            Audit, {key: value for key, value in measures.items() if key != "faithfulness"}
        )
        found["method"], found["trained_steps"] = recipe.method, steps
        found["code_differs"] = changed
        found["scores_cancel"] = result["scores_cancel"]
        found["attention"], found["benefit"] = _attention(result, measures), gain
        found["sentences"] = verdict.sentences(found)
        if os.access(self.path, os.W_OK):
            RunFolder(self.path).write_audit(found)
            for folder in filter(None, [self.path, RunFolder(self.path).comparison]):
                if (folder / page.FILE).exists():
                    page.write(folder)
        return found

    def replay(self, settings: Mapping[str, Any] | None = None, seed: int | None = None) -> Replay:
        """Record one episode. With no arguments, it is the one that the report shows.

        Args:
            settings: Changes to `world.*`, `channel.*` or `train.greedy`.
            seed: Decides the episode.

        Returns:
            The episode, whose `arrays` have a first axis of steps.
        """
        folder, is_own = RunFolder(self.path), not settings and seed is None
        if is_own and (stored := folder.replay()):
            return stored
        recipe = self._changed(settings, None, seed)
        with self._playing(recipe) as (game, params, steps, changed):
            source = EpisodeSource(game, recipe.settings.train.greedy)
            replay = Recorder(source)(params, recipe.seed, steps)
        if is_own and not changed and os.access(self.path, os.W_OK):
            replay.save(self.path)
        return replay

    def render(
        self,
        out: str | Path,
        settings: Mapping[str, Any] | None = None,
        seed: int | None = None,
        frames: int | None = None,
    ) -> Path:
        """Write an episode as a GIF.

        Args:
            out: A new file whose name ends in `.gif`.
            settings: Changes to `world.*`, `channel.*` or `train.greedy`.
            seed: Decides the episode. The default is the one that the report shows.
            frames: At most this many steps. The default is 500.

        Returns:
            The file.
        """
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
        """Rebuild the run's report.

        Returns:
            The file `report.html`, in the run's folder.
        """
        return rebuild.rebuild(self.path, lambda path: self)

    def _repr_html_(self) -> str:
        return page.framed(self.path)

    def policy(self, greedy: bool | None = None, seed: int = 0) -> Policy:
        """Take the team away, to act in any environment with the same agents and spaces.

        Args:
            greedy: Whether to take the likeliest action. The default is the run's `train.greedy`.
            seed: Decides the samples, and any noise or loss on the link.

        Returns:
            The team, ready for an episode to begin.
        """
        return Policy(*self._deployed(greedy), checked_seed(seed))

    def export(self, out: str | Path, greedy: bool | None = None) -> dict[str, Any]:
        """Write the ONNX models that each robot runs. It needs the `onnx` extra.

        Args:
            out: A new folder.
            greedy: Whether the models take the likeliest action. The default is the run's
                `train.greedy`.

        Returns:
            What the folder's `team.json` holds, and the folder as `out`.
        """
        require("jax2onnx", "onnx", "An export")
        return export(*self._deployed(greedy), Path(out).expanduser())

    def _deployed(self, greedy: bool | None) -> tuple[Team, Params, Mode]:
        stored, recipe = RunFolder(self.path).record(), self.recipe
        allowed = {
            kind: code for kind, code in recipe.allowed.items() if kind in ("method", "encoder")
        }
        without_world = replace(recipe, allowed=allowed)
        self._changed_code(stored, without_world)
        layout = stored.agent_layout or game_of(recipe).world.agent_layout
        with running(without_world):
            team = team_of(recipe, Spec(**stored.spec), layout)
        is_greedy = recipe.settings.train.greedy if greedy is None else greedy
        return team, self._weights(team, stored)[0], "greedy" if is_greedy else "sample"

    def _changed(
        self, settings: Mapping[str, Any] | None, episodes: int | None, seed: int | None
    ) -> Recipe:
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

    def _weights(self, team: Team, stored: Record) -> tuple[Params, int]:
        """With the steps that they were trained for."""
        params = initial_params(team, self.recipe.seed)
        if not team.method.learns:
            return params, 0
        if team.method.exchanges != stored.rounds:
            raise UsageError(
                f"This team talked in {stored.rounds} rounds, but its method's `exchanges` is now"
                f" {team.method.exchanges}."
            )
        checkpoint = checkpoints.required(RunFolder(self.path))
        result = self.result
        is_last = result is not None and result["steps"] == checkpoint.steps
        if checkpoint.steps < self.recipe.settings.train.steps and not is_last:
            log.warning("%s is unfinished: using step %s.", self.path, f"{checkpoint.steps:,}")
        return restored_params(checkpoint, params), checkpoint.steps


def _attention(result: Evaluation, measures: Measures) -> Attention | None:
    matched: Attention = result["attention"] or {"precision": None, "recall": None}
    attention: Attention = {**matched, "faithfulness": measures["faithfulness"]}
    return attention if any(value is not None for value in attention.values()) else None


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
    """Many runs and their table, as `compare` gives them."""

    #: The comparison's folder, which holds a run for each row and seed.
    path: Path
    #: What `heedful compare --json` prints.
    table: ComparisonTable

    @property
    def rows(self) -> list[TableRow]:
        """The table's rows: one for each method and choice of the varied settings."""
        return self.table["rows"]

    def _repr_html_(self) -> str:
        return page.framed(self.path)
