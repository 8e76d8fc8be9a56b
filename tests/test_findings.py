"""What is made from a folder: its tables, its page and its files for other tools."""

import csv
import json
import os
from pathlib import Path

import handmade
import numpy as np
import pytest
import safetensors.numpy
from handmade import log, result, strict_json

from heedful.report import (
    audits,
    charts,
    marl_eval,
    page,
    rebuild,
    tables,
    tabulation,
    tensorboard,
    terminal,
)
from heedful.runs import replays
from heedful.runs.replays import Replay

RESERVED = ["score", "method", "bits", "return", "step_count", "ci_low", "seed_0", "world.size"]


def csv_lines(table):
    tables.write_csv(Path("t.csv"), table)
    return list(csv.reader(Path("t.csv").read_text().splitlines()))


def for_marl_eval(folder):
    """Its algorithms, which must meet the conditions of marl-eval's `DiagnoseData`."""
    marl_eval.write(Path("m.json"), folder, tabulation.table_of(folder))
    algorithms = strict_json(Path("m.json").read_text())["heedful"]["w"]
    assert len({name.lower() for name in algorithms if "," not in name}) == len(algorithms)
    runs = [run for each in algorithms.values() for run in each.values()]
    assert len({tuple(each) for each in algorithms.values()}) == 1
    assert len({tuple(run) for run in runs}) == 1
    points = [point for run in runs for point in run.values()]
    assert len({frozenset(point) - {"step_count"} for point in points}) == 1
    return algorithms


def test_a_table_keeps_small_scores_and_close_ones():
    folder = handmade.comparison([{"label": name} for name in ("small", "big", "bigger")])
    for row, scores in enumerate([(1.7e-4, 1.8e-4), (5000.01, 5000.01), (5000.04, 5000.04)]):
        for seed, score in enumerate(scores):
            each = {"a": score, "b": seed}
            handmade.run(f"{row}/{seed}", result=result(score, agent_scores=each))
    table = tabulation.table_of(folder)
    _, small, big, bigger = tables.grid(table)
    assert small[:4] == ["small", "0.000175", "0.000111 to 0.000239", "0.00017, 0.00018"]
    assert (big[1], bigger[1]) == ("5,000.01", "5,000.04")
    assert table["rows"][1]["agent_scores"] == {"a": 5000.01, "b": 0.5}
    assert [line[1] for line in csv_lines(table)] == ["label", "small", "big", "bigger"]


def test_a_metric_takes_no_reserved_column_and_may_have_no_value():
    folder = handmade.comparison([{"settings": {"world.size": 3}}])
    metrics = dict.fromkeys([*RESERVED, "norm_return", "my_step_count", "won", "Won"], -4.0)
    for seed, odd in enumerate([{"gap": None, "old": np.nan}, {"gap": 1.0, "old": 1.0}]):
        finished = result(9.0, metrics=metrics | odd)
        handmade.run(f"0/{seed}", log=log(1000, 2, **metrics, **odd), result=finished)
    table = strict_json(json.dumps(tabulation.table_of(folder)))
    for header, line in (tables.grid(table), csv_lines(table)):
        cells = dict(zip(header, line, strict=True))
        assert float(cells["score"]) == 9 and cells["gap"] == cells["old"] in ("", "-")
        assert all(float(cells[f"metrics.{name}"]) == -4 for name in RESERVED)
    point = for_marl_eval(folder)["dial world.size=3"]["seed_0"]["step_2"]
    assert point.pop("step_count") == 1000 and point.pop("return") == [10]
    assert len({name.lower() for name in point}) == len(metrics) == len(point)
    assert not [name for name in point if "step_count" in name or name == "norm_return"]


def test_marl_eval_gets_the_steps_that_every_run_has():
    folder = handmade.comparison([{"label": "long, slow"}, {"label": "Long; slow"}])
    for seed in (0, 1):
        handmade.run(f"0/{seed}", log=log(1600, 8), result=result(16.0))
        late = log(800, 8, own=1.0)
        for row in late[: 2 + seed]:
            row["score"] = None
        handmade.run(f"1/{seed}", log=late, result=result(8.0))
    algorithms = for_marl_eval(folder)
    assert len(algorithms) == 2
    for runs, final in zip(algorithms.values(), (16, 8), strict=True):
        *steps, last = runs["seed_1"].values()
        assert steps == [{"step_count": 100 * n, "return": [n]} for n in (4, 6, 8)]
        assert last == {"return": [final]}


@pytest.mark.parametrize(("unfinished", "kept"), [(0, {"seed_1": 1}), (1, {"run_1": 1})])
def test_marl_eval_skips_runs_that_failed_or_are_unfinished(unfinished, kept):
    folder = handmade.comparison([{"label": name} for name in ("x", "y", "never began")])
    handmade.run("0/0", log=log(100, 1), failure={"error": "no"})
    handmade.run("0/1", log=log(400, 4), result=result(1.0))
    handmade.run(f"1/{unfinished}", log=log(200, 2))
    handmade.run(f"1/{1 - unfinished}", log=log(400, 4), result=result(2.0))
    algorithms = for_marl_eval(folder)
    assert list(algorithms) == ["x", "y"]
    runs = algorithms["x"].items()
    assert {name: run["absolute_metrics"]["return"][0] for name, run in runs} == kept
    assert all("step_4" in run for _, run in runs)


def test_a_failed_run_is_shown_with_its_cause(visit, capsys):
    rows = [{"settings": {"channel.drop": n}, "label": f"drop {n}"} for n in (0, 1)]
    folder = handmade.comparison(rows, seeds=(3, 4))
    handmade.run("0/3", log=log(1000, 5), result=result(2.0)).path.joinpath("run.json").unlink()
    handmade.run("0/4", log=log(200, 1), failure={"error": "<b>NaN</b>\nin a reward"})
    for seed in (3, 4):
        Path(f"1/{seed}").mkdir(parents=True)
        Path(f"1/{seed}/failure.json").write_text('{"error": "Killed."}')
    table = tabulation.table_of(folder)
    assert table["rows"][0]["failures"] == [{"seed": 4, "error": "<b>NaN</b>\nin a reward"}]
    assert [line[-1] for line in csv_lines(table)] == ["failed_seeds", "4", "3 4"]
    terminal.show_table(table | {"out": "."})
    assert "drop 0, seed 4 failed:\n  <b>NaN</b>\n  in a reward" in capsys.readouterr().out
    text = visit(rebuild.rebuild(folder, load=None)).inner_text("#results")
    assert "<b>NaN</b>" in text and "drop 1, seeds 3, 4\nKilled." in text
    assert "Unfinished" not in text and r"& seeds 3, 4 \\" in Path("table.tex").read_text()
    mean = charts.curves(folder, table, "score").axes[0].lines[-1]
    assert mean.get_xdata()[-1] == 1000  # not cut short where the other seed failed
    assert charts.against(table | {"rows": table["rows"][1:]}, "channel.drop") is None


def test_labelled_rows_still_form_a_line_for_each_method():
    rows = [
        handmade.table_row(method="f", settings={"k": k}, label=f"f k={k} #{n}", score=n + k)
        for n in (10, 20)
        for k in (1, 2)
    ]
    lines = charts.against({"rows": rows}, "k").axes[0].containers
    assert sorted(list(line[0].get_ydata()) for line in lines) == [[11, 12], [21, 22]]


@pytest.mark.parametrize(("method", "speed"), [("scripted", 0.0), ("random", 50.0)])
def test_the_grey_baseline_is_the_row_that_never_trained(method, speed):
    rows = [handmade.table_row(method=method, steps_per_second=speed)]
    rows.append(handmade.table_row(settings={"k": 1}))
    level = charts.against({"rows": rows}, "k").axes[0].lines[-1]
    assert level.get_label() == method and (level.get_color() == "grey") == (speed == 0)


@pytest.mark.parametrize(("method", "is_silent"), [("il", True), ("random", True), ("dial", False)])
def test_an_old_audit_is_read_with_the_keys_that_it_lacks(method, is_silent):
    run = handmade.run("run", method, audit=handmade.old_audit(), result=result())
    assert run.audit() == handmade.audit(method=method, is_silent=is_silent, trained_steps=None)
    run.write_audit(newer := handmade.audit(method=method, is_silent=not is_silent))
    assert run.audit() == newer


def test_a_result_and_a_log_are_read_as_they_were_written():
    evaluated = {"own_loss": 0.5, "eval": result(score=None)}
    rows = [row | evaluated for row in log(1000, 2)]
    run = handmade.run("run", log=rows, result=result(3, from_a_later_release=1))
    assert json.dumps(run.log()) == json.dumps(rows)
    assert json.dumps(run.result()) == run.result_file.read_text()


def test_a_page_says_if_its_run_was_stopped_early(visit):
    run = handmade.run("run", steps=400, result=result(steps=400, stopped_early=True))
    text = visit(page.write(run.path)).inner_text("#results")
    assert "Stopped early." in text and "400 of 1,000 steps" in text and "Unfinished" not in text
    run.write_result(result())
    assert "Stopped early" not in page.write(run.path).read_text()


def test_a_comparison_opens_beside_the_team_that_was_trained_in_silence(visit):
    labels = ["untrained", "il that talks", "quiet", "last"]
    folder = handmade.comparison([{"label": label} for label in labels], seeds=[0])
    talk = {"arrived": np.ones((20, 2, 2), bool)}
    for row, (steps, arrays) in enumerate([(0, {}), (1000, talk), (1000, {}), (1000, talk)]):
        run = handmade.run(f"{row}/0", steps=steps, result=result(steps=steps))
        handmade.replay(trained_steps=steps, **arrays).save(run.path)
    chosen = visit(page.write(folder)).locator(".method option:checked")
    assert chosen.all_text_contents() == ["last", "quiet"]


@pytest.mark.parametrize(("controls", "cells"), [(0, ["50%", "50%"]), (1, ["50%", "0.50"])])
def test_only_a_control_is_shown_as_one_whatever_the_actions_are_called(visit, controls, cells):
    run, replay = handmade.run("run", result=result()), handmade.replay()
    spec = handmade.RECORD["spec"] | {"controls": controls}
    (run.path / "run.json").write_text(json.dumps(handmade.RECORD | {"spec": spec}))
    Replay(replay.about | {"outline": ["control tower", "turn"]}, replay.arrays).save(run.path)
    assert visit(page.write(run.path)).locator(".choice td").all_inner_texts() == cells


@pytest.mark.parametrize(
    ("steps", "is_finished", "older", "title"),
    [
        (1000, True, "audit", "at training step 1,000"),
        (400, True, "result", "at training step 400, not final"),
        (1000, False, "audit", "at training step 1,000, not final"),
        (None, True, "result", "at training step 1,000"),
        (None, True, "audit", "at an unknown step, not final"),
        (None, False, "audit", "at an unknown step, not final"),
    ],
)
def test_an_audit_is_final_only_at_a_finished_runs_last_step(steps, is_finished, older, title):
    audit = handmade.audit(trained_steps=steps) if steps else handmade.old_audit()
    run = handmade.run("run", audit=audit, result=result())
    os.utime(run.path / f"{older}.json", (0, 0))
    if not is_finished:
        (run.path / "result.json").unlink()
    assert audits.stored(run).stage.title == title


@pytest.mark.parametrize("damage", [b"", b"\xff", b"{}", b"[1]", b'{"influence": 1, "agents": 2}'])
def test_a_damaged_audit_stops_no_report(damage, caplog):
    run = handmade.run("run", result=result())
    (run.path / "audit.json").write_bytes(damage)
    assert "Do the messages matter" not in page.write(run.path).read_text()
    assert "audit.json is damaged" in caplog.text


def test_a_runs_page_gives_its_spread_its_agents_and_the_step_of_each_finding(visit):
    finished = result(4.98e-4, score_std=2e-5, agent_scores={"<i>": 4e-4, "b": 9.8e-5})
    run = handmade.run("run", result=finished, audit=handmade.audit(trained_steps=400))
    handmade.replay(trained_steps=600, score=np.full(20, 1.73e-4, "f")).save(run.path)
    shown = visit(page.write(run.path))
    assert shown.locator("#results td").all_inner_texts() == ["0.000498", "2e-05", "1,200", "8"]
    assert shown.inner_text("#agent-scores") == "Agent scores. <i>: 0.0004, b: 9.8e-05"
    assert shown.inner_text(".score") == "score 0.000173"
    assert "on 1 of 2 links" in shown.inner_text(".verdict")
    assert "not final: the run was unfinished" in shown.inner_text("#results .notice")
    assert "step 400, not final" in shown.inner_text("#charts figcaption")
    assert "step 600, not final" in shown.inner_text(".when")


def test_a_replay_names_and_colours_only_a_sender_who_changes_the_bars(visit):
    influence, without = np.zeros((20, 2, 2), "f"), np.full((20, 2, 2), 0.5, "f")
    for step, nats, chance in [(0, 0.5, 0.9), (6, 0.004, 0.54), (12, 0.4, 0.501), (18, np.nan, 0)]:
        influence[step, 0, 1], without[step, 0] = nats, (chance, 1 - chance)
    replay = handmade.replay(influence=influence, without=without, arrived=influence != 0)
    run = handmade.run("run", result=result())
    Replay(replay.about | {"note": np.nan}, replay.arrays).save(run.path)
    strict_json(safetensors.numpy.load_file(run.path / replays.FILE)["about"].tobytes())
    shown = visit(page.write(run.path))
    strict_json(shown.text_content("#replays"))
    assert shown.locator(".moments button").all_inner_texts() == ["Step 1: 1 → 0, 0.5 nats"]
    assert shown.inner_text(".when") == "Recorded at training step 1,000."
    red = "c => c.getContext('2d').getImageData(1, 0, 1, 1).data[0]"
    for step in (0, 6, 12, 18):
        shown.fill("#time", str(step))
        is_named = "without b" in shown.inner_text(".choice")
        is_coloured = shown.locator(".map canvas").evaluate(red) != 244
        assert is_named == is_coloured == shown.locator(".world .arrow").count() == (step == 0)


@pytest.mark.parametrize(
    ("first", "kind", "text"),
    [(1.7e9 + 0.25, "d", "1700000001.25, 0.000123"), (5001.5, "f", "5002.5, 0.000123")],
)
def test_a_page_shows_how_a_large_observation_moves(visit, first, kind, text):
    seen = np.full((20, 2, 2), 1.23e-4, kind)
    seen[..., 0] = first + np.arange(20)[:, None]
    run = handmade.run("run", result=result())
    handmade.replay(observation=seen).save(run.path)
    shown = visit(page.write(run.path))
    shown.fill("#time", "1")
    assert shown.inner_text(".sees p") == text


def test_a_replay_with_any_bad_byte_counts_as_none():
    replay, file = handmade.replay(steps=1), Path(replays.FILE)
    replay.save(Path())
    assert Replay.of(Path()).about == replay.about
    whole = file.read_bytes()
    for index, byte in enumerate(whole):
        for bad in (byte ^ 1, byte ^ 0xFF):
            file.write_bytes(whole[:index] + bytes([bad]) + whole[index + 1 :])
            assert Replay.of(Path()) is None, index


def test_a_replay_of_release_0_1_opens_unless_a_part_is_missing():
    replay = handmade.replay()
    about = np.frombuffer(json.dumps(replay.about).encode(), np.uint8)
    whole = safetensors.numpy.save(replay.arrays | {"about": about})
    Path(replays.FILE).write_bytes(whole)
    assert Replay.of(Path()).about == replay.about
    for name in (b"trained_steps", b"score", b"about"):
        Path(replays.FILE).write_bytes(whole.replace(name, name.upper()))
        assert Replay.of(Path()) is None


def test_tensorboard_replaces_only_its_own_events():
    events = pytest.importorskip("tensorboardX.proto.event_pb2")
    run = handmade.run("run", log=log(1000, 1, score=-4.0, steps=3.0, gap=None, old=np.nan))
    theirs = [run.path / "tensorboard" / name for name in ("notes.txt", "events.out.tfevents.1.pc")]
    earlier = run.path / "tensorboard" / f"events.out.tfevents.2.pc{tensorboard.SUFFIX}"
    earlier.parent.mkdir()
    for file in [*theirs, earlier]:
        file.touch()
    with tensorboard.writer(run, wanted=True):
        pass
    (own,) = set(earlier.parent.iterdir()) - set(theirs)
    assert all(file.exists() for file in theirs) and own != earlier
    assert own.name.endswith(tensorboard.SUFFIX)
    rest, scalars = own.read_bytes(), {}
    while rest:  # a record is a length, a checksum, an event and another checksum
        end = 12 + int.from_bytes(rest[:8], "little")
        values = events.Event.FromString(rest[12:end]).summary.value
        scalars |= {value.tag: value.simple_value for value in values}
        rest = rest[end + 4 :]
    assert (scalars.pop("seconds"), scalars.pop("episodes")) == (20, 10)
    assert scalars == {"score": 10, "metrics/score": -4, "metrics/steps": 3}
