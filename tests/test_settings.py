"""Settings as people type them, and mistakes as people make them."""

import enum
import math
import subprocess
import sys
import threading
from collections.abc import Iterable
from functools import partial
from pathlib import Path
from typing import Literal

import numpy as np
import pytest
from probes import QUIET

import heedful
from heedful.config import parsing, registry
from heedful.config.recipe import Recipe
from heedful.config.registry import BUILT_IN
from heedful.experiment.build import learner_of
from heedful.runs import checkpoints

PPT = "predator-prey-toxin"


def resolved(given, world=PPT, method=None, preset=None):
    return Recipe.named(world, method, 0).resolved(preset, given).flat()


@pytest.mark.parametrize(
    ("key", "text", "value"),
    [
        ("train.learning_rate", "1e-4", 1e-4),
        ("train.steps", "4e6", 4_000_000),
        ("train.steps", "4_000_000", 4_000_000),
        ("world.max_steps", "1e3", 1000),
        ("world.size", "1_000", 1000.0),
        ("world.named", "false", False),
        ("channel.bits", '"none"', None),
        ("model.memory", '"none"', "none"),
    ],
)
def test_values_mean_the_same_in_a_file_and_on_the_command_line(key, text, value):
    Path("a.toml").write_text(f"{key} = {text}")
    for given in (parsing.from_file("a.toml"), parsing.from_assignments([f"{key}={text}"])):
        found = resolved(given)[key]
        assert found == value and type(found) is type(value)


def test_an_untyped_factory_gets_numbers_too():
    given = parsing.from_assignments(["world.rate=1e-4", "world.count=4_000", "world.name=a b"])
    flat = resolved(given, lambda rate=0, **rest: None)
    assert (flat["world.rate"], flat["world.count"], flat["world.name"]) == (1e-4, 4000, "a b")


class Level(enum.IntEnum):
    EASY, HARD = 1, 2


TOLLS, LOCKS = {0: 0.1}, [threading.Lock()]


class Maze:
    """An ordinary class, some of whose defaults do not fit their own annotations."""

    def __init__(
        self,
        size: "int" = 5,
        goal: list = (1, 1),
        rate: float = 1,
        sight: float = math.inf,
        corner: tuple[int, int] = (0, 0),
        walls: np.ndarray | None = None,
        teams: Iterable[str] = (),
        file: Path | None = None,
        title: str = "maze",
        theme: str | None = "dark",
        fog: Literal["none", "thick"] | None = "thick",
        level=Level.EASY,
        tolls=TOLLS,
        locks=LOCKS,
        keys=3,
        style="plain",
        render_mode=None,
    ):
        self.got = locals()


def made(*assignments, factory=Maze, rendering=False, **given):
    given = parsing.from_assignments(f"world.{text}" for text in assignments) | {
        f"world.{name}": value for name, value in given.items()
    }
    return Recipe.named(factory, "il", 0).resolved(None, given).make_env(rendering)


@pytest.mark.parametrize("rendering", [False, True])
def test_a_factorys_defaults_are_untouched(rendering):
    got, own = made("size=7", rendering=rendering).got, Maze().got
    changed = {name for name in own if got[name] is not own[name]}
    assert changed == ({"self", "size", "render_mode"} if rendering else {"self", "size"})


@pytest.mark.parametrize(
    ("assignment", "value"),
    [
        ("size=1e3", 1000),
        ("corner=[1,2]", (1, 2)),
        ("walls=[1,2]", [1, 2]),
        ("teams=[red,blue]", ["red", "blue"]),
        ("file=maps/a.txt", Path("maps/a.txt")),
        ("level=2", Level.HARD),
        ("tolls={1: (2, 3)}", {1: (2, 3)}),
        ("keys=none", None),
        ("keys='none'", "none"),
        ("title=none", "none"),
        ("theme=none", None),
        ("theme='none'", "none"),
        ("fog=none", "none"),
        ("fog=None", None),
        ("style=none", "none"),
        ("style=None", None),
    ],
)
def test_a_factory_gets_what_was_meant(assignment, value):
    got = made(assignment).got[assignment.partition("=")[0]]
    assert got == value and type(got) is type(value)


def test_a_file_can_give_none_where_text_would_do():
    Path("a.toml").write_text('[world]\nstyle = "None"\ntitle = "none"\ntheme = "none"')
    flat = resolved(parsing.from_file("a.toml"), Maze)
    assert [flat[f"world.{name}"] for name in ("style", "title", "theme")] == [None, "none", None]


def test_values_from_python_keep_their_types_but_numpys_numbers_become_plain():
    got = made(keys=(np.int64(1), {2: [np.float64(0.5)]}), file=Path("a"), theme="none").got
    assert repr(got["keys"]) == "(1, {2: [0.5]})"
    assert (got["file"], got["theme"]) == (Path("a"), "none")


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"size": "big"}, "world.size cannot be 'big': it should be a valid integer"),
        ({"title": 3}, "Put quotes around text"),
        ({"sise": 3}, "Did you mean world.size"),
        ({"walls": np.eye(2)}, "world.walls cannot be array.*functools.partial"),
    ],
)
def test_an_ordinary_classs_arguments_are_checked(given, message):
    with pytest.raises(heedful.UsageError, match=message):
        made(**given)


def test_a_name_can_carry_arguments_and_a_partial_has_such_a_name():
    name = registry.command_name("world", partial(Maze, 9, tolls={1: "a:b"}))
    assert name == "test_settings:Maze(9, tolls={1: 'a:b'})"
    got = made("keys=1", factory=name).got
    assert (got["size"], got["tolls"], got["keys"]) == (9, {1: "a:b"}, 1)
    assert made(factory="test_settings:Maze(**{size: 2})").got["size"] == 2
    with pytest.raises(heedful.UsageError, match="not plain values"):
        made(factory="test_settings:Maze(size=len([]))")


def test_a_file_saved_by_notepad_reads_like_a_clean_one():
    Path("a.toml").write_bytes(b"\xef\xbb\xbf[train]\r\nworlds = 64 # fewer\r\n")
    assert parsing.from_file("a.toml") == {"train.worlds": 64}


def test_later_sources_win(cli):
    import heedful

    Path("a.toml").write_text(
        "[train]\ndiscount = 0.5\nworlds = 2\neval_episodes = 1\n[world]\nmax_steps = 1"
    )
    options = ["--method=random", "--preset=paper", "--config=a.toml", "--set=train.worlds=3"]
    assert cli("train", PPT, *options, "--out=run")[0] == 0
    flat = heedful.load("run").settings
    assert (flat["train.rollout"], flat["train.discount"], flat["train.worlds"]) == (1, 0.5, 3)


def test_plain_respellings_are_accepted():
    assert resolved({}, "Predator_Prey_Toxin", "SAMP") == resolved({})


@pytest.mark.parametrize("world", BUILT_IN["world"])
def test_every_tuned_default_and_preset_resolves(world):
    for method in BUILT_IN["method"]:
        for preset in [None, *parsing.WorldDefaults(world).presets]:
            assert resolved({}, world, method, preset)["method"] == method


def test_the_paper_preset_builds_the_papers_network():
    params = learner_of(Recipe.named(PPT, "samp", 0).resolved("paper", {})).game.team.build(0)
    shapes = {name: layer.weight.shape for name, layer in params.network.method.items()}
    assert shapes == {"W": (5, 255, 255), "U": (5, 255, 255), "v": (5, 1, 255)}
    assert params.network.reader.cell.gates.weight.shape == (5, 4 * 255, 2 * 255)


def test_dials_speaker_learns_under_the_paper_preset():
    settings = {"model.width": 4, "method.bits": 2, "train.eval_episodes": 1}
    run = heedful.train(PPT, "dial", steps=100, preset="paper", settings=settings, **QUIET)
    bias = checkpoints.newest(run.path / "checkpoints").arrays["brain.method.say.bias"]
    assert bias.all()  # it starts at 0


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (f"train {PPT} --set train.learnig_rate=1", "Did you mean train.learning_rate"),
        (f"train {PPT} --set world.preys=1", "Did you mean world.prey"),
        (f"train {PPT} --set trian.worlds=1", "Did you mean train?"),
        (f"train {PPT} --set worlds=1", "needs a section"),
        (f"train {PPT} --set train.worlds", "KEY=VALUE"),
        (f"train {PPT} --set train.discount=0,9", "train.discount cannot be"),
        (f"train {PPT} --set train.learning_rate=nan", "finite"),
        (f"train {PPT} --set method.target=inview", "Did you mean in_view?"),
        (f"train {PPT} --set world.predators=1e6", "less than or equal to 1000"),
        (
            f"train {PPT} --set world.predators=1000 --set train.worlds=128",
            "the limit is this machine's",
        ),
        (f"train {PPT} --set world.radius=40", "world.radius must be less"),
        (f"train {PPT} --steps=-5", "greater than or equal to 1"),
        (f"train {PPT} --seed=-1", "A seed is a whole number"),
        (f"train {PPT} --method smap", "Did you mean samp?"),
        (f"train {PPT} --method signal", "needs a world that raises signals"),
        (f"train {PPT} --preset papre", "Did you mean paper?"),
        (f"train {PPT} --config missing.toml", "No such file"),
        (f"train {PPT} --config broken.toml", "line 1"),
        (f"train {PPT} --stepz 5", "--stepz"),
        ("train switch-riddle --set channel.range=1", "needs distances"),
        ("train predator-toxin", f"Did you mean {PPT}?"),
        ("train no_such.module:make", "no module"),
        ("train missing.py:make", "no file missing.py"),
        ("train json:JSONDecoder", "not a heedful.World"),
        ("train gymnasium:make", "world.id has no default"),
        ("train gymnasium:make --set world.id=CartPole-v1", "returned a Gymnasium environment"),
        ("train gymnasium:make --set world.id=Nothing-v0", "`Nothing` doesn't exist"),
        (f"compare {PPT} --seeds 0", "from 1 to"),
        (f"compare {PPT} --seeds 1000000000", "from 1 to"),
        (f"compare {PPT} --methods samp,il --set method.widht=3", "Did you mean method.width"),
        ("eval nowhere", "no folder nowhere"),
        ("eval .", "not a run"),
    ],
)
def test_a_mistake_gets_a_short_message_and_status_2(cli, arguments, cause):
    Path("broken.toml").write_text("[train\n")
    status, output, errors = cli(*arguments.split())
    assert (status, output) == (2, "")
    assert cause in errors and len(errors) < 300
    assert not Path("runs").exists()


@pytest.mark.parametrize("arguments", [["--help"], ["list"], ["train", "--help"]])
def test_help_and_list_do_not_load_jax(arguments):
    script = (
        f"import sys, heedful.cli; heedful.cli.main({arguments}); assert 'jax' not in sys.modules"
    )
    done = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, check=True
    )
    assert "samp" in done.stdout or "audit" in done.stdout
