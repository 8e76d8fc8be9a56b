"""`method.target=learned`, on worlds in which it is known whose views go together."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from probes import LEARNS, QUIET, SMALL, Secret, collected, learner_of, lively, team_of, weights

import heedful
from heedful import Spec, TimeStep, World
from heedful.config.recipe import Recipe
from heedful.methods.samp import SAMP
from heedful.runs import checkpoints
from heedful.runs.folder import RunFolder
from heedful.training import learned_target
from heedful.training.losses import recomputed
from heedful.xla.options import compiled

LEARNED = {"method.target": "learned"}


@dataclass(frozen=True)
class Rooms(World):
    """Four agents are put in two rooms on every step, and earn 1 for naming their mate's coin.

    Each sees its own coin, and who its mate is.
    """

    truth: str = "mates"  # the name of the world's own target
    lies: bool = False
    listed: bool = False
    spec = Spec(agents=4, observation_size=5, actions=2, max_steps=4)

    def reset(self, key):
        return self._dealt(jnp.int32(0), jnp.zeros(4), key)

    def step(self, state, actions, key):
        time, wanted = state
        return self._dealt(time + 1, (actions == wanted) * 1.0, key)

    def _dealt(self, time, reward, key):
        pairing, *tosses = jax.random.uniform(key, (5,))
        mate, coins = jnp.arange(4) ^ (1 + (3 * pairing).astype(int)), jnp.array(tosses) < 0.5
        mates = jax.nn.one_hot(mate, 4, dtype=bool)
        return (time, coins[mate]), TimeStep(
            observation=jnp.concatenate([mates, coins[:, None]], axis=1),
            reward=reward,
            truncated=time >= 4,
            senders=(jnp.arange(4)[:, None] + jnp.array([[3, 1, 2]])) % 4 if self.listed else None,
            targets={self.truth: mates ^ self.lies},
        )


@dataclass(frozen=True)
class Tables(World):
    """Agents 0 and 1 see one die, and 2 and 3 another. Nothing is paid."""

    spec = Spec(agents=4, observation_size=4, actions=2, max_steps=4)

    def reset(self, key):
        return self.step(jnp.int32(-1), None, key)

    def step(self, time, actions, key):
        dice, table = jax.random.randint(key, (2,), 0, 4), jnp.arange(4) // 2
        targets = {"table": table[:, None] == table[None]}
        return time + 1, TimeStep(
            jax.nn.one_hot(dice[table], 4), 0.0, truncated=time >= 3, targets=targets
        )


@pytest.mark.parametrize(
    ("world", "model"),
    [
        (Rooms(), {}),
        (Rooms(listed=True), {"shared": False}),
        (Rooms(listed=True), {"names": False}),
    ],
    ids=["by name", "separate weights, on lists", "no names, on lists"],
)
def test_the_target_and_the_teachers_loss_match_a_plain_reference(world, model):
    team = team_of(world, SAMP(target="learned"), **model)
    learner, params = learner_of(world, team), lively(team)
    params = params._replace(teacher=replace_bias(params.teacher, 2.0))

    def run():
        began, rollout = collected(learner, params, 3, 2)
        steps = rollout.transitions
        output = recomputed(learner.objective, params, began.team_state, steps)[0]
        return steps, learned_target.taught(team, params, output, steps)

    steps, (target, loss) = jax.device_get(compiled(run)())
    assert steps.target is None
    seen, layer = steps.inputs.observation.reshape(6, 4, 5), params.teacher.layer
    matrices = np.broadcast_to(layer.weight, (4, *layer.weight.shape[-2:]))
    features = 2 * np.tanh(np.einsum("afo,sao->saf", matrices, seen) + layer.bias)
    names = params.teacher.names
    features = features.reshape(6, 4, 2, names, -1)
    lists = [[(i + k) % 4 for k in (3, 1, 2)] if world.listed else range(4) for i in range(4)]
    links = [(i, p, j) for i in range(4) for p, j in enumerate(lists[i]) if i != j]

    def odds(back):
        return 2 + np.array(
            [
                features[s, i, 0, j % names] @ features[s - back, j, 1, i % names]
                for s in range(6)
                for i, _, j in links
            ]
        )

    real, forged = odds(0), odds(1)
    expected = np.logaddexp(0, -real).mean() + np.logaddexp(0, forged).mean()
    assert loss == pytest.approx(expected, abs=1e-3)
    found = [step[i, p] for step in target.reshape(6, 4, -1) for i, p, _ in links]
    np.testing.assert_array_equal(found, real > real.mean())


def replace_bias(teacher, bias):
    return learned_target.Teacher(teacher.layer, np.full_like(teacher.bias, bias), teacher.names)


def test_attention_finds_whose_views_go_together():
    run = heedful.train(Tables, "samp", steps=120_000, settings=LEARNS | LEARNED, **QUIET)
    assert run.result["attention"]["precision"] > 0.9  # attending to all gets a third
    assert run.result["attention"]["recall"] > 0.9


def test_where_no_views_go_together_every_sender_is_heard():
    settings = LEARNS | LEARNED | {"method.floor": 0}
    run = heedful.train(Secret, "samp", steps=60_000, settings=settings, **QUIET)
    assert run.result["attention"] == {"precision": pytest.approx(1 / 6), "recall": 1}
    assert run.result["score"] > 3.7  # guessing gets 2


def test_the_worlds_own_target_changes_nothing_but_the_comparison_with_it():
    def trained(lies):
        settings = SMALL | LEARNED | {"world.lies": lies}
        heedful.train(Rooms, "samp", steps=500, settings=settings, out=f"{lies}", **QUIET)
        return weights(f"{lies}")

    np.testing.assert_array_equal(trained(True), trained(False))


def test_a_warm_start_keeps_adds_or_drops_the_teacher():
    def teacher(out, parent, target):
        settings = SMALL | {"method.target": target, "train.learning_rate": 0 if parent else 0.1}
        job = {"settings": settings, "start_from": parent, "out": out, **QUIET}
        run = heedful.train(Rooms, "samp", steps=1, **job)
        return checkpoints.newest(run.path / "checkpoints").weights.get("brain.teacher.bias")

    learnt = teacher("first", None, "learned")
    assert learnt != 0 and teacher("kept", "first", "learned") == learnt
    assert teacher("dropped", "first", "mates") is None
    assert teacher("added", "dropped", "learned") == 0


def test_a_worlds_target_of_the_same_name_is_refused():
    with pytest.raises(heedful.UsageError, match="has a target called learned"):
        heedful.train(Rooms, "samp", settings=LEARNED | {"world.truth": "learned"}, **QUIET)


def test_with_no_method_named_a_target_or_a_run_that_has_begun_means_samp():
    def method(out, settings, named=None):
        run = heedful.train(Rooms, named, steps=1, settings=SMALL | settings, out=out, **QUIET)
        return RunFolder(run.path).record().method

    assert method("plain", {}) == "amp"
    assert method("told", LEARNED) == "samp"
    assert method("begun", {}, "samp") == method("begun", {}) == "samp"
    with pytest.raises(heedful.UsageError, match=r"'method.floor' in amp. .* has it: samp"):
        method("unsure", {"method.floor": 0.2})


def test_a_world_with_defaults_for_a_learned_target_still_takes_a_matrix():
    def entropy_weight(target):
        given = {"world.level": "medium", "method.target": target}
        recipe = Recipe.named("traffic-junction", "samp", 0).resolved(None, given)
        return recipe.settings.train.entropy_weight

    assert entropy_weight("learned") > entropy_weight(np.eye(10, dtype=bool))
