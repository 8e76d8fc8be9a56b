"""The examples, run as a reader would run them."""

import runpy
import sys
from pathlib import Path

from probes import LEARNS, QUIET, Secret

import heedful

EXAMPLES = Path(__file__).parents[1] / "examples"


def figures(capsys, name):
    runpy.run_path(str(EXAMPLES / name), run_name="__main__")
    return [float(line.split()[0]) for line in capsys.readouterr().out.splitlines()]


def test_own_world(capsys):
    at_random, trained = figures(capsys, "own_world.py")
    assert at_random < -15 and trained > -10  # staying still, the best without messages, gets -15


def test_own_environment():
    world = f"{EXAMPLES}/own_environment.py:Doors"
    run = heedful.train(world, "commnet", steps=50_000, **QUIET)
    assert run.result["score"] > 15  # guessing gets 5


def test_own_method(capsys):
    assert figures(capsys, "own_method.py")[0] > 0.5  # silent cars succeed 28% of the time


def test_own_loss(capsys):
    left, success = figures(capsys, "own_loss.py")
    assert left < 0.2 and success > 0.5


def test_own_encoder():
    settings = {"model.encoder": f"{EXAMPLES}/own_encoder.py:Deeper", "train.eval_episodes": 1}
    settings |= {"train.precision": "bfloat16", "train.team": "*"}
    run = heedful.train(f"{EXAMPLES}/pictures.py:Lookout", steps=1, settings=settings, **QUIET)
    assert run.log[0]["gradient_norm"] > 0


def test_deploy(capsys, cli, monkeypatch):
    run = heedful.train(Secret, "commnet", steps=60_000, settings=LEARNS, out="run", **QUIET)
    assert run.result["score"] > 3.7  # guessing gets 2
    assert cli("export", "run", "--out=export")[0] == 0
    assert "already holds an export" in cli("export", "run", "--out=export")[2]
    monkeypatch.setattr(sys, "argv", ["deploy.py", "export", "probes:Secret", "40"])
    assert figures(capsys, "deploy.py")[0] > 3.5
