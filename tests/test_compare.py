import csv
import json
import shlex
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import loky
import numpy as np
import probes
import psutil
import pytest
from PIL import Image
from probes import LEARNS, QUIET

import heedful
from heedful.evaluation import intervals
from heedful.experiment import local_pool
from heedful.experiment.plans import Plan
from heedful.methods.commnet import CommNet
from heedful.methods.samp import SAMP
from heedful.report import tables

WORLD = f"{probes.__file__}:Secret"


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    """A comparison from the command line, which was killed once on the way."""
    out = tmp_path_factory.mktemp("comparison")
    sets = [f"--set={key}={value}" for key, value in LEARNS.items()]
    command = [sys.executable, "-m", "heedful", "compare", WORLD, "--methods=il,commnet", *sets]
    command += ["--seeds=2", "--steps=6e4", "--vary=channel.drop=0,1", f"--out={out}", "--json"]
    first = subprocess.Popen(command)
    while first.poll() is None and not any(out.glob("*/*/checkpoints/*.safetensors")):
        time.sleep(0.01)
    workers = psutil.Process(first.pid).children()
    first.kill()
    assert first.wait() == -9 and workers

    def is_gone(process):
        try:
            return process.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    deadline = time.monotonic() + 30
    while not all(map(is_gone, workers)):
        assert time.monotonic() < deadline, "a worker outlived its parent"
        time.sleep(0.05)
    return out, json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)


def test_the_table_its_csv_and_its_picture(finished):
    out, table = finished
    rows = {tables.label(row): row for row in table["rows"]}
    assert list(rows) == ["random", "il", "commnet channel.drop=0.0", "commnet channel.drop=1.0"]
    assert [row["score"] for row in rows.values()] == pytest.approx([2, 2, 4, 2], abs=0.35)
    for row in rows.values():
        assert row["ci"][0] <= row["score"] == np.mean(row["seed_scores"]) <= row["ci"][1]
        assert row["metrics"]["named"] == pytest.approx(row["score"])
    with (out / "table.csv").open(newline="") as file:
        assert [float(line["score"]) for line in csv.DictReader(file)] == [
            r["score"] for r in rows.values()
        ]
    assert len(Image.open(out / "curves.png").getcolors(10**6)) > 10


def test_marl_evals_json(finished):
    out, table = finished
    algorithms = json.loads((out / "marl-eval.json").read_text())["heedful"][WORLD]
    assert list(algorithms) == ["il", "commnet channel.drop=0.0", "commnet channel.drop=1.0"]
    run, log = algorithms["il"]["seed_1"], heedful.load(out / "il/seed-1").log
    assert list(run) == [*(f"step_{n}" for n in range(1, 51)), "absolute_metrics"]
    last = {"step_count": log[-1]["steps"], "return": [log[-1]["score"]]}
    assert run["step_50"] == last | {"named": [log[-1]["metrics"]["named"]]}
    assert run["absolute_metrics"]["return"] == [table["rows"][1]["seed_scores"][1]]


def test_the_page_plays_two_methods_from_one_start(finished, visit):
    page = visit(finished[0] / "report.html")
    assert page.locator("#results tbody tr").count() == 4
    assert page.locator("img[alt='Score by channel.drop']").count() == 1
    assert page.locator(".method option:checked").all_inner_texts() == [
        "commnet channel.drop=1.0",
        "il",
    ]
    page.locator(".method").first.select_option(label="commnet channel.drop=0.0")
    for agent in range(3):
        page.select_option("#agent", str(agent))
        first, second = page.locator(".sees p").all_inner_texts()
        assert first == second in ("0, 1", "1, 0")
    assert page.locator(".panel").first.locator(".arrow").count() > 0
    assert "This team is silent" in page.locator(".panel").last.inner_text()


def test_a_run_in_a_comparison_equals_the_same_run_alone(finished):
    alone = heedful.train(WORLD, "il", steps=60_000, seed=1, settings=LEARNS, **QUIET)
    assert alone.result["score"] == finished[1]["rows"][1]["seed_scores"][1]


def test_other_settings_on_a_used_folder_are_refused(finished):
    with pytest.raises(heedful.UsageError, match=r"seeds: \[0, 1\] there, \[0, 1, 2\] here"):
        heedful.compare(WORLD, ["il"], settings=LEARNS, steps=60_000, out=finished[0])


def test_an_audit_finds_the_silent_runs_beside_it(finished):
    out, table = finished
    _, silent, talker, _ = table["rows"]
    audit = heedful.load(out / talker["runs"][0], trust=True).audit()
    assert audit["benefit"]["gain"] == pytest.approx(talker["score"] - silent["score"])
    assert audit["benefit"]["ci"] == intervals.of_difference(
        talker["seed_scores"], silent["seed_scores"]
    )
    assert "The team needs its messages" in " ".join(audit["sentences"])
    with pytest.raises(heedful.UsageError, match="its method is commnet, not il"):
        heedful.load(out / talker["runs"][0], trust=True).audit(silent=[out / talker["runs"][1]])


BRITTLE = """
import os, sys
from pathlib import Path
from probes import Secret

def world(fate=""):
    if "worker" in sys.argv[0] and not Path("mended").exists():
        if fate == "killed":
            os.kill(os.getpid(), 9)
        if fate == "raises":
            raise KeyError("only in a worker")
    return Secret()
"""


def test_runs_that_fail_are_named_and_the_rest_finish(cli):
    Path("brittle.py").write_text(BRITTLE)
    command = ["compare", "brittle.py:world", "--methods=random", "--seeds=1", "--out=all"]
    command += ["--vary=world.fate=killed,fine,raises", "--json"]
    status, output, errors = cli(*command)
    killed, fine, raises = json.loads(output)["rows"]
    assert status == 1 and "2 of 3 runs failed" in errors
    assert "lack of memory" in killed["failures"][0]["error"] and killed["score"] is None
    assert "KeyError: 'only in a worker'" in raises["failures"][0]["error"]
    assert fine["score"] == pytest.approx(2, abs=0.3) and not fine["failures"]
    Path("mended").touch()
    status, output, _ = cli(*command)
    assert status == 0 and {row["score"] for row in json.loads(output)["rows"]} == {fine["score"]}


def test_a_worker_that_has_grown_is_replaced(monkeypatch):
    started, start = [], local_pool.Worker
    monkeypatch.setattr(local_pool, "Worker", lambda *a, **k: started.append(a) or start(*a, **k))
    monkeypatch.setattr(local_pool, "MOST_GROWTH", -(2**40))
    monkeypatch.setenv("LOKY_MAX_CPU_COUNT", "1")
    (row,) = heedful.compare(WORLD, ["random"], seeds=2, progress=False).rows
    assert len(started) == 2 and None not in row["seed_scores"]


def test_every_row_is_kept_and_the_recorded_command_makes_the_same_runs(cli, monkeypatch):
    methods = [partial(CommNet, width=2), partial(CommNet, width=3), SAMP]
    vary = {"method.target": [[[0, 1, 0]] * 3, "knows"], "world.pay": [1, 2.5]}
    plan = Plan.of(probes.Secret, methods, [1, 5, 9], None, {"train.steps": 7}, vary)
    assert len({row.label for row in plan.rows}) == len({a.folder for a in plan.rows}) == 10

    def stop(again, *rest):
        assert again.seeds == [1, 5, 9]
        assert [row.recipe.flat() for row in again.rows] == [a.recipe.flat() for a in plan.rows]
        raise heedful.UsageError("the same")

    monkeypatch.setattr("heedful.experiment.comparison.Prepared", stop)
    assert cli(*shlex.split(plan.command)[1:])[2].endswith("the same\n")
    nameless = Plan.of(WORLD, [lambda: CommNet(2), lambda: CommNet(3)], [0], None, {}, {})
    assert len({row.label for row in nameless.rows}) == 3 and nameless.command is None


def test_too_many_seeds_are_refused_at_once(cli):
    status, _, errors = cli("compare", "stag-hunt", f"--seeds={10**20}")
    assert status == 2 and "from 1 to 10,000 runs" in errors


def test_a_methods_setting_goes_only_to_the_methods_that_have_it():
    plan = Plan.of(
        "predator-prey-toxin", ["il", "samp"], [0], None, {}, {"method.width": [4, 8.0, 8]}
    )
    assert [row.folder for row in plan.rows] == [
        "random",
        "il",
        "samp_method.width=4",
        "samp_method.width=8",
    ]


def test_text_stays_text_in_the_csv():
    row = {"method": "=1+1", "settings": {"world.name": "@x"}, "score": -1.5, "ci": None}
    row |= {"metrics": {"+m": 1}, "bits_per_step": 0, "seed_scores": [-1.5]}
    row |= {"label": None, "failures": []}
    tables.write_csv(Path("t.csv"), {"rows": [row], "seeds": [0]})
    header, line = csv.reader(Path("t.csv").read_text().splitlines())
    assert line[:3] == ["'=1+1", "'@x", "-1.5"] and "'+m" in header


@pytest.mark.parametrize("seeds", [(3, 0), (3, 3), (5, 3), (1, 3)])
def test_intervals_cover_the_truth_19_times_in_20(seeds):
    rng = np.random.default_rng(0)

    def covers():
        first, second = (rng.normal(size=count) for count in seeds)
        low, high = intervals.of_difference(first, second) if seeds[1] else intervals.of_mean(first)
        return low <= 0 <= high

    assert 0.935 <= np.mean([covers() for _ in range(3000)]) <= 0.975


def test_one_seed_gives_no_interval():
    assert intervals.of_mean([1.0]) is None and intervals.of_difference([1.0, 2], [1.0]) is None


def test_a_worker_keeps_to_its_share_of_the_cores_where_it_cannot_be_pinned(monkeypatch):
    monkeypatch.setenv("LOKY_MAX_CPU_COUNT", "64")
    local_pool.Trainer().settle([], 1)
    assert loky.cpu_count() == 1


def test_a_plan_suits_the_hardware_that_will_train_it_and_reports_its_progress():
    def worlds(hardware):
        plan = Plan.of("predator-prey-toxin", ["il"], [0], None, {}, {}, hardware, planned)
        return plan.rows[-1].recipe.settings.train.worlds

    def planned(*rows):
        progress.append(rows)

    progress = []
    assert worlds("gpu") > worlds("cpu") and progress[:2] == [(0, 2), (1, 2)]
