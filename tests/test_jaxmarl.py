"""JaxMARL's environments, and users' own and wrapped ones."""

import sys
from collections import Counter
from contextlib import redirect_stderr, redirect_stdout
from functools import partial
from types import SimpleNamespace

import conformance
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from probes import QUIET, SMALL

import heedful
from heedful.adapters.from_jaxmarl import JaxMARLWorld, is_jaxmarl
from heedful.config.recipe import Recipe
from heedful.env.arrays import make_key
from heedful.experiment import build

with redirect_stdout(sys.stdout), redirect_stderr(sys.stderr):  # its import resets them
    jaxmarl = pytest.importorskip("jaxmarl")
    from jaxmarl.environments import MultiAgentEnv, spaces

KEY = make_key(0, 0)
WAIT, MOVE, QUIT = range(3)


@pytest.fixture(autouse=True)
def broadcasting():
    with jax.numpy_rank_promotion("allow"):  # which JaxMARL counts on
        yield


class Walk(MultiAgentEnv):
    """Agents see the time and the moves made, and are paid their actions. Either may quit."""

    def __init__(self, name="max_steps", limit=3):
        super().__init__(2)
        setattr(self, name, limit)
        self._name = name
        self.observation_spaces = dict.fromkeys(self.agents, spaces.Box(0, 99, (2,)))
        self.action_spaces = dict.fromkeys(self.agents, spaces.Discrete(3))

    def reset(self, key):
        state = {"time": jnp.int32(0), "moves": jax.random.randint(key, (), 0, 1)}
        return self.get_obs(state), state

    def get_obs(self, state):
        return dict.fromkeys(self.agents, jnp.stack([state["time"], state["moves"]]))

    def last(self):
        limit = getattr(self, self._name)
        return getattr(limit, "horizon", limit)

    def is_over(self, time, quits):
        return quits | (time >= self.last())

    def step_env(self, key, state, actions):
        chosen = jnp.stack([actions[agent] for agent in self.agents])
        state = {"time": state["time"] + 1, "moves": state["moves"] + (chosen == MOVE).sum()}
        done = self.is_over(state["time"], (chosen == QUIT).any())
        rewards = dict(zip(self.agents, chosen * 1.0, strict=True))
        dones = dict.fromkeys([*self.agents, "__all__"], done)
        return self.get_obs(state), state, rewards, dones, {}


def walk(**members):
    return type("Walk", (Walk,), members)()


def play(env, *script, **options):
    """The last time step, after the first agent follows a script and the others wait."""
    world = JaxMARLWorld(env, **options)

    def episode(script):
        def step(state, action):
            return world.step(state, jnp.zeros(world.spec.agents, int).at[0].set(action), KEY)

        return jax.lax.scan(step, world.reset(KEY)[0], script)[1]

    steps = jax.device_get(jax.jit(episode)(np.array(script)))
    assert not steps.done[:-1].any()
    return jax.tree.map(lambda x: x[-1], steps)


def ending(now):
    names = [name for name in ("terminated", "truncated") if getattr(now, name)]
    return *names, now.observation[0].tolist()


def refusal(env):
    with pytest.raises(heedful.UsageError) as caught:
        world = JaxMARLWorld(env)
        jax.eval_shape(lambda: world.step(world.reset(KEY)[0], jnp.zeros(2, int), KEY))
    assert "\n" not in str(caught.value)
    return str(caught.value)


def test_it_keeps_its_last_observation_its_order_and_its_masks():
    class Count(MultiAgentEnv):
        """Agent i sees i and the time, and is paid its action, which must be i % 3."""

        max_steps = 3

        def __init__(self, steps=3):
            super().__init__(12)
            self.steps = steps
            self.observation_spaces = dict.fromkeys(self.agents, spaces.Box(0, 99, (2,)))
            self.action_spaces = dict.fromkeys(self.agents, spaces.Discrete(3))

        def reset(self, key):
            return self.get_obs(0), jnp.int32(0)

        def get_obs(self, time):
            seen = {a: jnp.array([i, time]) for i, a in enumerate(self.agents)}
            return seen | {"world_state": np.zeros(7)}

        def get_avail_actions(self, time):
            return {a: np.arange(3) == i % 3 for i, a in enumerate(self.agents)}

        def step_env(self, key, time, actions):
            time += 1
            return self.get_obs(time), time, actions, {"__all__": time >= self.steps}, {}

    for steps in (2, 3):
        recipe = Recipe.named(Count, "il", 0).resolved(None, {"world.steps": steps})
        world = build.world_of(recipe)
        (state, now), step = jax.jit(world.reset)(KEY), jax.jit(world.step)
        for _ in range(steps):
            state, now = step(state, np.arange(12), KEY)
        assert now.observation.tolist() == [[index, steps] for index in range(12)]
        assert now.reward.tolist() == list(range(12))
        assert (now.terminated, now.truncated) == (steps == 2, steps == 3)
    assert heedful.check(Count)["score"] == 3 * 4 * (0 + 1 + 2)


def test_a_real_environment_with_unequal_agents_trains_and_is_audited(cli):
    settings = SMALL | {"world.env_id": "MPE_simple_speaker_listener_v4"}
    settings |= {"world.action_type": "Continuous", "method.target": np.eye(2)[::-1]}
    run = heedful.train("jaxmarl:make", steps=200, settings=settings, **QUIET)
    audit = run.audit(episodes=8)
    assert run.result["episode_steps"] == 26 and audit["agents"] == ["speaker_0", "listener_0"]
    assert audit["influence"][1][0] > 0 and audit["delayed_influence"][0] > 0
    status, _, errors = cli("check", "jaxmarl:make", "--set=world.env_id=nothing")
    assert status == 2 and "nothing is not in registered" in errors


@pytest.mark.parametrize(
    ("name", "settings", "end"),
    [
        ("hanabi", {"num_colors": 2, "hand_size": 2}, "terminated"),
        ("storm_2p", {"num_inner_steps": 9}, "truncated"),
        ("MPE_simple_facmac_v1", {"num_adversaries": 2}, "truncated"),
    ],
)
def test_real_environments_agree_with_their_own_steps(name, settings, end):
    env, counts = jaxmarl.make(name, **settings), Counter()
    conformance.play_jaxmarl(JaxMARLWorld(env), env, counts, episodes=1)
    assert counts[end] == 1


def test_the_comparison_notices_a_difference():
    with pytest.raises(conformance.DifferenceError, match="the end"):
        conformance.play_jaxmarl(JaxMARLWorld(Walk(limit=1)), Walk(limit=9), Counter())


@pytest.mark.parametrize("read", [lambda actions: [*actions], lambda actions: actions + 0])
def test_actions_are_given_in_the_form_that_is_read(read):
    def step_env(self, key, state, actions):
        return Walk.step_env(self, key, state, dict(zip(self.agents, read(actions), strict=True)))

    assert play(walk(step_env=step_env), MOVE).reward.tolist() == [1, 0]


def test_an_ignored_agent_is_refused_unless_it_has_no_choice():
    def step_env(self, key, state, actions):
        return Walk.step_env(self, key, state, dict.fromkeys(self.agents, actions["agent_0"]))

    assert "ignores agent_1's action" in refusal(walk(step_env=step_env))
    env = walk(step_env=step_env)
    env.action_spaces["agent_1"] = spaces.Discrete(1)
    assert play(env, MOVE).reward.tolist() == [1, 1]


def test_an_environment_that_needs_raw_keys_gets_them():
    def step_env(self, key, state, actions):
        return Walk.step_env(self, key, state | {"moves": (key[1] > 0) * 7}, actions)

    assert play(walk(step_env=step_env), WAIT).observation[0].tolist() == [1, 7]


def test_an_ordinary_step_gets_the_key_itself_and_never_resets():
    def step_env(self, key, state, actions):
        moves = jax.random.randint(key, (), 0, 10**6)
        return Walk.step_env(self, key, state | {"moves": moves}, actions)

    env = walk(step_env=step_env)
    world = JaxMARLWorld(env)
    state, _ = world.reset(KEY)
    env.reset = None
    state, _ = world.step(state, np.zeros(2, int), KEY)
    assert state.inner == {"time": 1, "moves": jax.random.randint(KEY, (), 0, 10**6)}


def checked(env):
    """The first step, as training gets it."""
    world = build.world_of(Recipe.named(lambda: env, "il", 0).resolved(None, {}))
    assert world.agent_names == ("agent_0", "agent_1")
    return jax.jit(lambda: world.step(world.reset(KEY)[0], np.array([MOVE, WAIT]), KEY)[1])()


def test_its_keys_serve_any_sampler():
    def step_env(self, key, state, actions):
        moves = jax.random.poisson(key, 100)
        return Walk.step_env(self, key, state | {"moves": moves}, actions)

    assert 50 < checked(walk(step_env=step_env)).observation[0, 1] < 150


def test_a_state_may_hold_an_old_style_key():
    def reset(self, key):
        seen, state = Walk.reset(self, key)
        return seen, state | {"key": jax.random.PRNGKey(0)}

    def step_env(self, key, state, actions):
        seen, state, *rest = Walk.step_env(self, key, state, actions)
        return seen, state | {"key": key}, *rest

    assert checked(walk(reset=reset, step_env=step_env)).reward.tolist() == [1, 0]


def test_a_mistake_in_its_reset_gets_one_line_with_the_place():
    with pytest.raises(
        heedful.UsageError, match=r"AttributeError.*mistyped.*test_jaxmarl.py, line"
    ):
        checked(walk(reset=lambda self, key: self.mistyped))


def by_time(self, state):
    return dict.fromkeys(self.agents, jnp.arange(3) != state["time"] % 2 + 1)


def stock(name, module="baselines"):
    """One of JaxMARL's wrappers. They import Gymnax, which needs `six` but does not install it."""
    return getattr(pytest.importorskip(f"jaxmarl.wrappers.{module}"), name)


class Wrapper:
    def __init__(self, env):
        self._env = env

    def __getattr__(self, name):
        return getattr(self._env, name)


class Tally(Wrapper):
    """Keeps its environment's state inside its own."""

    def reset(self, key):
        seen, state = self._env.reset(key)
        return seen, {"env_state": state, "episodes": jnp.int32(0)}

    @partial(jax.jit, static_argnums=0)
    def step(self, key, state, actions):
        seen, inner, rewards, dones, infos = self._env.step(key, state["env_state"], actions)
        state = {"env_state": inner, "episodes": state["episodes"] + dones["__all__"]}
        return seen, state, rewards, dones, infos


class Bonus(Wrapper):
    """Adds 100, and the time in the state that its environment's `step` gave."""

    @partial(jax.jit, static_argnums=0)
    def step(self, key, state, actions):
        seen, state, rewards, dones, infos = self._env.step(key, state, actions)
        rewards = {agent: reward + 100 + state["time"] for agent, reward in rewards.items()}
        return seen, state, rewards, dones, infos


class Curfew(Wrapper):
    """A limit of its own, with a restart of its own."""

    horizon = 2

    def reset(self, key):
        seen, state = self._env.reset(key)
        return seen, (state, jnp.int32(0))

    def step(self, key, state, actions):
        seen, inner, rewards, dones, infos = self._env.step(key, state[0], actions)
        done = dones["__all__"] | (state[1] + 1 == self.horizon)
        seen, state = jax.lax.cond(
            done, lambda: self.reset(key), lambda: (seen, (inner, state[1] + 1))
        )
        return seen, state, rewards, {"__all__": done}, infos


@pytest.mark.parametrize("name", ["get_avail_actions", "get_legal_moves"])
def test_masks_are_found_through_wrappers(name):
    env = Tally(Curfew(walk(**{name: by_time})))
    assert JaxMARLWorld(env).agent_layout.info_keys == ("action_mask",)
    assert play(env, WAIT).action_mask.tolist() == [[True, True, False]] * 2


def test_a_mask_in_the_observation_is_not_asked_for_again():
    def get_obs(self, state):
        return {a: {"action_mask": mask} for a, mask in by_time(self, state).items()}

    env = walk(get_obs=get_obs, get_avail_actions=by_time)
    env.observation_spaces = {a: {"action_mask": spaces.Box(0, 1, (3,))} for a in env.agents}
    assert (
        JaxMARLWorld(env).agent_layout.info_keys
        == JaxMARLWorld(Walk()).agent_layout.info_keys
        == ()
    )
    assert play(env, WAIT).action_mask.tolist() == [[True, True, False]] * 2


@pytest.mark.parametrize(
    ("masks", "message"),
    [
        (lambda self, state: self.mistyped, "get_avail_actions failed: AttributeError"),
        (lambda self, state: MultiAgentEnv.get_obs(self, state), "failed: NotImplementedError"),
        (lambda self, state: {0: np.ones(3), 1: np.ones(3)}, "action masks are not by agent"),
    ],
)
def test_broken_masks_are_not_dropped(masks, message):
    assert message in refusal(walk(get_avail_actions=masks))


def test_a_wrappers_rewards_are_its_own_even_on_the_last_step():
    assert play(Bonus(Walk()), WAIT, MOVE).reward.tolist() == [103, 102]
    assert play(Bonus(Walk()), WAIT, WAIT, MOVE).reward.tolist() == [101, 100]


def doubled(self, key, state, actions):
    seen, state, rewards, dones, infos = MultiAgentEnv.step(self, key, state, actions)
    return seen, state, {agent: 2 * reward for agent, reward in rewards.items()}, dones, infos


def restarting(self, key, state, actions):
    seen, state, rewards, dones, infos = Walk.step_env(self, key, state, actions)
    choose = partial(jnp.where, ~dones["__all__"])
    return *jax.tree.map(choose, (seen, state), self.reset(key)), rewards, dones, infos


def like_brax():
    """It restarts in `step_env`, from a stored observation, and rewinds its clock a step late."""

    def reset(self, key):
        seen, state = Walk.reset(self, key)
        return seen, state | {"first": seen, "done": jnp.float32(0)}

    def step_env(self, key, state, actions):
        now = {"time": jnp.where(state["done"], 0, state["time"]), "moves": state["moves"]}
        seen, now, rewards, _, infos = Walk.step_env(self, key, now, actions)
        done = jnp.where(now["time"] >= 3, 1.0, (actions["agent_0"] == QUIT) * 1.0)
        seen = jax.tree.map(partial(jnp.where, done), state["first"], seen)
        return seen, state | now | {"done": done}, rewards, {"__all__": done.astype(bool)}, infos

    return walk(reset=reset, step_env=step_env)


def in_one_array():
    def reset(self, key):
        return Walk.reset(self, key)[0], jnp.zeros(2, int)

    def step_env(self, key, state, actions):
        seen, _, *rest = Walk.step_env(self, key, {"time": state[0], "moves": state[1]}, actions)
        return seen, seen["agent_0"], *rest

    return walk(reset=reset, step_env=step_env)


LASTING_THREE_STEPS = {
    "plain": Walk,
    "episode_length": lambda: Walk("episode_length"),
    "in a config": lambda: Walk("config", SimpleNamespace(horizon=3)),
    "negated": lambda: walk(is_over=lambda self, time, quits: ~((time < 3) & ~quits)),
    "selected": lambda: walk(is_over=lambda self, time, quits: jnp.where(time == 3, True, quits)),
    "added": lambda: walk(is_over=lambda self, time, quits: quits * 1 + (time > 2) > 0),
    "listed": lambda: walk(
        is_over=lambda self, time, quits: jnp.array([3 - time <= 0, quits]).any()
    ),
    "in one array": in_one_array,
    "logged": lambda: stock("LogWrapper")(Bonus(Walk())),
    "logged for MPE": lambda: stock("MPELogWrapper")(Walk()),
    "logged for SMAX": lambda: stock("SMAXLogWrapper")(Walk()),
    "passed on": lambda: stock("CTRolloutManager")(Walk(), 2),
    "wrapped": lambda: Tally(Bonus(Walk())),
    "subclass": lambda: walk(step=doubled),
    "only step": lambda: walk(step=restarting, step_env=MultiAgentEnv.step_env),
    "restarts in step_env": lambda: walk(step_env=restarting),
    "like Brax": like_brax,
    "like Brax, wrapped": lambda: Tally(like_brax()),
}


@pytest.mark.parametrize("name", LASTING_THREE_STEPS)
def test_a_limit_is_told_from_an_ending_and_the_last_observation_is_kept(name):
    world = JaxMARLWorld(LASTING_THREE_STEPS[name]())

    def episode(last):
        def step(state, action):
            return world.step(state, jnp.array([action, WAIT]), KEY)

        steps = jax.lax.scan(step, world.reset(KEY)[0], jnp.array([MOVE, WAIT, last]))[1]
        return steps.terminated, steps.truncated, steps.observation[-1, 0]

    terminated, truncated, seen = jax.jit(jax.vmap(episode))(np.array([MOVE, QUIT]))
    assert truncated.tolist() == [[0, 0, 1], [0, 0, 0]]
    assert terminated.tolist() == [[0, 0, 0], [0, 0, 1]]
    assert seen.tolist() == [[3, 2], [3, 1]]


def test_a_subclass_step_is_seen():
    assert play(walk(step=doubled), QUIT).reward.tolist() == [4, 0]


def test_a_wrappers_own_limit_cuts_an_episode_short():
    assert ending(play(Curfew(Walk()), MOVE, MOVE)) == ("truncated", [2, 2])
    assert ending(play(Curfew(Walk()), MOVE, QUIT)) == ("terminated", [2, 1])


def test_a_game_that_states_no_limit_just_ends():
    assert ending(play(Walk("doors"), WAIT, WAIT, MOVE)) == ("terminated", [3, 1])


def test_a_restart_that_cannot_be_undone_is_not_bootstrapped_from():
    def step(self, key, state, actions):
        seen, state, rewards, dones, infos = self.step_env(key, state, actions)
        wiped = jax.tree.map(lambda x: x * (1 - dones["__all__"]), (seen, state))
        return *wiped, rewards, dones, infos

    assert ending(play(walk(step=step), MOVE, MOVE, MOVE)) == ("terminated", [0, 0])


@pytest.mark.parametrize("wrap", [lambda env: env, Tally])
def test_what_an_environment_shows_at_its_end_is_not_taken_for_a_restart(wrap):
    def step_env(self, key, state, actions):
        _, state, rewards, dones, infos = Walk.step_env(self, key, state, actions)
        state["moves"] = jnp.where(dones["__all__"], 50, state["moves"])
        return self.get_obs(state), state, rewards, dones, infos

    assert ending(play(wrap(walk(step_env=step_env)), MOVE, MOVE, MOVE)) == ("truncated", [3, 50])


def test_telling_on_the_last_day_ends_the_switch_riddle():
    world = JaxMARLWorld(jaxmarl.make("switch_riddle"))
    state, step = jax.jit(world.reset)(KEY)[0], jax.jit(world.step)
    state = state._replace(time=jnp.int32(5), inner=state.inner.replace(step=jnp.int32(5)))
    told, silent = (step(state, np.full(3, action), KEY)[1] for action in (2, 0))
    assert told.terminated and not told.truncated and silent.truncated and not silent.terminated


def test_a_gymnax_environment_keeps_its_last_observation():
    env = stock("GymnaxToJaxMARL", "gymnax")("MountainCar-v0")
    try:
        env.step(KEY, env.reset(KEY)[1], {env.agents[0]: jnp.int32(0)})
    except ValueError:
        pytest.skip("JaxMARL's own wrapper cannot step this version of gymnax.")
    now = play(env, *[0] * 200)
    assert is_jaxmarl(env) and now.truncated and now.observation[0, 1] != 0  # a new car is at rest


@pytest.mark.parametrize(
    ("index", "change", "message"),
    [
        (2, lambda paid: paid | {"team": 1.0}, "reward to 'team', which is not an agent"),
        (2, lambda paid: {"agent_0": paid["agent_0"]}, "agent_1 is not among"),
        (2, lambda paid: paid | {"agent_1": jnp.ones(2)}, "agent_1's reward must be one number"),
        (2, lambda paid: paid["agent_0"], "must be a dict with a number for each agent"),
        (3, lambda dones: {"agent_0": dones["agent_0"]}, "dones lack '__all__'"),
        (3, lambda dones: {"__all__": jnp.zeros(2, bool)}, "dones['__all__'] must be one number"),
    ],
)
def test_malformed_rewards_and_dones_are_named(index, change, message):
    def step_env(self, *arguments):
        results = list(Walk.step_env(self, *arguments))
        results[index] = change(results[index])
        return tuple(results)

    assert message in refusal(walk(step_env=step_env))


def test_rows_follow_an_order_that_has_exactly_the_agents():
    def step_env(self, key, state, actions):
        seen, state, rewards, *rest = Walk.step_env(self, key, state, actions)
        seen["agent_1"] += 10
        return seen, state, rewards | {"agent_0": actions["agent_1"] + 5.0}, *rest

    env = walk(step_env=step_env)
    now = play(env, MOVE, order=["agent_1", "agent_0"])
    assert now.reward.tolist() == [1, 6] and now.observation[:, 0].tolist() == [11, 1]
    for order in (["agent_1"], ["agent_1", "other"], ["agent_1", "agent_0", "agent_0"]):
        assert JaxMARLWorld(env, order).agent_layout.agents == ("agent_0", "agent_1")


def test_sides_are_those_that_an_environment_declares():
    def sides(name, **settings):
        return JaxMARLWorld(Tally(jaxmarl.make(name, **settings))).opponents

    assert sides("SMAX", num_allies=2, num_enemies=1) == (("ally_0", "ally_1"), ("enemy_0",))
    assert sides("MPE_simple_crypto_v3") == (("eve_0",), ("alice_0", "bob_0"))
    assert [*map(len, sides("MPE_simple_world_comm_v3"))] == [4, 2]
    for name in ("HeuristicEnemySMAX", "MPE_simple_speaker_listener_v4", "MPE_simple_facmac_v1"):
        assert sides(name) == ()
    teams, classes = {"red": ["agent_0"], "blue": ["agent_1"]}, {"adversary": ["agent_1"]}
    for env in (walk(teams=teams), walk(agent_classes=classes)):
        assert JaxMARLWorld(env).opponents == (("agent_0",), ("agent_1",))
    assert JaxMARLWorld(walk(agent_classes=teams)).opponents == ()  # roles need not be rivals


def test_environments_are_known_by_their_interface():
    bare = SimpleNamespace(agents=["a"], reset=Walk().reset, step=Walk().step)
    assert all(map(is_jaxmarl, [Walk(), Bonus(Walk()), bare]))
    bare.step = lambda actions: None  # as in PettingZoo
    assert not any(map(is_jaxmarl, [Walk, bare, None]))
