"""The world against a plain NumPy reference, hand-placed discs, and published figures."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

from heedful.env.arrays import make_key
from heedful.worlds.batch_last import random_words
from heedful.worlds.predator_prey_toxin import Discs, PredatorPreyToxin, State
from heedful.xla.options import compiled


def reference_step(world, state, actions, reappear):
    """`reappear(tick)` gives the places and velocities that this tick's casualties would take."""
    (at, velocity), (discs, drift) = (map(np.array, part) for part in state[:2])
    velocity += 76.8 * np.array([(-1, 0), (1, 0), (0, -1), (0, 1)], "f")[actions]
    velocity = velocity.clip(-76.8, 76.8)
    reward, catches, collisions = np.zeros(len(at)), 0, 0
    for tick in range(3):
        for disc in range(len(discs)):
            apart = np.hypot(*(at - discs[disc]).T)
            if disc < world.prey and (apart <= 16).sum() >= 2:
                reward += apart <= 16
                catches += 1
            elif disc >= world.prey and (apart < 8).any():
                reward -= apart < 8
                collisions += (apart < 8).sum()
            else:
                continue
            discs[disc], drift[disc] = (part[disc] for part in reappear(tick))
        at += velocity / 30
        velocity *= 0.975
        velocity[(at < 4) | (at > world.size - 4)] = 0
        at = at.clip(4, world.size - 4)
        discs += drift / 30
        for wall, past in ((4, discs < 4), (world.size - 4, discs > world.size - 4)):
            discs[past], drift[past] = 2 * wall - discs[past], -drift[past]
    return at, velocity, discs, drift, reward, catches, collisions


def reference_observation(world, at, velocity, discs):
    def distance(origin, ray, centre):
        # The roots of |origin + t ray - centre| = 4.
        b, c = ray @ (origin - centre), (origin - centre) @ (origin - centre) - 16
        return -b - np.sqrt(b * b - c) if b * b >= c and b < 0 else np.inf

    rows = []
    for me, origin in enumerate(np.asarray(at, float)):
        rays = np.zeros((24, 3 + (len(at) if world.named else 1)))
        kinds = [
            [(fellow, 3 + i * world.named) for i, fellow in enumerate(at) if i != me],
            [(prey, 1) for prey in discs[: world.prey]],
            [(toxin, 2) for toxin in discs[world.prey :]],
        ]
        for index in range(24):
            ray = np.array([np.sin(np.radians(15 * index)), -np.cos(np.radians(15 * index))]).round(
                12
            )
            for kind in kinds:
                hits = [(distance(origin, ray, centre), channel) for centre, channel in kind]
                nearest, channel = min(hits, default=(np.inf, 0))
                if nearest < 32:
                    rays[index, channel] = (32 - nearest) / 28
                    break
        x, y = origin
        rays[::6, 0] = (32 - np.array([y, world.size - x, world.size - y, x])) / 28
        rows.append([*rays.clip(0, 1).ravel(), *velocity[me] / 76.8])
    return np.array(rows)


@pytest.mark.parametrize(
    "settings",
    [{}, {"size": 80, "named": False}, {"size": 120, "predators": 3, "prey": 45, "toxins": 25}],
)
@pytest.mark.parametrize("on_cpu", [True, False])
def test_agrees_with_the_reference_step_by_step(settings, on_cpu, monkeypatch):
    monkeypatch.setattr("heedful.worlds.ray_sensors.on_cpu", lambda: on_cpu)
    world, rng = PredatorPreyToxin(**settings), np.random.default_rng(0)
    step = compiled(jax.vmap(world.step))
    scatter = jax.jit(
        lambda key: jax.vmap(world._scatter)(
            random_words(jax.random.key_data(key)[:, None], (3, world.prey + world.toxins))[..., 0]
        )
    )
    states, _ = compiled(jax.vmap(world.reset))(jax.random.split(make_key(0, 0), 2))
    events = 0
    for time in range(40):
        actions, keys = (
            rng.integers(4, size=(2, world.predators)),
            jax.random.split(make_key(1, time), 2),
        )
        before, (states, now) = states, step(states, actions, keys)
        before, after, now = jax.tree.map(lambda x: np.asarray(x[1]), (before, states, now))
        places = jax.device_get(scatter(keys[1]))
        *physics, reward, catches, collisions = reference_step(
            world, before, actions[1], lambda tick, places=places: [part[tick] for part in places]
        )
        for ours, theirs in zip([*after.predators, *after.drifters], physics, strict=True):
            np.testing.assert_allclose(ours, theirs, atol=1e-3)
        np.testing.assert_array_equal(now.reward, reward)
        assert now.metrics == {"catches": catches, "collisions": collisions}
        expected = reference_observation(world, *after.predators, after.drifters.position)
        np.testing.assert_allclose(now.observation, expected, atol=1e-3)
        at = after.predators.position
        in_view = np.linalg.norm(at[:, None] - at[None], axis=-1) <= 32
        np.testing.assert_array_equal(now.targets["in_view"], in_view)
        events += catches + collisions
    assert events


def test_a_hand_placed_scene():
    world = PredatorPreyToxin(predators=2, prey=1, toxins=1, push=1e-9)
    at, discs = jnp.array([[100.0, 18], [125, 18]]), jnp.array([[100.0, 36], [82, 18]])
    state = State(Discs(at, 0 * at), Discs(discs, 0 * discs), jnp.int32(499))
    _, now = compiled(world.step)(state, jnp.zeros(2, int), make_key(0, 0))
    up, right, down, left = np.reshape(now.observation[0, :-2], (24, 5))[::6]
    np.testing.assert_allclose(up, [0.5, 0, 0, 0, 0], atol=1e-4)
    np.testing.assert_allclose(right, [0, 0, 0, 0, 11 / 28], atol=1e-4)
    np.testing.assert_allclose(down, [0, 18 / 28, 0, 0, 0], atol=1e-4)
    np.testing.assert_allclose(left, [0, 0, 18 / 28, 0, 0], atol=1e-4)
    assert now.truncated and not now.terminated


def test_what_is_caught_reappears_anywhere_with_any_heading():
    world = PredatorPreyToxin(predators=2, prey=2, toxins=0, ticks=1, tick_seconds=1e-9)
    at = jnp.full((2, 2), 50.0)
    state = State(Discs(at, 0 * at), Discs(at, 0 * at), jnp.int32(0))
    step = compiled(jax.vmap(lambda key: world.step(state, jnp.zeros(2, int), key)[0].drifters))
    position, velocity = jax.device_get(step(jax.random.split(make_key(0, 0), 2000)))
    np.testing.assert_allclose(np.linalg.norm(velocity, axis=-1), 64, rtol=1e-4)
    turns = np.arctan2(velocity[..., 1], velocity[..., 0]) / 2 / np.pi + 0.5
    draws = np.column_stack([(position.reshape(2000, -1) - 4) / 248, turns]).T
    assert min(stats.kstest(row, "uniform").pvalue for row in draws) > 1e-3
    assert np.abs(np.corrcoef(draws) - np.eye(6)).max() < 0.08


def test_random_play_matches_the_published_figures():
    world = PredatorPreyToxin()

    def episode(key):
        def step(state, key):
            state, now = world.step(
                state, jax.random.randint(key, (5,), 0, 4), jax.random.fold_in(key, 7)
            )
            return state, jnp.stack([now.reward.sum(), now.metrics["collisions"]])

        return jax.lax.scan(step, world.reset(key)[0], jax.random.split(key, 500))[1].sum(0)

    scores, collisions = np.array(
        compiled(jax.vmap(episode))(jax.random.split(make_key(0, 0), 512))
    ).T
    assert world.spec.observation_size == 194
    assert (scores.mean(), scores.std()) == pytest.approx((-35.4, 11.2), abs=1.6)
    assert (collisions.mean(), collisions.std()) == pytest.approx((53.0, 7.8), abs=1.2)
