"""A run that is ready to train: all that a process needs, on this machine or another."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from heedful.config.recipe import Recipe
from heedful.env.agent_layout import AgentLayout
from heedful.experiment.build import method_of
from heedful.runs import checkpoints
from heedful.runs.checkpoints import Checkpoint
from heedful.runs.fingerprint import Fingerprint, libraries
from heedful.runs.folder import RunFolder


class Parent(NamedTuple):
    """The run of `train.start_from`."""

    checkpoint: Checkpoint
    agent_layout: AgentLayout | None
    steps: int | None  # with those of its own parents, if they are known

    @classmethod
    def of(cls, recipe: Recipe) -> Parent | None:
        """Read a recipe's parent. None if it has none, or if it is gone, as it may be later."""
        folder = parent_folder(recipe)
        checkpoint = checkpoints.newest(folder.checkpoints) if folder else None
        if folder is None or checkpoint is None:
            return None
        record = folder.record()
        steps = None if record.earlier_steps is None else record.earlier_steps + checkpoint.steps
        return cls(checkpoint, record.agent_layout, steps)


@dataclass(frozen=True)
class Job:
    """One run to train, and the folder that it goes in."""

    recipe: Recipe
    out: Path
    fingerprint: Fingerprint = field(default_factory=lambda: Fingerprint(libraries=libraries()))
    parent: Parent | None = None
    tensorboard: bool = False
    replay: bool = True
    #: From `sources_of`, for a worker to check that it reads the same code.
    sources: dict[str, str] = field(default_factory=dict)

    @property
    def like(self) -> AgentLayout | None:
        """The order of agents and the origins that its weights are used to, if it has any."""
        if RunFolder(self.out).has_record:
            return RunFolder(self.out).record().agent_layout
        return self.parent.agent_layout if self.parent else None


def require_parent(recipe: Recipe) -> None:
    """Say why `train.start_from` gives no checkpoint, for a run that has none of its own."""
    if folder := parent_folder(recipe):
        folder.record()
        checkpoints.required(folder)


def parent_folder(recipe: Recipe) -> RunFolder | None:
    """Find the run that a recipe starts from, if it has weights to start."""
    origin = recipe.settings.train.start_from
    if origin is None or not method_of(recipe).learns:
        return None
    return RunFolder(Path(origin).expanduser())
