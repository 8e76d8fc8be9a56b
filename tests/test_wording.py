"""Figures and sentences say what was measured."""

import handmade
import numpy as np
import pytest

from heedful.report import charts, numbers, terminal
from heedful.report.verdict import sentences

BENEFIT = {"gain": 2.0, "ci": [1.0, 3.0], "scores": [3, 3], "silent_scores": [1, 1]}


def verdict(**more):
    return " ".join(sentences(handmade.audit(**more)))


@pytest.fixture
def shown(capsys):
    """The terminal's lines for a result, by their names."""

    def show(result):
        terminal.show_result(result)
        lines = [line.partition("  ") for line in capsys.readouterr().out.splitlines()]
        return {name: text.strip() for name, _, text in lines}

    return show


@pytest.mark.parametrize(
    ("value", "text"),
    [(1.73e-4, "0.000173"), (-2e-12, "-2e-12"), (-0.0, "0"), (1234.56, "1,234.6"), (np.nan, "-")],
)
def test_only_0_reads_as_0(value, text):
    assert numbers.number(value) == text


def test_close_values_get_the_digits_that_tell_them_apart():
    assert numbers.interval([100_000.01, 100_000.04]) == "100,000.01 to 100,000.04"
    assert numbers.interval([0.99991, 0.99997]) == "0.99991 to 0.99997"
    assert numbers.interval([0.3, 0.1 + 0.2]) == "0.3 to 0.3"
    assert numbers.numbers([50.004, None, 50.001, 20.004]) == ["50.004", "-", "50.001", "20.0"]


def test_rounding_noise_reads_as_0():
    assert [numbers.nats(value) for value in (3e-8, 4.26e-4)] == ["0", "0.00043"]
    totals = np.cumsum(np.float32([1e-9, 0.1, 0.6, -0.7]))
    assert totals[-1] and numbers.running_totals(totals) == ["1e-09", "0.1", "0.7", "0"]


def test_the_progress_line_shows_a_small_score(capsys, monkeypatch):
    monkeypatch.setattr(terminal, "QUIET_SECONDS", -1)
    with terminal.progress("run", shown=True) as update:
        update(1, 10, 4.98e-4)
    assert "score 0.000498" in capsys.readouterr().err


def test_a_metric_replaces_no_line_in_the_terminal(shown):
    names = ["score", "run", "trained", "bits sent", "metrics.score", "won"]
    lines = shown(handmade.result(9.0, metrics=dict.fromkeys(names, -4) | {"odd": None}, run="r"))
    assert lines["score"] == "9 (sd 0.5 over 1,200 episodes)" and lines["run"] == "r"
    assert lines["odd"] == "-"
    assert [name for name, text in lines.items() if text == "-4"] == [
        *("metrics.metrics.score", "metrics.run", "metrics.trained", "metrics.bits sent"),
        *("metrics.score", "won"),
    ]


def test_the_terminal_says_if_a_run_was_stopped_early(shown):
    assert shown(handmade.result())["trained"] == "1,000 steps at 50 a second"
    stopped = shown(handmade.result(steps=400, stopped_early=True))
    assert stopped["trained"] == "400 steps at 50 a second, stopped early by a callback"


def test_agent_scores_are_shown_where_they_tell_something(shown):
    def line(score, each):
        return shown(handmade.result(score, agent_scores=each)).get("agent scores")

    assert line(4.0, {"a": 2.0, "b": 2.0}) is None
    assert line(4.0, {"a": 1.0, "b": 3.0}) == "a: 1, b: 3"
    assert line(2.0, {"a": 2.0, "b": 2.0}) == "a: 2, b: 2"  # only one is in the team
    crowd = {f"n{index}": float(index) for index in range(9)}
    assert line(36.0, crowd) == "from 0 (n0) to 8 (n8), median 4, over 9 agents"


def test_a_zero_sum_asks_for_a_team_and_is_no_verdict_on_messages(shown):
    lines = shown(handmade.result(3e-9, score_std=1e-8, scores_cancel=True))
    assert lines["score"].startswith("0 (sd 0 ") and "train.team" in " ".join(lines)
    assert "shows no need" in verdict()
    text = verdict(scores_cancel=True, benefit=BENEFIT)
    assert "0 whatever they do" in text and "train.team" in text
    assert "no need" not in text and "silence" not in text


@pytest.mark.parametrize(
    ("influence", "untrained", "counted"),
    [
        ([[0, 0.0014], [0.23, 0]], 0, 1),
        ([[0, 0.03], [0.23, 0]], 0, 2),
        ([[0, 0.03], [0.23, 0]], 0.02, 1),
        ([[0, 0.0008], [0.0009, 0]], 0, 0),
    ],
)
def test_the_text_and_the_colours_count_the_same_links(influence, untrained, counted):
    audit = handmade.audit(influence=influence, untrained_influence=untrained)
    assert (f"on {counted} of 2 links" if counted else "No agent's") in sentences(audit)[0]
    assert np.count_nonzero(charts.influence(audit).axes[0].images[0].get_array()) == counted


def test_the_goal_sentence_describes_one_pair():
    goals = {"with_message": [[0, 1], [0.98, 0]], "without": [[0, 1], [0.56, 0]]}
    assert "b pursues a's goal with chance 98%; with another, 56%." in verdict(goals=goals)
    assert "No message changes" in verdict(goals=goals | {"without": goals["with_message"]})
    goals["without"][0][1] = 0  # a greater change, but seen only three times
    samples = {"linked": [[0, 500], [500, 0]], "raised": [[0, 3], [500, 0]]}
    assert "b pursues a's goal" in verdict(goals=goals, samples=samples)


def test_a_silent_team_gets_no_verdict_on_talking():
    assert "silence is unknown" in verdict()
    for benefit in (None, BENEFIT):
        text = verdict(is_silent=True, benefit=benefit)
        assert text == "This team is silent, so it has no messages to audit."


def test_the_benefit_names_its_terms():
    terms = {"steps": 200_000, "silent_memory": True, "missing_seeds": 0}
    fair = verdict(benefit=BENEFIT | terms)
    assert "by 2 (1 to 3) after 200,000 steps of training each. Influence" in fair
    unfair = verdict(benefit=BENEFIT | terms | {"silent_memory": False, "missing_seeds": 2})
    assert "had no memory" in unfair and "leaves out 2 runs" in unfair
    assert "by 2 (1 to 3). Influence" in verdict(benefit=BENEFIT)


def test_changed_code_is_named():
    assert "trained with: world.py, maps.py." in verdict(code_differs=["world.py", "maps.py"])
    assert "code" not in verdict(code_differs=[])
