"""What holds for a method that a user writes, however it is written."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from probes import QUIET, SMALL, Secret, converse, learner_of, lively, team_of

import heedful
from heedful.methods import Heard, Message
from heedful.methods.commnet import CommNet
from heedful.play.game import Game
from heedful.team.channels import Mute
from heedful.team.senders import Senders
from heedful.training.method_losses import link_losses

OBSERVATIONS = np.random.default_rng(0).normal(size=(2, 3, 2)).astype("f")
FIRST_TO_LAST = np.outer([0, 0, 1], [1, 0, 0]).astype(bool)
APART = np.where(FIRST_TO_LAST, 9.0, 1.0)


@dataclass(frozen=True)
class Prying(CommNet):
    """Hears every row as it is, whether it arrived or not."""

    width: int = 2
    sends: bool = True

    def send(self, weights, thought, cues):
        return Message(super().send(weights, thought, cues).payload, self.sends)

    def receive(self, weights, thought, inbox):
        return Heard(inbox.unmasked.ravel())


def rows_read(method, channel=None, **options):
    """Whether each receiver read anything in each sender's row, on the first step."""
    team = team_of(Secret(), method, channel)
    heard = jax.jit(
        lambda: converse(team, lively(team), OBSERVATIONS, **options).talk.heard.content
    )()
    return np.asarray(heard)[0, 0].reshape(3, 3, -1).any(-1)


@pytest.mark.parametrize(
    ("channel", "options", "cut"),
    [
        ({}, {}, False),
        ({"drop": 1}, {}, ~np.eye(3, dtype=bool)),
        ({"delay": 1, "noise": 0.1}, {}, ~np.eye(3, dtype=bool)),
        ({"range": 2}, {"distances": APART}, FIRST_TO_LAST),
        ({}, {"links": ~FIRST_TO_LAST}, FIRST_TO_LAST),
        ({}, {"intervention": Mute(FIRST_TO_LAST)}, FIRST_TO_LAST),
        ({}, {"alive": np.array([False, True, True])}, [True, False, False]),
    ],
    ids=["whole", "drop", "delay", "range", "links", "muted", "absent"],
)
def test_a_method_can_read_no_other_agents_row_that_did_not_arrive(channel, options, cut):
    np.testing.assert_array_equal(
        rows_read(Prying(), channel, **options), ~np.broadcast_to(cut, (3, 3))
    )


@pytest.mark.parametrize("channel", [{}, {"noise": 0.1}], ids=str)
def test_a_message_that_is_not_sent_cannot_be_read(channel):
    assert not rows_read(Prying(sends=False), channel).any()


@pytest.mark.parametrize("channel", [{}, {"bits": 2}], ids=str)
def test_an_audit_that_mutes_nobody_changes_nothing(channel):
    team = team_of(Secret(), Prying(), channel)

    @jax.jit
    def heard(mute):
        return converse(team, lively(team), OBSERVATIONS, intervention=mute).talk.heard.content

    np.testing.assert_array_equal(heard(None), heard(Mute(np.zeros((3, 3), bool))))


@dataclass(frozen=True)
class Thrifty(CommNet):
    """Pays for the size of what it hears. It has no field called `target`."""

    weight: float = 0.0

    def loss(self, heard, target):
        return self.weight * jnp.square(heard.content).mean(-1)


def test_a_loss_is_used_without_a_field_called_target():
    @jax.jit
    def loudness(weight):
        team = team_of(Secret(), Thrifty(width=4, weight=weight))
        learner = learner_of(Secret(), team, steps=2000, learning_rate=0.02)
        state = learner.start(team.build(0), np.uint32(0))
        params = learner.run_until(state, np.uint32(2000), learner.dynamic_settings)[0].params
        return jnp.abs(converse(team, params, np.eye(2)[None, [0, 1, 0]]).talk.heard.content).mean()

    assert loudness(1000.0) < 0.02 and loudness(0.0) > 0.2


@dataclass(frozen=True)
class Level(CommNet):
    """Its loss is the number in `target`."""

    target: float = 0.25

    def loss(self, heard, target):
        return self.target


def test_a_number_called_target_is_only_a_number():
    settings = SMALL | {"method.target": 0.75}
    run = heedful.train(Secret, Level, steps=1, settings=settings, **QUIET)
    assert run.log[-1]["target_loss"] == pytest.approx(0.75)


def test_a_loss_that_names_no_target_is_given_the_worlds_first():
    now = Secret().reset(jax.random.key(0))[1]
    for method in (Thrifty(), Level()):
        target = Game(Secret(), team_of(Secret(), method)).target(now, now, Senders())
        np.testing.assert_array_equal(target, FIRST_TO_LAST)


def test_no_other_field_has_a_hidden_meaning():
    @dataclass(frozen=True)
    class Namesake(heedful.Method):
        rounds: int = 5
        manipulation_reward: float = 2.0
        target: str = "north"

    method = Namesake()
    assert (method.exchanges, method.intrinsic_weight, method.loss_target) == (1, 0, None)


def test_a_loss_of_the_wrong_shape_is_refused():
    with pytest.raises(heedful.UsageError, match=r"shape \(2, 3, 3\) it gave \(2,\)"):
        link_losses(Thrifty(), Heard(jnp.ones((2, 4))), jnp.ones((2, 3, 3), bool))
