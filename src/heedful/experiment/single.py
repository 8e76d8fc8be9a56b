"""From what a user asked of `train` to one job in its folder."""

from pathlib import Path

from heedful.config.recipe import Recipe
from heedful.experiment import resuming, vetting
from heedful.experiment.jobs import Job, Parent, require_parent
from heedful.runs.fingerprint import Fingerprint
from heedful.runs.folder import RunFolder


def job_for(
    recipe: Recipe, code: Fingerprint, out: Path | None, tensorboard: bool, replay: bool
) -> Job:
    """Vet a new run, or check that one that has begun is the same run and give it its defaults.

    `code` is the fingerprint from before anything was made. With no `out`, a default is found.
    """
    parent, names = Parent.of(recipe), [recipe.world, recipe.method]
    fingerprint = code.completed(recipe, parent.checkpoint.digest if parent else None)

    def holds_it(path: Path) -> bool:
        stored = RunFolder(path).record()
        resuming.continued(path, stored, recipe, fingerprint)  # which refuses another job
        return not resuming.is_superseded(stored, [path])

    if out is None and recipe.is_built_in:
        out = resuming.own_folder(names, resuming.identity(recipe, fingerprint), holds_it)
    if out is not None and RunFolder(out).has_record:
        stored = RunFolder(out).record()
        recipe = resuming.continued(out, stored, recipe, fingerprint)
        resuming.require_not_superseded(out, stored, [out])
    else:
        if parent is None:
            require_parent(recipe)
        vetting.Vetter().vet(recipe, parent)
    return Job(recipe, out or resuming.new_folder(names), fingerprint, parent, tensorboard, replay)
