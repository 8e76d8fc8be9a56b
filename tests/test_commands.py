"""The commands on built-in worlds, end to end."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import heedful

TINY = ["--steps=200", "--out=run"] + [
    f"--set=train.{setting}"
    for setting in ("worlds=4", "rollout=8", "minibatches=2", "eval_episodes=8")
]


def printed(cli, *arguments):
    status, output, errors = cli(*arguments)
    assert status == 0, errors
    return json.loads(output) if "--json" in arguments else output


def test_the_main_job_and_its_team_at_another_size(cli):
    world = [
        "predator-prey-toxin",
        "--set=world.max_steps=20",
        "--set=world.named=false",
        "--set=world.size=80",
    ]
    result = printed(cli, "train", *world, *TINY, "--json")
    assert (
        200 <= result["steps"] < 232 and result["steps_per_second"] > 0 and result["run"] == "run"
    )
    assert set(result["metrics"]) == {"catches", "collisions", "scoring_rate"}
    again = printed(cli, "eval", "run", "--json")
    assert again == {key: result[key] for key in again}
    crowded = printed(cli, "eval", "run", "--set=world.predators=12", "--episodes=5", "--json")
    assert crowded["episodes"] == 5 and crowded["metrics"]["catches"] > again["metrics"]["catches"]
    assert f"{result['score']:,.1f}" in printed(cli, "train", *world, *TINY)


@pytest.mark.parametrize(
    ("job", "agents", "present"),
    [
        (
            "stag-hunt --preset=paper --set=world.gaze=true",
            2,
            {"attention_manipulation", "goals", "signalling"},
        ),
        (
            "traffic-junction --method=tarmac --set=channel.delay=1 --set=train.optimiser=adam",
            5,
            {"attention"},
        ),
    ],
)
def test_an_audit_gives_what_applies_to_the_method(cli, job, agents, present):
    printed(cli, "train", *job.split(), *TINY)
    assert "Whether talking beats silence is unknown" in printed(
        cli, "audit", "run", "--episodes=8"
    )
    audit = json.loads(Path("run/audit.json").read_text())
    optional = {"attention_manipulation", "goals", "signalling", "attention", "benefit"}
    assert {key for key in optional if audit[key]} == present
    np.testing.assert_array_equal(np.array(audit["influence"]) > 0, 1 - np.eye(agents))


@pytest.mark.parametrize(
    "stored", sorted(Path(__file__).parent.glob("stored/*")), ids=lambda p: p.name
)
def test_a_run_stored_in_an_earlier_release_opens_and_plays_as_it_did(stored):
    run = heedful.load(shutil.copytree(stored, "run"))
    assert run.log[-1]["steps"] == run.result["steps"]
    assert run.result["metrics"]["reward_per_agent"] > 0.5
    assert run.evaluate()["score"] == pytest.approx(run.result["score"], abs=0.1)
