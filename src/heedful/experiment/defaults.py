"""Settles the settings that a user did not give: by the device, the world, and a parent run."""

import logging
from pathlib import Path

from heedful.config.literals import Null
from heedful.config.parsing import Flat
from heedful.config.recipe import Recipe
from heedful.config.registry import BUILT_IN
from heedful.config.settings import TrainSettings
from heedful.env.targets import JOINT_REWARD
from heedful.experiment.build import Worlds, team_of
from heedful.experiment.memory import bytes_needed
from heedful.runs.folder import RunFolder
from heedful.team.parts import default_encoder
from heedful.team.step import Team
from heedful.xla.options import device

log = logging.getLogger(__name__)
#: The same on every machine, so that the same command always means the same run.
DEFAULT_BYTES = 3 * 2**30
#: In a batch. More only fall out of a CPU's caches, and leave fewer updates.
DEFAULT_AGENT_STEPS, SHORTEST_SIDE = 128 * 32 * 5, 16
LARGE_TEAM = 20


def resolved(
    recipe: Recipe,
    preset: str | None,
    given: Flat,
    hardware: str | None = None,
    worlds: Worlds | None = None,
) -> Recipe:
    """Give a recipe the defaults that suit its device, its kind of world and its size.

    `hardware` is what `xla.options.device` says where the run will train. By default that is here.
    """
    hardware, inherited = hardware or device(), _inherited(recipe, given)
    world = (worlds or Worlds()).of(recipe.resolved(preset, given, inherited=inherited))
    size = "large" if world.spec.agents > LARGE_TEAM else "small"
    layout = world.declared_layout
    encoder = default_encoder([role.observation for role in layout.roles])
    facts = {"device": hardware, "kind": world.kind, "size": size, "pictures": encoder == "conv"}
    recipe = recipe.resolved(preset, given, facts, inherited)
    if recipe.settings.model.encoder is None:
        recipe = recipe.changed({"model.encoder": encoder}, is_chosen=False)
    team = team_of(recipe, world.spec, layout)
    # A message must arrive within its rollout, or its speaker learns nothing.
    shortest = 2 * team.lag if team.payload_size else 1
    if "train.rollout" not in given and recipe.settings.train.rollout < shortest:
        recipe = recipe.changed({"train.rollout": shortest}, is_chosen=False)
    while (key := _too_large(team, recipe.settings.train, given, hardware == "gpu")) is not None:
        train = recipe.settings.train
        smaller = {f"train.{key}": getattr(train, key) // 2}
        if key == "worlds" and "train.minibatches" not in given:
            smaller["train.minibatches"] = min(train.minibatches, train.worlds // 2)
        recipe = recipe.changed(smaller, is_chosen=False)
    return recipe


def implied_method(world: str, given: Flat, out: Path | None) -> str | None:
    """Give the built-in method that a job means if it names none, or None for the world's own."""
    origin = given.get("train.start_from")
    begun = _stored_method(out)
    if type(origin) is str:  # the parent's or, if that is gone, the child's
        method = _stored_method(Path(origin).expanduser()) or begun
        return method if method in BUILT_IN["method"] else None
    # A run keeps the defaults that it began with, and outside worlds have had samp as theirs.
    has_begun_with_it = begun == "samp" and world not in BUILT_IN["world"]
    return "samp" if "method.target" in given or has_begun_with_it else None


def _stored_method(run: Path | None) -> str | None:
    return RunFolder(run).record().method if run and RunFolder(run).has_record else None


def explain_target(recipes: list[Recipe], given: Flat) -> None:
    """Say so where SAMP falls back on the paper's matrix."""
    falls_back = any(r.settings.method.get("target") == JOINT_REWARD for r in recipes)
    if falls_back and "method.target" not in given and recipes[0].world not in BUILT_IN["world"]:
        log.warning(
            "No method.target was given, so attention learns the paper's joint-reward matrix:"
            " two agents attend to each other when both get a positive reward."
        )


def _too_large(team: Team, train: TrainSettings, given: Flat, is_gpu: bool) -> str | None:
    """Which of a batch's default sizes to halve, if any."""
    free = [key for key in ("worlds", "rollout") if f"train.{key}" not in given]
    is_wide = train.worlds * train.rollout * team.spec.agents > DEFAULT_AGENT_STEPS
    if is_wide and not is_gpu and len(free) == 2:
        for key in free:
            is_needed = key == "rollout" and team.payload_size and train.rollout < 4 * team.lag
            if getattr(train, key) > SHORTEST_SIDE and not is_needed:
                return key
    is_heavy = bytes_needed(team, train) > DEFAULT_BYTES * (4 if is_gpu else 1)
    return "worlds" if is_heavy and "worlds" in free and train.worlds > 1 else None


def _inherited(recipe: Recipe, given: Flat) -> Flat:
    """A run that starts from another's weights has its shape, but runs no code that it names."""
    origin = given.get("train.start_from")
    if not isinstance(origin, str) or isinstance(origin, Null):
        return {}
    folder = RunFolder(Path(origin).expanduser())
    if not folder.path.exists():  # a run that has begun has stored what it inherited
        return {}
    old = folder.record().recipe
    kept = ("model.", "train.team", *["method."] * (old.method == recipe.method))
    return {
        key: value
        for key, value in old.flat().items()
        if key.startswith(kept) and key not in ("method.target", "train.team_reward")
    }
