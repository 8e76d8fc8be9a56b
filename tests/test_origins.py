"""A run knows what it came from, so that an old result is never given as a new one."""

import json
import os
import shutil
import subprocess
import sys
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from probes import QUIET, SMALL, Secret

import heedful
from heedful.config import registry
from heedful.experiment import resuming
from heedful.experiment.benefit import benefit
from heedful.runs import checkpoints, fingerprint, own_code
from heedful.runs.folder import RunFolder
from heedful.runs.migrations import checkpoint_from_format_1, run_from_format_1
from heedful.runs.own_code import OwnCode

CODE = '''
import dataclasses, functools, logging, threading
import jax, numpy as np
import {stem}_settings as settings
from {stem}_helper import helped

LOG, LOCK, LUCK = logging.getLogger("mine"), threading.Lock(), np.random.default_rng()
TABLE, NAMES = np.array([1.5, 2.5]), {{"ann", "bob", "cy"}}

@jax.jit
def compiled(x):
    return x + 11

@dataclasses.dataclass
class World:
    size: int = 12
    walls: list = dataclasses.field(default_factory=lambda: [13])
    speed = 14
    agents, moves = list(NAMES), ["up", "down"]

    @functools.cached_property
    def area(self):
        """A docstring."""
        import {stem}_late
        return LOG, LOCK, LUCK, TABLE, NAMES, compiled, helped(), settings.DEPTH

def make(default=15):
    return World()  # a comment

def unused():
    return 16
'''
FILES = {
    "{stem}": CODE,
    "{stem}_settings": "DEPTH = 17\nUNUSED = 18",
    "{stem}_helper": "def helped():\n    return 19",
    "{stem}_late": "LATE = 20",
}


def written(old="", new=""):
    """The factory in a new copy of the files, with one edit."""
    for name, text in FILES.items():
        sys.modules.pop(name.format(stem="sample"), None)
        path = Path(f"{name.format(stem='sample')}.py")
        path.write_text(
            text.format(stem="sample").replace(old, new) if old else text.format(stem="sample")
        )
    return registry.load("world", "sample:make")


@pytest.fixture(autouse=True)
def own_modules(monkeypatch, tmp_path):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)


@pytest.mark.parametrize(
    ("old", "new", "changed"),
    [
        ("1.5", "1.6", "TABLE"),
        ('"up", "down"', '"down", "up"', "World"),
        ("11", "0", "compiled"),
        ("13", "0", "World.<lambda>"),
        ("14", "0", "World"),
        ("15", "0", "make"),
        ("17", "0", "DEPTH"),
        ("19", "0", "helped"),
        ("20", "0", "sample_late.py"),
        ("a comment", "another\n\n", None),
        ("A docstring", "Another", None),
        ("16", "0", None),
        ("18", "0", None),
    ],
)
def test_an_edit_is_found_and_named_only_if_the_factory_reaches_it(old, new, changed):
    before, after = OwnCode(written()).digests, OwnCode(written(old, new)).digests
    assert {name for name in before | after if before.get(name) != after.get(name)} == (
        {changed} - {None}
    )


def test_a_fingerprint_is_the_same_in_another_process_and_by_another_name():
    expected = OwnCode(written()).digests
    code = "from heedful.runs import own_code; from heedful.config import registry; import json\n"
    code += "print(json.dumps(own_code.OwnCode(registry.load('world', 'sample.py:make')).digests))"
    env = os.environ | {"PYTHONHASHSEED": "7"}
    printed = subprocess.check_output([sys.executable, "-c", code], env=env)
    assert json.loads(printed) == expected


def test_a_factory_from_a_package_is_known_by_that_packages_files():
    tag = pytest.importorskip("mpe2.simple_tag_v4")
    assert OwnCode(tag.parallel_env).packages == {"mpe2", "pettingzoo"}


def at_random(world, out="run", **settings):
    return heedful.train(world, "random", settings=settings, out=out, **QUIET)


WORLD = """
from pathlib import Path
from probes import Secret
made = []
def make(layout="pay.txt"):
    made.append(1)
    return Secret(pay=1.0 * int(Path(layout).read_text()))
"""


def test_edited_code_is_refused_by_train_and_named_by_eval(caplog):
    Path("mine.py").write_text(WORLD)
    Path("pay.txt").write_text("1")
    first = at_random("mine.py:make")
    assert at_random("mine.py:make").result == first.result  # though `made` has grown
    assert "code_differs" not in first.evaluate()
    Path("pay.txt").write_text("2")
    with pytest.raises(heedful.UsageError, match=r"a change to the file in world\.layout\."):
        at_random("mine.py:make")
    Path("pay.txt").write_text("1")
    Path("mine.py").write_text(WORLD.replace("1.0", "3.0"))
    with pytest.raises(heedful.UsageError, match=r"a change to make\."):
        at_random("mine.py:make")
    again = heedful.load("run", trust=True).evaluate()
    assert again["code_differs"] == ["make"] and again["score"] == 3 * first.result["score"]
    assert "The code differs" in caplog.text


def test_bound_arguments_count_even_if_they_cannot_be_written():
    def make(table):
        return Secret(pay=float(table[0]))

    at_random(partial(make, np.array([1])))
    with pytest.raises(heedful.UsageError, match="the world's arguments"):
        at_random(partial(make, np.array([2])))


def test_jobs_that_start_together_get_folders_of_their_own():
    assert len({resuming.new_folder(["a.py:make", "il"]) for _ in range(3)}) == 3


RIDDLE = SMALL | {"train.optimiser": "adam", "train.log_every": 100}


def riddle(method="dial", **more):
    return heedful.train("switch-riddle", method, steps=300, settings=RIDDLE, **QUIET | more)


def unfinish(path):
    (path / "result.json").unlink()
    max((path / "checkpoints").iterdir()).unlink()


@pytest.fixture(scope="module")
def family(tmp_path_factory):
    home = tmp_path_factory.mktemp("family")
    for name, method, seed in [("base", "dial", 0), ("other", "dial", 1), ("silent", "il", 0)]:
        riddle(method, seed=seed, out=home / name)
    return home


@pytest.fixture
def base(family):
    return Path(shutil.copytree(family / "base", "base"))


def test_an_upgrade_trains_again_but_first_finishes_what_was_begun(monkeypatch):
    def upgrade(version):
        for module in (fingerprint, resuming):
            monkeypatch.setattr(module, "libraries", lambda: version)

    first = riddle()
    upgrade("2")
    with pytest.raises(heedful.UsageError, match="finished with another version"):
        riddle(out=first.path)
    second = riddle()
    assert second.path != first.path and riddle().path == second.path
    unfinish(second.path)
    upgrade("3")
    assert riddle().path == second.path and second.result
    assert riddle().path == second.path  # now that this version has finished it


def test_a_child_knows_its_parents_weights_and_resumes_without_them(family, base):
    child = riddle(start_from=base, out="child")
    expected = checkpoints.newest(child.path / "checkpoints").digest
    shutil.rmtree(base)
    unfinish(child.path)
    riddle(method=None, start_from=base, out="child")
    assert checkpoints.newest(child.path / "checkpoints").digest == expected
    with pytest.raises(heedful.UsageError, match="no folder base"):
        riddle(start_from=base, out="orphan")
    shutil.copytree(family / "other", base)
    with pytest.raises(heedful.UsageError, match=r"the weights of train\.start_from"):
        riddle(start_from=base, out="child")
    with pytest.raises(heedful.UsageError, match=r"steps before train\.start_from is 0, not 3"):
        benefit(child.path, [family / "silent"])


def test_a_child_cannot_drop_its_parents_layers(base):
    with pytest.raises(heedful.UsageError, match=r"no place for brain\.memory"):
        heedful.train("switch-riddle", start_from=base, settings={"model.memory": "none"})
    assert not Path("runs").exists()


@pytest.mark.parametrize(
    ("key", "value"), [("greedy", False), ("team", "agent_0"), ("steps", 5), ("version", 9)]
)
def test_a_benefit_is_only_against_a_silent_team_on_the_same_terms(family, base, key, value):
    fair = benefit(base, [family / "silent"])
    assert fair["steps"] == 300 and fair["silent_memory"] and not fair["missing_seeds"]
    record = json.loads((base / "run.json").read_text())
    if key == "version":
        record["world_version"] = value
    else:
        record["settings"]["train"][key] = value
    (base / "run.json").write_text(json.dumps(record))
    with pytest.raises(heedful.UsageError, match=f"no silent match.*{key} is"):
        benefit(base, [family / "silent"])


OLD = Path(__file__).parent / "unfinished" / "format-1"
OLD_JOB = SMALL | {
    "model.width": 4,
    "train.eval_episodes": 8,
    "train.log_every": 100,
    "model.scaling": True,
    "train.final_learning_rate_share": 0.5,
    "train.optimiser": "adam",
}


def test_an_earlier_releases_comparison_goes_on_with_the_defaults_that_it_stored(monkeypatch):
    out = shutil.copytree(OLD, Path("runs/switch-riddle-comparison-0123abcd"))
    tuned = heedful.config.parsing.WorldDefaults.settings
    changed = {"train.clip": 0.9}
    monkeypatch.setattr(
        "heedful.config.parsing.WorldDefaults.settings", lambda *given: tuned(*given) | changed
    )
    old_log, old_score = (
        heedful.load(out / "dial/seed-1").log,
        heedful.load(out / "dial/seed-0").result["score"],
    )
    job = {"seeds": 2, "steps": 300, "settings": OLD_JOB, "progress": False}
    done = heedful.compare("switch-riddle", ["dial"], **job)
    assert done.path == out and done.rows[1]["seed_scores"][0] == old_score
    resumed = heedful.load(out / "dial/seed-1")
    assert resumed.settings["train.clip"] == 0.2 and resumed.log[:2] == old_log[:2]
    # The earlier release had gone on to write this row too.
    assert resumed.log[2]["steps"] == old_log[2]["steps"]
    assert resumed.log[2]["value_loss"] == pytest.approx(old_log[2]["value_loss"], rel=0.01)
    assert heedful.load(out / "dial/seed-0").evaluate()["score"] == old_score


def test_format_1_keeps_its_scaling_and_asks_for_infos_only_where_masks_were():
    scale = {
        "brain.scaling.scale.mean": np.array([1e4, 5]),
        "brain.scaling.scale.variance": np.array([4.0, 0]),
    }
    assert [*checkpoint_from_format_1(scale)["brain.scaling.scale.variance"]] == [(2 + 1) ** 2, 0]
    old = json.loads((OLD / "dial/seed-0/run.json").read_text())
    roles = [{"observation": {"parts": parts}} for parts in ([], [["action_mask", {}]])]
    old["interface"] = {"agents": "ab", "roles": roles, "role_of": [0, 1], "cues": ["action_mask"]}
    old["spec"]["max_steps"] = 100_000
    layout = run_from_format_1(old)["interface"]
    assert (layout["cues"], layout["masks_in_infos"]) == ([], ["a"])


def test_settings_come_back_from_a_record_in_their_own_types():
    def make(shape=(1, 1), extra=None):
        assert shape == (1, 1) and extra == {1: (2, float("inf"))}
        return Secret()

    run = at_random(make, **{"world.extra": {1: (2, float("inf"))}})
    assert replace(RunFolder(run.path).record().recipe, allowed=run.recipe.allowed) == run.recipe
    assert heedful.load("run", world=make).evaluate()["score"] == run.result["score"]


@pytest.mark.skipif(sys.version_info[:2] != (3, 14), reason="Bytecode differs between versions.")
def test_digests_change_only_with_their_reading():
    """Or a run that was paused before an upgrade would take its code for edited."""
    assert own_code.READING == "1, Python 3.14"
    assert own_code.digest(OwnCode(written()).digests) == "6773e6aa83bd91d6"
    # A method's digest also holds the annotated names of heedful's bases.
    source = "import dataclasses, heedful.methods\n@dataclasses.dataclass(frozen=True)\n"
    Path("mine.py").write_text(source + "class Mine(heedful.methods.Broadcast): pass")
    assert OwnCode(registry.load("method", "mine.py:Mine")).digests["Mine"] == "91ca179f925acfb7"
