import jax
import jax.numpy as jnp
import numpy as np
import pytest
from probes import LEARNS, Secret, converse, lively, team_of

import heedful
from heedful.methods import Message
from heedful.team.channels import Conditions, Delay, Packets, Quantise

OBSERVATIONS = np.random.default_rng(0).normal(size=(400, 3, 2)).astype("f")
OTHERS = ~np.eye(3, dtype=bool)


def delivered(view=None, **channel):
    team = team_of(Secret(), "commnet", channel)
    talk = converse(team, lively(team), OBSERVATIONS, **view or {}).talk
    return np.array(talk.packets.message.payload[:, 0]), np.array(talk.arrived[:, 0])


@pytest.fixture(scope="module")
def clean():
    return delivered()[0]


def test_drop_loses_links_independently():
    arrived = delivered(drop=0.3)[1][:, OTHERS]
    assert arrived.mean() == pytest.approx(0.7, abs=0.03)
    assert np.abs(np.corrcoef(arrived.T) - np.eye(6)).max() < 0.2


def test_noise_has_its_deviation(clean):
    assert np.std(delivered(noise=0.5)[0] - clean) == pytest.approx(0.5, abs=0.01)


def test_range_cuts_the_far_links():
    distances = np.abs(np.subtract.outer([0.0, 1, 3], [0.0, 1, 3]))
    arrived = delivered({"distances": distances}, range=2.5)[1]
    np.testing.assert_array_equal(arrived[0], [[0, 1, 0], [1, 0, 1], [0, 1, 0]])


def test_bits_and_delay_compose(clean):
    payloads, arrived = delivered(bits=2, delay=3)
    assert not arrived[:3].any() and arrived[3:, OTHERS].all()
    np.testing.assert_allclose(np.unique(payloads[3:]), [-1, -1 / 3, 1 / 3, 1], atol=1e-6)
    assert np.abs(payloads[3:] - clean[:-3]).max() <= 1 / 3 + 1e-6


def test_gradients_pass_through_quantisation():
    def sent(payload):
        return Quantise(1).change(Packets(Message(payload), None), None).message.payload.sum()

    np.testing.assert_array_equal(jax.grad(sent)(jnp.array([-0.4, 0.2])), [1, 1])


def test_a_newcomer_neither_gets_nor_is_credited_with_what_was_in_flight():
    everything = Packets(Message(jnp.ones((3, 1)), jnp.ones(3, bool)), jnp.array(OTHERS))
    now = Conditions(jnp.array([False, True, False]), None, 0, None)
    packets, _ = Delay(1)(everything, Delay(1).start(everything), now)
    np.testing.assert_array_equal(packets.arrived, [[0, 0, 1], [0, 0, 0], [1, 0, 0]])


def test_bits_are_counted_and_a_trained_team_can_be_tried_on_a_worse_link():
    settings = LEARNS | {"method.width": 4}
    run = heedful.train(Secret, "commnet", steps=60_000, settings=settings, progress=False)
    assert run.result["bits_per_step"] == 4 * 32
    assert run.result["score"] > 3.7
    cut = run.evaluate(512, {"channel.drop": 1, "channel.bits": 3})
    assert cut["bits_per_step"] == 4 * 3
    assert cut["score"] == pytest.approx(2, abs=0.3)
