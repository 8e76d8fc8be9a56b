"""What every built-in world must do, and the rules of the grid worlds."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import heedful
from heedful.config.registry import BUILT_IN
from heedful.env.arrays import make_key
from heedful.env.timestep import canonical
from heedful.worlds import (
    defend_the_fort,
    grid_predator_prey,
    resource_mining,
    stag_hunt,
    two_agent_grid,
)
from heedful.worlds.grids import ATTACK, DOWN, LEFT, RIGHT, STAY, UP
from heedful.worlds.roads import LEVELS
from heedful.worlds.switch_riddle import SwitchRiddle
from heedful.worlds.traffic_junction import TrafficJunction
from heedful.xla.options import compiled


def played(world, policy, episodes):
    """Every time step of some episodes, and whether each was still running before it."""

    def episode(key):
        def step(carry, key):
            state, now, running = carry
            state, after = world.step(state, policy(state, now), key)
            return (state, canonical(after), running & ~canonical(after).done), (
                canonical(after),
                running,
            )

        state, now = world.reset(jax.random.fold_in(key, 2**20))
        keys = jax.random.split(key, world.spec.max_steps)
        return jax.lax.scan(step, (state, canonical(now), True), keys)[1]

    return jax.device_get(compiled(jax.vmap(episode))(jax.random.split(make_key(0, 0), episodes)))


def acted(world, at, things, *actions):
    """The time steps that follow from a hand-placed scene of a two-agent world."""
    state = world.reset(make_key(0, 0))[0]
    things = state.things._replace(**{name: jnp.array(value) for name, value in things.items()})
    keys = jax.random.split(make_key(0, 1), len(actions))
    start = state._replace(at=jnp.array(at), things=things)
    return jax.device_get(
        jax.lax.scan(lambda s, x: world.step(s, *x), start, (jnp.array(actions), keys))[1]
    )


@pytest.mark.parametrize("name", BUILT_IN["world"])
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_passes_pettingzoos_own_tests(name):
    from pettingzoo.test import parallel_api_test, parallel_seed_test

    envs = [heedful.parallel_env(name) for _ in range(2)]
    parallel_api_test(envs[0], num_cycles=100)
    parallel_seed_test(iter(envs).__next__, num_cycles=20)
    observations, _ = envs[0].reset(seed=1)
    assert all(envs[0].observation_space(agent).contains(o) for agent, o in observations.items())


def test_parallel_env_takes_settings_and_refuses_bad_ones():
    env = heedful.parallel_env("stag-hunt", max_steps=1)
    env.reset()
    with pytest.raises(heedful.UsageError, match="agent_1 needs an action"):
        env.step({"agent_0": 0, "agent_1": 6})
    assert all(env.step({"agent_0": 0, "agent_1": 0})[3].values()) and not env.agents
    with pytest.raises(heedful.UsageError, match=r"world\.prey"):
        heedful.parallel_env("predator-prey-toxin", pray=10)


MINE_AND_MEET = [ATTACK, STAY], [DOWN, STAY], [DOWN, STAY], [RIGHT, STAY], [RIGHT, STAY]


@pytest.mark.parametrize(
    ("settings", "partner", "last_reward"),
    [
        ({}, [3, 3], [10.2, 10.1]),
        ({}, [4, 3], [0.2, 0.1]),
        ({"collective_goals": False}, [3, 3], [0.2, 0.1]),
    ],
)
def test_mining_pays_more_for_unloading_together(settings, partner, last_reward):
    world = resource_mining.ResourceMining(release_chance=0, **settings)
    now = acted(world, [[0, 0], partner], {"ore": [1, 0, 0, 0]}, *MINE_AND_MEET)
    np.testing.assert_allclose(now.reward, [[0.1, 0.1]] * 4 + [last_reward], rtol=1e-6)
    assert now.signals[:, 0].tolist() == [True] * 4 + [False]
    assert now.goals[:, 0].tolist() == [0, -1, -1, -1, 1]
    assert now.metrics["joint_unloads"].sum() == (partner == [3, 3])


@pytest.mark.parametrize("pressure", [None, "signalling", "specialization", "time_pressure"])
def test_minings_pressures_switch_off_alone(pressure):
    world = resource_mining.ResourceMining(
        release_chance=0, **{pressure: False} if pressure else {}
    )
    now = acted(world, [[0, 0], [5, 5]], {"ore": [1, 1, 0, 0], "stock": [9, 1]}, [ATTACK, ATTACK])
    assert now.signals[0].tolist() == [pressure != "signalling", pressure == "specialization"]
    assert now.terminated[0] == (pressure != "time_pressure")


@pytest.mark.parametrize(
    ("helper", "settings", "defeated_at", "lost_at"),
    [([0, 0], {}, None, 20), ([6, 6], {}, 14, None), ([0, 0], {"time_pressure": False}, None, 20)],
)
def test_an_enemy_falls_to_two_and_takes_the_fort_from_one(helper, settings, defeated_at, lost_at):
    world = defend_the_fort.DefendTheFort(enemy_chance=0, **settings)
    now = acted(
        world, [[5, 5], helper], {"enemy": [[5, 6]], "strength": 28}, *[[ATTACK, ATTACK]] * 20
    )
    first = [
        next(iter(np.flatnonzero(x) + 1), None)
        for x in (now.metrics["enemies_defeated"], now.terminated)
    ]
    assert first == [defeated_at, lost_at]
    assert now.signals[0].tolist() == [True, helper == [6, 6]]


def test_only_the_forager_collects_and_hunger_ends_the_game():
    world = defend_the_fort.DefendTheFort(enemy_chance=0)
    now = acted(world, [[0, 0], [9, 9]], {"food": 1}, [ATTACK, ATTACK], *[[ATTACK, STAY]] * 3)
    assert now.metrics["food_collected"].tolist() == [1, 0, 0, 0]
    assert now.terminated.tolist() == [False, False, False, True]


@pytest.mark.parametrize(
    ("at", "settings", "reward"),
    [
        ([[3, 3], [3, 3]], {}, [5, 5]),
        ([[3, 3], [6, 6]], {}, [-1, 1]),
        ([[3, 3], [0, 0]], {}, [-1, 0]),
        ([[3, 3], [0, 0]], {"specialization": False, "collective_goals": False}, [5, 1]),
    ],
)
def test_stag_hunts_payoffs(at, settings, reward):
    now = acted(
        stag_hunt.StagHunt(**settings),
        at,
        {"hares": [[0, 0], [6, 6]], "stag": [[3, 3]]},
        [STAY] * 2,
    )
    assert now.reward[0].tolist() == reward


@pytest.mark.parametrize(
    ("settings", "direction", "sees"),
    [
        ({}, 0, False),
        ({"limited_vision": False}, 0, True),
        ({"gaze": True}, UP, True),
        ({"gaze": True}, LEFT, False),
    ],
)
def test_what_is_seen_depends_on_vision_and_gaze(settings, direction, sees):
    world, action = (
        stag_hunt.StagHunt(wander_chance=0, **settings),
        STAY + two_agent_grid.ACTIONS * direction,
    )
    now = acted(world, [[3, 3], [6, 6]], {"stag": [[1, 3]]}, [action, STAY])
    assert now.signals[0, 0] == sees


@pytest.mark.parametrize("kind", [resource_mining.ResourceMining, defend_the_fort.DefendTheFort])
def test_heeding_the_signal_beats_every_silent_script_by_a_quarter(kind):
    from scripted_teams import standings

    heeding, *silent = (means["score"] for means in standings(kind(), episodes=64).values())
    assert heeding >= 1.25 * max(silent)


def test_route_lengths():
    def lengths(level):
        return [[len(r) for r in LEVELS[level].routes(entry)] for entry in LEVELS[level].entries]

    outer, inner = [18, 17, 27, 9, 19, 26, 20], [18, 25, 19, 17, 16, 26, 11]
    assert lengths("easy") == [[7]] * 2 and lengths("medium") == [[14, 13, 15]] * 4
    expected = [outer if entry in (1, 4, 6, 7) else inner for entry in range(1, 9)]
    assert list(map(sorted, lengths("hard"))) == list(map(sorted, expected))


@pytest.mark.parametrize(
    ("level", "published"),
    [("easy", (0.293, -23.0, 6.9)), ("medium", (0.044, -206, 16.9)), ("hard", (0.161, -174, 16.3))],
)
def test_always_advancing_matches_the_original(level, published):
    world = TrafficJunction(level)

    def totals(key):
        def step(state, key):
            state, now = world.step(state, jnp.zeros(world.spec.agents, int), key)
            return state, jnp.array(
                [now.metrics["success"], now.reward.sum(), now.metrics["exits"]]
            )

        return jax.lax.scan(step, world.reset(key)[0], jax.random.split(key, world.spec.max_steps))[
            1
        ].sum(0)

    found = np.array(compiled(jax.vmap(totals))(jax.random.split(make_key(0, 0), 2000)))
    # Both figures are samples, and the original's are rounded.
    error = 3.5 * found.std(0) * (2 / 2000) ** 0.5 + [0.0005, 0.5, 0.05]
    assert (np.abs(found.mean(0) - published) < error).all(), found.mean(0)


def test_a_new_car_inherits_no_return_from_its_slot():
    from probes import collected, learner_of, team_of

    world = TrafficJunction(cars=1, arrival_chance=1.0)
    learner = learner_of(world, team_of(world, "il"))
    params = learner.game.team.build(0)
    params.network.heads.bias[0] = 50
    rollout = compiled(lambda: collected(learner, params, 10)[1])()
    rows = jax.tree.map(lambda x: x[:, 0, 0], rollout.transitions._replace(key=None))
    assert rows.acts.tolist() == [False] + [True] * 9
    assert np.flatnonzero(~rows.continues).tolist() == [0, 7]
    assert np.flatnonzero(rows.inputs.fresh).tolist() == [0, 1, 8]
    np.testing.assert_allclose(
        rows.reward[1:9], [-0.01, -0.02, -0.03, -0.04, -0.05, -0.06, 0, -0.01], atol=1e-7
    )


def test_grid_predators_stay_on_the_prey_and_stop_paying():
    world = grid_predator_prey.GridPredatorPrey(predators=2)
    state = grid_predator_prey.State(
        jnp.array([[0, 1], [0, 2]]), jnp.array([[0, 0]]), jnp.zeros(2, bool), 0
    )
    state, first = world.step(state, jnp.array([LEFT, LEFT]), None)
    _, second = world.step(state, jnp.array([RIGHT, LEFT]), None)
    np.testing.assert_allclose([first.reward, second.reward], [[0, -0.05], [0, 0]])
    assert first.targets["has_seen_prey"].tolist() == [[True, False]] * 2
    assert second.terminated and not first.terminated


def test_grid_predators_and_prey_start_on_distinct_cells():
    world = grid_predator_prey.GridPredatorPrey(size=2)
    state, _ = jax.vmap(world.reset)(jax.random.split(make_key(0, 0), 50))
    cells = np.concatenate([state.at, state.prey], axis=1) @ [2, 1]
    assert (np.sort(cells) == [0, 1, 2, 3]).all() and len(set(cells[:, 3])) == 4


def test_the_switch_riddles_best_reward_and_its_one_link():
    best = np.mean([len(set(days)) == 3 for days in itertools.product(range(3), repeat=6)])
    now, running = played(
        SwitchRiddle(), lambda state, now: jnp.full(3, state.visited.all(), int), 4000
    )
    assert best == pytest.approx(20 / 27)
    assert (now.reward[..., 0] * running).sum(1).mean() == pytest.approx(best, abs=0.025)
    in_room = now.observation[..., -1]
    np.testing.assert_array_equal(now.links[:, 1:], in_room[:, 1:, :, None] * in_room[:, :-1, None])
    now, running = played(SwitchRiddle(), lambda state, now: jnp.ones(3, int), 10)
    assert (now.reward[:, 0] == -1).all() and running.sum() == 10
