"""Run folders: resuming, damage, locks, and the code that they name."""

import errno
import json
import os
import shutil
import signal
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
import probes
import pytest
from probes import LEARNS, QUIET, SMALL, Secret

import heedful
from heedful.runs import checkpoints
from heedful.runs.files import claimed, write_json

WORLD = f"{probes.__file__}:Secret"
STATEFUL = SMALL | {
    "model.memory": "gru",
    "channel.delay": 1,
    "channel.noise": 0.1,
    "train.log_every": 100,
}
STEPS = 20_000


def train(out, seed=0, **more):
    return heedful.train(
        WORLD, "dial", steps=STEPS, seed=seed, settings=STATEFUL | more, out=out, **QUIET
    )


def command(out):
    sets = [f"--set={key}={value}" for key, value in STATEFUL.items()]
    return ["train", WORLD, "--method=dial", f"--steps={STEPS}", f"--out={out}", *sets]


def arrays(run):
    found = checkpoints.newest(run.path / "checkpoints").arrays
    return {name: array for name, array in found.items() if name != "seconds"}


def assert_same_run(run, other):
    np.testing.assert_equal(arrays(run), arrays(other))
    assert [row | {"seconds": 0} for row in run.log] == [row | {"seconds": 0} for row in other.log]
    assert run.result["score"] == other.result["score"]


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    run = train(tmp_path_factory.mktemp("whole"))
    run.report()
    return run


@pytest.fixture
def copy(whole):
    return Path(shutil.copytree(whole.path, "run été [1]"))


def test_a_run_that_is_killed_again_and_again_ends_as_if_it_never_was(whole, tmp_path):
    log, rng = tmp_path / "run/metrics.jsonl", np.random.default_rng(0)
    for kill, status in [(signal.SIGKILL, -9), (signal.SIGINT, 130), (signal.SIGKILL, -9)]:
        size = log.stat().st_size if log.exists() else 0
        process = subprocess.Popen(
            [sys.executable, "-m", "heedful", *command("run")], stderr=subprocess.PIPE
        )
        while process.poll() is None and not (log.exists() and log.stat().st_size > size + 1000):
            time.sleep(0.002)
        time.sleep(rng.uniform(0, 0.01))
        process.send_signal(kill)
        assert b"Traceback" not in process.communicate()[1]
        assert process.returncode == status
    with log.open("a") as file:
        file.write('{"steps": 99')
    assert_same_run(train("run"), whole)


@pytest.mark.parametrize(
    "damage", [lambda data: data[: len(data) // 2], lambda data: data[:-3] + b"bad"]
)
def test_a_damaged_checkpoint_is_named_and_passed_over(whole, copy, caplog, damage):
    newest = max((copy / "checkpoints").iterdir())
    newest.write_bytes(damage(newest.read_bytes()))
    assert_same_run(train(copy), whole)
    assert f"{newest.name} is damaged" in caplog.text


def test_a_full_disk_loses_nothing(whole, cli, monkeypatch):
    syncs, sync = iter(range(6)), os.fsync

    def fill_up(file):
        if next(syncs, None) is None:
            raise OSError(errno.ENOSPC, "No space left on device")
        sync(file)

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", fill_up)
        status, _, errors = cli(*command("run"))
    assert status == 1 and "No space left" in errors
    assert checkpoints.newest(Path("run/checkpoints")).steps >= 400
    assert_same_run(train("run"), whole)


def test_large_checkpoints_are_spaced_out_but_the_last_is_kept(whole, monkeypatch):
    monkeypatch.setattr("heedful.experiment.run.SAVED_BYTES_A_SECOND", 1)
    run = train("run")
    kept = sorted(int(path.stem[5:]) for path in (run.path / "checkpoints").iterdir())
    assert kept == [run.log[0]["steps"], run.log[-1]["steps"]]
    assert_same_run(run, whole)


def test_seeds_decide_runs_and_evaluation_never_does(whole):
    watched = train("watched", **{"train.eval_every": 5000, "train.log_every": 1700})
    np.testing.assert_equal(arrays(watched), arrays(whole))
    assert sum("eval" in row for row in watched.log) == 4
    other = train("other", seed=1, **{"train.log_every": 10_000})
    assert (arrays(other)["brain.heads.weight"] != arrays(whole)["brain.heads.weight"]).all()


def test_a_second_writer_is_refused(copy, cli):
    with claimed(copy, "run.json"):
        status, _, errors = cli(*command(copy))
    assert status == 2 and "Another command is writing" in errors


def test_other_settings_are_refused_and_nothing_is_overwritten(copy, cli):
    def contents():
        return {path: path.read_bytes() for path in copy.rglob("*.*")}

    before = contents()
    status, _, errors = cli(*command(copy), "--set=train.discount=0.5", "--seed=3")
    assert status == 2
    assert "train.discount: 0.98 there, 0.5 here" in errors and "seed: 0 there, 3 here" in errors
    assert cli(*command(copy))[0] == 0
    assert contents() == before


def test_a_folder_of_other_files_is_left_alone(cli):
    Path("thesis").mkdir()
    Path("thesis/metrics.jsonl").write_text("mine")
    for out, cause in [("thesis", "holds other files"), ("thesis/metrics.jsonl", "is a file")]:
        status, _, errors = cli(*command(out))
        assert status == 2 and cause in errors
    assert [path.read_text() for path in Path("thesis").iterdir()] == ["mine"]


def test_only_heedfuls_own_leftovers_are_removed(copy):
    mine = [copy / "draft.partial", copy / "checkpoints/step-best.safetensors"]
    for path in [*mine, leftover := copy / "run.json.77.heedful-partial"]:
        path.write_text("mine")
    max((copy / "checkpoints").glob("step-0*")).unlink()  # so that it saves again
    train(copy)
    assert [path.read_text() for path in mine] == ["mine"] * 2 and not leftover.exists()


def test_a_finished_run_without_checkpoints_keeps_its_log_and_result(whole, copy):
    shutil.rmtree(copy / "checkpoints")
    (copy / "replay.safetensors").unlink()
    again = heedful.train(WORLD, "dial", steps=STEPS, settings=STATEFUL, out=copy, progress=False)
    assert again.log == whole.log and again.result == whole.result | {"run": str(copy)}
    assert not (copy / "replay.safetensors").exists()  # which would show untrained weights
    with pytest.raises(heedful.UsageError, match="with another --out"):
        again.evaluate()


@pytest.mark.parametrize("content", [b"", b"{}", b'{"score": "\xff"}'])
def test_a_damaged_result_is_made_again_and_a_damaged_row_passed_over(whole, copy, content):
    (copy / "result.json").write_bytes(content)
    with (copy / "metrics.jsonl").open("ab") as file:
        file.write(content + b"\n")
    assert_same_run(train(copy), whole)


def test_a_rename_waits_for_a_reader_as_on_windows(monkeypatch):
    refusals, rename = iter(range(3)), Path.replace

    def while_open(source, target):
        if next(refusals, None) is not None:
            raise PermissionError(errno.EACCES, "Access is denied")
        return rename(source, target)

    monkeypatch.setattr(Path, "replace", while_open)
    write_json(Path("a.json"), {"a": float("nan"), "b": [float("inf"), 1]})
    assert json.loads(Path("a.json").read_text()) == {"a": None, "b": [None, 1]}


def test_a_name_that_is_too_long_gives_one_line(cli):
    status, _, errors = cli(*command("x" * 300))
    assert status == 2 and errors.startswith("heedful: File name too long")


def test_a_curve_has_no_point_until_every_world_has_ended_an_episode():
    settings = SMALL | {"train.worlds": 256, "train.log_every": 1000}
    run = heedful.train(probes.Gamble, "il", steps=30_000, settings=settings, **QUIET)
    scores = [row["score"] for row in run.log]
    assert scores[0] is None  # where the mean of those that had ended would be 1
    assert next(filter(None, scores)) == pytest.approx(50.5, abs=8)


def test_a_moved_run_opens_and_gives_its_score_again(whole, copy):
    assert heedful.load(copy, world=Secret).evaluate()["score"] == whole.result["score"]


def test_opening_a_run_calls_nothing_that_it_names(copy, cli):
    Path("trap.py").write_text("open('sprung', 'w').close()\ndef make(**settings): pass")
    record = json.loads((copy / "run.json").read_text())
    for name in ["os:system", "trap:make", "trap.py:make"]:
        (copy / "run.json").write_text(json.dumps(record | {"world": name}))
        assert heedful.load(copy).settings["world"] == name
        for verb in ("eval", "audit"):
            status, _, errors = cli(verb, copy, "--episodes=2")
            assert status == 2 and "--trust" in errors
    assert not Path("sprung").exists()
    cli("eval", copy, "--trust")
    assert Path("sprung").exists()


@pytest.mark.parametrize(
    ("content", "cause"),
    [('{"format": 4}', "Upgrade heedful"), ('{"format": 1', "is damaged"), ("[]", "is damaged")],
)
def test_a_record_that_cannot_be_read_says_why(copy, content, cause):
    (copy / "run.json").write_text(content)
    with pytest.raises(heedful.UsageError, match=cause):
        heedful.load(copy)


def test_world_settings_reach_evaluation_and_the_audit():
    heedful.train(
        Secret, "random", settings={"world.pay": 100, "world.agents": 2}, out="run", **QUIET
    )
    run = heedful.load("run", world=Secret)
    assert run.evaluate()["score"] == pytest.approx(200, abs=20)
    assert run.evaluate(settings={"world.steps": 8})["score"] == pytest.approx(400, abs=30)
    audit = run.audit()
    assert audit["score"] == pytest.approx(200, abs=30) and len(audit["agents"]) == 2
    assert run.replay(seed=1).arrays["score"][-1] in (100, 200, 300, 400)


class Lighthouse(Secret):
    """All but the last agent see the secret, so a team needs no names to pass it on."""

    def _show(self, state, named, key):
        now, sees = super()._show(state, named, key), np.arange(self.agents) < self.agents - 1
        return replace(now, observation=sees[:, None] * now.observation[:1])


@pytest.mark.parametrize("names", [False, True])
def test_only_a_nameless_team_can_change_size(names):
    settings = LEARNS | {"model.names": names, "world.agents": 2}
    run = heedful.train(
        Lighthouse, "commnet", steps=1 if names else 30_000, settings=settings, **QUIET
    )
    if names:
        with pytest.raises(heedful.UsageError, match=r"model\.names"):
            run.evaluate(settings={"world.agents": 5})
    else:
        larger = run.evaluate(256, {"world.agents": 5})
        assert larger["score"] > 3.7 and len(larger["agent_scores"]) == 5  # chance is 2


def test_outside_code_never_gets_an_old_result_by_default():
    first, second = (
        heedful.train(lambda pay=pay: Secret(pay=pay * 1.0), "random", **QUIET) for pay in (1, 1)
    )
    assert first.path != second.path
