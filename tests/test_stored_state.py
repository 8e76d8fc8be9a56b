"""What a checkpoint calls its arrays, and how those of earlier formats go on."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from probes import QUIET, learner_of, team_of
from test_encoders import YARD

import heedful
from heedful.runs import checkpoints
from heedful.training import stored_state
from heedful.training.critics import initial_params
from heedful.xla.options import compiled


@pytest.mark.parametrize("version", [1, 2])
def test_an_earlier_formats_run_with_memory_separate_weights_and_scaling_goes_on_as_it_did(version):
    """The folder holds that release's last two checkpoints, so the last is the right answer."""
    stored = Path(__file__).parent / "unfinished" / f"run-format-{version}"
    old = heedful.load(shutil.copytree(stored, "run"))
    result, settings = old.result, old.settings
    assert old.evaluate()["score"] == pytest.approx(result["score"])
    last = checkpoints.newest(old.path / "checkpoints").weights
    max(old.path.glob("checkpoints/*")).unlink()
    (old.path / "result.json").unlink()
    before = checkpoints.newest(old.path / "checkpoints").weights

    given = {key: settings[key] for key in old.recipe.given}
    run = heedful.train("stag-hunt", "commnet", settings=given, out="run", **QUIET)
    new = checkpoints.newest(run.path / "checkpoints")
    assert new.format == 3 and run.result["steps"] == result["steps"]
    assert np.abs(last["brain.first.weight"] - before["brain.first.weight"]).max() > 0.02
    for name in last:
        np.testing.assert_allclose(new.weights[name], last[name], atol=2e-3, err_msg=name)
    # No gradient ever reaches these, so any other weight's moments would show.
    assert not new.arrays["optimiser.1.0.nu.scaling.scale.mean"].any()
    assert not new.arrays["optimiser.1.0.nu.heads.weight"][:, -1].any()


def test_the_stored_names_of_weights_do_not_change():
    """If they must, raise the format and migrate."""
    team = team_of(YARD, "commnet", encoder="set", reader="lstm", memory="gru", scaling=True)
    state = compiled(learner_of(YARD, team).start)(initial_params(team, 0), 0)
    arrays = stored_state.arrays_of(state)
    layers = {name[6:].removesuffix(".weight") for name in arrays if name.startswith("brain.")}
    assert {name for name in layers if not name.endswith("bias")} == {
        *("features.0.parts.0.filters", "first", "names", "recall", "method.say", "heads"),
        *(f"features.0.parts.2.layers.layers.{index}" for index in range(2)),
        *("reader.resize", "reader.cell.gates", "memory.from_input", "memory.from_state"),
        *(f"scaling.{i}.{s}" for i in range(3) for s in ("scale.mean", "scale.variance", "count")),
    }
    assert arrays["optimiser.1.0.mu.first.weight"].shape == arrays["brain.first.weight"].shape
