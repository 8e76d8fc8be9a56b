"""A function that gets each row of the log, and can stop the run."""

import numpy as np
import pytest
from probes import QUIET, SMALL, Secret

import heedful
from heedful.experiment.benefit import benefit
from heedful.runs import checkpoints

SETTINGS = SMALL | {"train.log_every": 100, "train.team": "*"}


def train(out, callback=None, method="commnet"):
    return heedful.train(
        Secret, method, steps=500, settings=SETTINGS, out=out, callback=callback, **QUIET
    )


def weights(run):
    return checkpoints.newest(run.path / "checkpoints").digest


def test_a_stopped_run_is_whole_and_goes_on_as_if_it_never_stopped(monkeypatch, caplog):
    rows = []
    whole = train("whole", lambda row: rows.append(row) or len(rows))  # a count does not stop it
    assert rows == whole.log and len(rows) == 5 and "stopped_early" not in whole.result

    monkeypatch.setattr("heedful.experiment.run.SAVED_BYTES_A_SECOND", 1)  # as for a large team
    stopped = train("run", lambda row: np.float32(row["steps"]) >= 200)
    assert stopped.result["stopped_early"] and stopped.result["steps"] == rows[1]["steps"]
    assert heedful.load("run", world=Secret).evaluate()["score"] == stopped.result["score"]
    assert "unfinished" not in caplog.text
    with pytest.raises(heedful.UsageError, match="stopped early"):
        benefit(stopped.path, [train("silent", method="il").path])

    later = []
    assert weights(train("run", later.append)) == weights(whole)
    assert [row["steps"] for row in later] == [row["steps"] for row in rows[2:]]
    assert "stopped_early" not in stopped.result


def test_an_error_in_a_callback_is_the_users_own_and_loses_nothing():
    with pytest.raises(KeyError, match="reward"):
        train("run", lambda row: row["reward"])
    assert checkpoints.newest(heedful.load("run").path / "checkpoints").steps >= 100


def test_a_callback_that_cannot_work_is_refused_at_once():
    for callback in (lambda: None, "wandb"):
        with pytest.raises(heedful.UsageError, match="function of one argument"):
            train("run", callback)
    with pytest.raises(heedful.UsageError, match="other processes"):
        heedful.compare(Secret, callback=print)
