"""The report in a real browser, the GIF, and the files for papers."""

import shutil
import subprocess
import sys
from pathlib import Path

import handmade
import jax
import numpy as np
import pytest
import zoo
from PIL import Image
from probes import QUIET, SMALL, Secret, lively, team_of

import heedful
from heedful.config import registry
from heedful.env.arrays import make_key
from heedful.env.timestep import canonical
from heedful.evaluation.audit_player import AuditPlayer
from heedful.evaluation.episodes import EpisodeSource
from heedful.evaluation.recording import Recorder
from heedful.play.game import Game
from heedful.report import tables
from heedful.report.numbers import number
from heedful.runs.replays import Replay
from heedful.xla.options import compiled

HOSTILE = "</script><b>$\\frac$<img src=x onerror=alert(1)>"


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """A crowded little world, with weights large enough for messages to matter."""
    settings = SMALL | {"world.size": 70, "world.max_steps": 30, "world.prey": 6}
    settings |= {"world.toxins": 2, "train.learning_rate": 0.05}
    out = tmp_path_factory.mktemp("run")
    return heedful.train(
        "predator-prey-toxin", steps=900, settings=settings, out=out, progress=False
    )


def step_of(page):
    return int(page.input_value("#time"))


def drawn_map(page, name):
    """From 0 to 1, by the red of each pixel."""
    read = "c => [...c.getContext('2d').getImageData(0, 0, c.width, c.height).data]"
    red = np.array(page.locator(f".map[data-name={name}] canvas").evaluate(read))[::4]
    return ((244 - red) / (244 - 8)).reshape(5, 5)


def test_it_plays_pauses_and_scrubs_from_the_keyboard(run, visit):
    page = visit(run.path / "report.html")
    page.click("#play")
    page.wait_for_function("() => document.getElementById('time').value >= 2")
    page.focus("#replay")
    page.keyboard.press("Space")
    paused = step_of(page)
    page.wait_for_timeout(500)
    assert step_of(page) == paused and page.inner_text("#play") == "Play"
    for key, step in [("End", 29), ("ArrowLeft", 28), ("Home", 0), ("Shift+ArrowRight", 10)]:
        page.keyboard.press(key)
        assert step_of(page) == step and page.inner_text("#clock") == f"step {step + 1} of 30"
    page.keyboard.press("n")
    assert step_of(page) in [moment["step"] for moment in run.replay().moments]


def test_what_is_drawn_is_what_was_recorded(run, visit):
    page, replay = visit(run.path / "report.html"), run.replay()
    assert page.inner_text("#results tbody td >> nth=0") == number(run.result["score"])
    for step in (3, 17, 29):
        page.fill("#time", str(step))
        page.select_option("#agent", str(step % 5))
        now = {name: array[step] for name, array in replay.arrays.items()}
        now["influence"] = replay.noticeable[step]
        place = "all => all.map(c => ['cx', 'cy', 'r'].map(name => +c.getAttribute(name)))"
        predators = page.locator("[data-agent]").evaluate_all(place)
        np.testing.assert_allclose(predators, now["layer.5"], rtol=1e-3)
        for name in ("attention", "target", "influence"):
            expected = np.minimum(now[name] / replay.top(name), 1)
            np.testing.assert_allclose(drawn_map(page, name), expected, atol=0.01)
        edges = "all => all.map(g => [+g.dataset.receiver, +g.dataset.sender])"
        arrows = page.locator(".world .arrow").evaluate_all(edges)
        assert arrows == np.argwhere(replay.arrows["attention"][step]).tolist() != []
        hits = (now["layer.2"].reshape(5, 24, 5)[step % 5, :, -1] > 0).sum()
        assert page.locator("line.seen").count() == hits
        assert page.inner_text(".score").startswith(f"score {number(float(now['score']))}")


def test_it_jumps_to_the_most_influential_moment_and_shows_the_other_choice(run, visit):
    page, arrays = visit(run.path / "report.html"), run.replay().arrays
    page.click(".moments button >> nth=0")
    step, receiver, sender = np.unravel_index(arrays["influence"].argmax(), (30, 5, 5))
    assert (step_of(page), page.input_value("#agent")) == (step, str(receiver))
    assert f"without agent_{sender}" in page.inner_text(".choice")
    shown = [float(text[:-1]) / 100 for text in page.locator(".choice td").all_inner_texts()]
    expected = np.stack([arrays[name][step, receiver] for name in ("policy", "without")], 1)
    np.testing.assert_allclose(shown, expected.ravel(), atol=0.006)


def test_a_phone_needs_no_sideways_scrolling(run, visit):
    page = visit(run.path / "report.html")
    page.set_viewport_size({"width": 340, "height": 700})
    assert page.evaluate("document.documentElement.scrollWidth") <= 340


def test_the_recorded_other_choice_is_that_under_a_muted_link():
    team = team_of(Secret(), "symbol")
    episodes, params = EpisodeSource(Game(Secret(), team), greedy=False), lively(team)
    arrays, stage = Recorder(episodes)(params, 0, 0).arrays, AuditPlayer(episodes, seed=0)
    position, _ = stage.step(params, next(stage.starts(1)))
    muted = np.zeros_like(stage.untouched.muted)
    muted[:, arrays["influence"][1, 2].argmax()] = True
    real, other = (
        np.exp(stage.step(params, position, intervention)[1].policy.log_probs[0, 2])
        for intervention in (None, stage.untouched._replace(muted=muted))
    )
    np.testing.assert_allclose(arrays["without"][1, 2], other, atol=1e-5)
    assert arrays["influence"][1, 2].max() == pytest.approx(
        (real * np.log(real / other)).sum(), abs=1e-5
    )
    assert (
        np.abs(real - other).max() > 0.01
        and not arrays["raised"][0].any()
        and arrays["raised"][1].all()
    )


def test_an_outside_world_shows_its_own_frames_and_its_names_stay_text(visit, cli):
    class Rude(zoo.Base):
        metadata = zoo.Masked.metadata
        possible_agents = (HOSTILE, "=1+1")
        render = zoo.Masked.render

        def __init__(self, render_mode=None, label=""):
            self.render_mode = render_mode

    settings = SMALL | {"world.label": HOSTILE}
    run = heedful.train(Rude, "symbol", steps=1, settings=settings, out="run", progress=False)
    run.audit(episodes=2)
    page = visit(run.path / "report.html")
    assert page.locator("#agent option").all_inner_texts() == [HOSTILE, "=1+1"]
    assert page.locator("b, img[src=x]").count() == 0 and HOSTILE in page.text_content("#origin")
    assert "Delayed influence was skipped" in page.inner_text(".verdict")
    assert page.locator(".world [data-agent]").count() == 2
    page.fill("#time", "2")
    assert page.locator(".world .signal").count() == 2
    assert page.locator(".picture").evaluate("async i => (await i.decode(), i.naturalWidth)") == 40
    assert cli("render", "run", "--out=a.gif")[0] == 0  # which needs no --trust
    with Image.open("a.gif") as gif:
        gif.seek(3)
        assert gif.convert("L").getpixel((5, 5)) == pytest.approx(180, abs=6)
    assert "<b>" not in run._repr_html_() and run._repr_html_().startswith("<iframe sandbox")


def test_a_replay_holds_observations_in_the_worlds_own_units():
    class Late(zoo.Base):
        def observation_space(self, agent):
            return zoo.spaces.Box(0, np.inf, (1,), np.float64)

        def see(self, agent):
            return np.array([1.7e9 + self.time / 4])

    run = heedful.train(Late, "random", settings={"train.eval_episodes": 1}, **QUIET)
    seen = run.replay().arrays["observation"][:, 1, 0]
    assert seen.tolist() == [1.7e9, 1.7e9 + 0.25, 1.7e9 + 0.5, 1.7e9 + 0.75]


def test_a_broken_renderer_costs_only_the_frames(caplog):
    class Blind(zoo.Masked):
        def render(self):
            raise OSError("no display")

    run = heedful.train(Blind, "random", settings={"train.eval_episodes": 1}, progress=False)
    assert "no display" in caplog.text and (run.path / "report.html").exists()
    assert not run.replay().pictures and run.replay().arrays["score"][-1] == 8


def test_a_gif_draws_the_scene_under_the_runs_own_settings(run, cli):
    assert cli("render", run.path, "--out=team.gif")[0] == 0
    with Image.open("team.gif") as gif:
        assert gif.n_frames == 30
        gif.seek(12)
        x, y, _ = run.replay().arrays["layer.5"][12, 4] * 360 / 70
        assert gif.convert("RGB").getpixel((x, y)) == pytest.approx((0, 114, 178), abs=25)
    assert "exists" in cli("render", run.path, "--out=team.gif")[2]
    assert "is no .gif" in cli("render", run.path, "--out=team.png")[2]


def test_an_unfinished_run_gets_a_report_and_a_current_one_loads_no_jax(run, visit, cli):
    folder = Path(shutil.copytree(run.path, "run"))
    for path in [folder / "result.json", folder / "report.html", max(folder.glob("checkpoints/*"))]:
        path.unlink()
    assert cli("report", folder)[0] == 0
    assert Replay.of(folder).about["trained_steps"] == run.log[-2]["steps"]
    assert "Unfinished" in visit(folder / "report.html").inner_text("#results")
    code = (
        "import sys, heedful.cli as c; c.main(['report', 'run']); assert 'jax' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
    assert (folder / "charts" / "curves.pdf").read_bytes().startswith(b"%PDF")
    assert "neither a run nor a comparison" in cli("report", ".")[2]


def test_latex_keeps_text_as_text():
    row = handmade.table_row(method=r"\input{x}_1%", score=-1.5, ci=[-2, 3])
    row |= {"bits_per_step": 0, "seed_scores": [-2, -1]}
    tables.write_latex(Path("t.tex"), {"rows": [row], "seeds": [0, 1]})
    line = r"\textbackslash{}input\{x\}\_1\% & $-$1.5 & $-$2 to 3 & $-$2, $-$1 & 0 \\"
    assert Path("t.tex").read_text().splitlines()[4] == line


@pytest.mark.parametrize("name", registry.BUILT_IN["world"])
def test_every_scene_has_each_agent_within_its_bounds(name):
    world = registry.load("world", name)()

    def agents(key):
        state, now = world.step(world.reset(key)[0], np.zeros(world.spec.agents, int), key)
        scene = world.scene(state, canonical(now))
        assert len(scene.actions) == world.spec.actions
        return scene.agents.at / np.array([[scene.width, scene.height]]), canonical(now).alive

    at, alive = compiled(jax.vmap(agents))(jax.random.split(make_key(0, 0), 8))
    assert alive.any() and (at[alive] > 0).all() and (at[alive] < 1).all()
