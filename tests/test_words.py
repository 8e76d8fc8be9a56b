"""How sampled words are learnt: by their listeners' gradient, by reward, or by manipulation."""

import json
from dataclasses import dataclass

import jax
import numpy as np
import pytest
from probes import LEARNS, QUIET, SMALL, Secret, collected, learner_of, lively, team_of

import heedful
from heedful.methods.ic3net import IC3Net
from heedful.methods.symbol import Symbol
from heedful.runs import migrations
from heedful.training import influence_reward
from heedful.training.critics import initial_params
from heedful.training.losses import recomputed
from heedful.xla.options import compiled

PAIR = Secret(agents=2, steps=20)
WORD_ROWS = slice(2, -1)  # of the last layer, between the two actions and the value


def played(method, measure, steps=6):
    """Give `measure(learner, params, state, transitions)`, for a team with separate weights."""
    team = team_of(PAIR, method, shared=False)
    learner, params = learner_of(PAIR, team), lively(team, seed=1)

    def run(params):
        began, rollout = collected(learner, params, steps, 3)
        return measure(learner, params, began.team_state, rollout.transitions)

    return jax.device_get(compiled(run)(params))


@pytest.mark.parametrize("gradient", [True, False])
def test_exactly_one_symbol_crosses_the_link_and_a_gradient_only_if_asked(gradient):
    def measure(learner, params, state, steps):
        def listener(params):
            output = recomputed(learner.objective, params, state, steps)[0]
            return output.policy.probs[:, :, 1, 0].sum(), output.talk.packets.message.payload

        slopes, payloads = jax.grad(listener, has_aux=True)(params)
        return slopes.network.heads.weight[0, WORD_ROWS], payloads[:, :, 0], steps.decision.choice

    speakers_slope, payloads, choices = played(Symbol(symbols=3, gradient=gradient), measure)
    np.testing.assert_array_equal(payloads[1:], np.eye(3)[choices[:-1]])
    assert speakers_slope.any() == gradient


@pytest.mark.parametrize(
    ("method", "by_gradient", "by_reward"),
    [
        (Symbol(), [1, 0.75, 0], [0, 0.25, 1]),
        (Symbol(manipulation_reward=1), [1, 0.75, 0], [1, 1, 1]),
    ],
)
def test_the_listeners_gradient_gives_way_to_reward(method, by_gradient, by_reward):
    def measure(learner, params, state, steps):
        def both(params, progress):
            output = recomputed(learner.objective, params, state, steps, progress)[0]
            return output.policy.probs[-1, :, 1, 0].sum(), output.log_prob[-1, :, 0].sum()

        slopes = jax.vmap(jax.jacrev(both), (None, 0))(params, np.float32([0, 0.25, 1]))
        return [each.network.heads.bias[:, 0, WORD_ROWS.start] for each in slopes]

    # Over two steps, so that no word is passed on.
    of_listener, of_chance = played(method, measure, steps=2)
    np.testing.assert_allclose(of_listener / of_listener[0], by_gradient, atol=1e-5)
    np.testing.assert_allclose(of_chance / of_chance[-1], by_reward, atol=1e-5)


@pytest.mark.parametrize(("gradient", "options"), [(True, 2), (False, 2 * 3)])
def test_words_get_an_entropy_bonus_only_without_the_gradient(gradient, options):
    team = team_of(PAIR, Symbol(3, gradient))
    learner = learner_of(PAIR, team, learning_rate=0)

    def entropy(params):
        rollout = collected(learner, params, 8, 4)[1]
        return learner.learn(learner.start(params, np.uint32(0)), rollout, 0)[1].terms["entropy"]

    # A new team is all but uniform over its two actions and three words.
    assert compiled(entropy)(initial_params(team, 0)) == pytest.approx(np.log(options), abs=0.01)


def test_the_listeners_loss_is_what_the_other_word_would_fail_to_change():
    def measure(learner, params, state, steps):
        def chances(words):
            changed = steps._replace(decision=steps.decision._replace(choice=words))
            return recomputed(learner.objective, params, state, changed)[0].policy.probs[1:]

        def loss(params):
            return influence_reward.listening_loss(learner.game.team, params, state, steps)

        words = steps.decision.choice
        return *jax.value_and_grad(loss)(params), chances(words), chances(1 - words)

    loss, slopes, real, other = played(Symbol(manipulation_loss=3), measure)
    nats = (real * np.log(real / other)).sum(-1)
    assert nats.mean() > 0.005
    assert loss == pytest.approx(3 * np.maximum(1 - nats, 0).mean(), abs=1e-4)
    assert slopes.network.reader.other.weight.any()
    assert not slopes.network.heads.weight[:, WORD_ROWS].any()


def test_a_speaker_that_is_never_paid_learns_words_only_from_the_gradient():
    def score(gradient):
        settings = LEARNS | {"world.agents": 2, "method.gradient": gradient}
        return heedful.train(Secret, "symbol", steps=60_000, settings=settings, **QUIET).result

    # Guessing gets 2, and the first of four steps comes before any word.
    assert score(True)["score"] > 3.3 and score(False)["score"] < 2.6


def test_the_listeners_loss_raises_manipulation_and_then_fades():
    settings = LEARNS | {"method.gradient": False, "method.manipulation_loss": 3, "world.pay": 0}
    log = heedful.train(Secret, "symbol", steps=30_000, settings=settings, **QUIET).log
    assert log[0]["attention_manipulation"] < 0.01
    assert log[len(log) // 2]["attention_manipulation"] > 0.5
    assert log[0]["listening_loss"] > 2 and log[-1]["listening_loss"] == 0


@dataclass(frozen=True)
class GateWithGradient(IC3Net):
    straight_through = True


@pytest.mark.parametrize(
    ("method", "settings", "cause"),
    [
        ("symbol", {"method.manipulation_loss": 1, "channel.noise": 0.1}, "no channel.noise"),
        (GateWithGradient, {}, "straight_through, which needs words"),
    ],
)
def test_what_cannot_teach_words_is_refused(method, settings, cause):
    with pytest.raises(heedful.UsageError, match=cause):
        heedful.train(Secret, method, steps=1, settings=SMALL | settings, **QUIET)


def test_a_symbol_run_of_an_earlier_format_keeps_learning_from_reward(request):
    record = json.loads((request.path.parent / "stored/format-2/run.json").read_text())
    record["method"], record["settings"]["method"] = "symbol", {"symbols": 2}
    assert not Symbol(**migrations.run_from_format_2(record)["settings"]["method"]).gradient
