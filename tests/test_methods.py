"""Each method's equation in plain NumPy, and what must hold for all of them."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from probes import TALKERS, Secret, converse, lively, team_of, valued
from scipy.special import expit, softmax

from heedful.config import registry
from heedful.env.arrays import make_key
from heedful.evaluation.audit_player import AuditPlayer
from heedful.evaluation.episodes import EpisodeSource
from heedful.evaluation.recording import Recorder
from heedful.methods import Cues, Heard, Inbox, Sizes
from heedful.play.game import Game
from heedful.team.channels import Mute

RNG = np.random.default_rng(0)
OBSERVATIONS = RNG.normal(size=(3, 3, 2)).astype("f")
M = RNG.uniform(-1, 1, (4, 6)).astype("f")  # agent 0 listens; agent 2's message is lost
ARRIVED, LINKED = np.array([0, 1, 0, 1], bool), np.array([0, 1, 1, 1], bool)


def hear(name, **settings):
    method = registry.load("method", name)(**settings)
    weights = method.build(Sizes(thought=6, agents=4), np.random.default_rng(0))
    heard = method.receive(weights, M[0], Inbox(M, ARRIVED, LINKED, M[0]))
    return heard.content, {name: layer.weight for name, layer in weights.items()}


def close(ours, expected):
    np.testing.assert_allclose(ours, expected, atol=1e-3)


def test_the_plain_methods():
    close(hear("commnet")[0], (M[1] + M[3]) / 2)
    close(hear("ic3net")[0], (M[1] + M[3]) / 3)
    close(hear("dial", by_sender=False)[0], M[1] + M[3])
    for name in ("dial", "signal", "symbol"):
        close(hear(name)[0], np.concatenate([0 * M[0], M[1], 0 * M[2], M[3]]))


@pytest.mark.parametrize(("kernel", "sign"), [("nearest", -1), ("farthest", 1)])
def test_vain(kernel, sign):
    weights = softmax([sign * np.sum((M[0, :2] - M[j, :2]) ** 2) for j in (1, 3)])
    close(hear("vain", key_width=2, kernel=kernel)[0], weights @ M[[1, 3], 2:])


@pytest.mark.parametrize("name", ["amp", "samp"])
@pytest.mark.parametrize("context", [False, True])
@pytest.mark.parametrize("on_cpu", [True, False])
def test_additive_attention(name, context, on_cpu, monkeypatch):
    monkeypatch.setattr("heedful.methods.types.on_cpu", lambda: on_cpu)
    ours, w = hear(name, width=None, context=context)
    terms = [
        expit(w["v"] @ np.tanh(w["W"] @ M[0] + w["U"] @ M[j]))
        * (np.maximum(w["P"] @ M[0] + w["Q"] @ M[j], 0) if context else M[j])
        for j in (1, 3)
    ]
    close(ours, sum(terms))


def test_samps_floor_is_the_least_weight():
    weights = registry.load("method", "samp")(floor=0.2).weigh(jnp.array([-50.0, 0, 50]))
    close(weights, [0.2, 0.6, 1])


def test_tarmac_attends_to_itself_too():
    ours, w = hear("tarmac", key_width=2, width=4)
    close(ours, softmax(M[[0, 1, 3], :2] @ (w["query"] @ M[0]) / 2**0.5) @ M[[0, 1, 3], 2:])


def test_samps_loss_is_the_cross_entropy():
    heard = Heard(None, None, jnp.log(jnp.array([3.0, 3.0])))  # weights of 3/4
    loss = registry.load("method", "samp")().loss(heard, jnp.array([True, False]))
    close(loss, -np.log([0.75, 0.25]))


def test_dial_is_noisy_in_training_and_sends_hard_bits_after():
    dial = registry.load("method", "dial")(bits=4000)
    weights = dial.build(Sizes(2, 2), RNG)
    soft, hard = (
        dial.send(weights, jnp.array([1.0, -1]), Cues(None, None, make_key(0, 0), training)).payload
        for training in (True, False)
    )
    assert np.std(np.log(soft / (1 - soft))) == pytest.approx(2, abs=0.1)
    np.testing.assert_array_equal(hard, weights["say"].weight @ [1, -1] > 0)


@pytest.mark.parametrize(("name", "learns_from_reward"), [("amp", True), ("samp", False)])
def test_only_amps_attention_gets_the_rewards_gradient(name, learns_from_reward):
    team = team_of(Secret(), name)
    value = jax.jit(jax.grad(lambda params: valued(team, params, OBSERVATIONS).sum()))
    gradient = value(lively(team)).network.method
    assert gradient["v"].weight.any() == learns_from_reward
    assert gradient["say"].weight.any()


@pytest.mark.parametrize("name", TALKERS)
def test_agents_reach_each_other_through_the_channel_alone(name):
    team = team_of(Secret(), name, memory="gru", shared=False)
    params, changed = lively(team), OBSERVATIONS.copy()
    changed[:, 1:] *= -4

    @jax.jit
    def policy_of_first(observations, cut):
        mute = Mute(jnp.full((3, 3), cut))
        return converse(team, params, observations, "greedy", mute).policy.log_probs[:, 0]

    np.testing.assert_array_equal(
        policy_of_first(OBSERVATIONS, True), policy_of_first(changed, True)
    )
    assert (policy_of_first(OBSERVATIONS, False) != policy_of_first(changed, False)).any()


@pytest.mark.parametrize("name", TALKERS)
@pytest.mark.parametrize(("agents", "channel"), [(1, {}), (3, {"range": 0})])
def test_an_empty_inbox_is_exactly_0_with_finite_gradients(name, agents, channel):
    team = team_of(Secret(agents=agents), name, channel)

    def value(params):
        output = converse(team, params, OBSERVATIONS[:, :agents], "train")
        return output.heads.spare.sum(), output.talk.heard.content

    gradient, heard = jax.jit(jax.grad(value, has_aux=True))(lively(team))
    assert not heard.any()
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(gradient))


def test_a_shut_gate_silences_its_sender_from_the_next_step():
    team = team_of(Secret(), "ic3net")
    params = team.build(0)
    params.network.heads.bias[2] = 50  # the outputs are two actions, shut, open and the value
    heard = converse(team, params, OBSERVATIONS).talk.heard.content
    assert heard[0].any() and not heard[1:].any()


def test_muting_a_silent_sender_changes_nothing_and_a_speaker_leaves_its_link():
    team = team_of(Secret(), "ic3net", shared=False)
    params = lively(team)
    params.network.heads.bias[:, 2] = 50, -50, -50  # only agent 0 shuts its gate

    @jax.jit
    def second_step(senders):
        output = converse(team, params, OBSERVATIONS, intervention=Mute(jnp.tile(senders, (3, 1))))
        return output.talk.heard.content[1, 0, 2], output.talk.packets.message.payload[1, 0]

    for muted, heard_of_1 in [([0, 0, 0], 1 / 2), ([1, 0, 0], 1 / 2), ([0, 1, 0], 0)]:
        heard, said = second_step(np.array(muted, bool))
        close(heard, heard_of_1 * said[1])


def test_a_replay_shows_what_the_audits_muting_would_change():
    team = team_of(Secret(), "ic3net")
    params, episodes = lively(team), EpisodeSource(Game(Secret(), team), greedy=False)
    shown = Recorder(episodes)(params, seed=0, trained_steps=0).arrays
    player = AuditPlayer(episodes, seed=0)
    batch, nats = next(player.starts(1)), np.zeros_like(shown["influence"])
    for time in range(len(nats)):
        after, real = player.step(params, batch)
        for sender in range(3):
            who = player.untouched.muted | (np.arange(3) == sender)
            muted = player.step(params, batch, player.untouched._replace(muted=who))[1]
            nats[time, :, sender] = real.policy.kl(muted.policy)[0]
        batch = after
    is_silent = ~shown["arrived"].any(1)
    assert is_silent.any() and nats.max() > 1e-3
    np.testing.assert_allclose(shown["influence"], nats, atol=1e-5)


def test_vain_has_finite_gradients_when_all_keys_are_equal():
    team = team_of(Secret(), "vain", names=False)
    value = jax.jit(jax.grad(lambda params: valued(team, params, np.ones((1, 3, 2))).sum()))
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(value(lively(team))))


@pytest.mark.parametrize(("rounds", "is_relayed"), [(1, False), (2, True)])
def test_a_second_round_relays_a_message_within_the_step(rounds, is_relayed):
    team = team_of(Secret(), registry.load("method", "commnet")(rounds=rounds))
    chain, changed = np.eye(3, k=-1, dtype=bool), OBSERVATIONS[:1].copy()
    changed[0, 0] += 1
    last = jax.jit(lambda o: converse(team, lively(team), o, links=chain).policy.log_probs[0, 2])
    assert (last(OBSERVATIONS[:1]) != last(changed)).any() == is_relayed
