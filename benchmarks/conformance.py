"""Checks that heedful plays other packages' environments as their own `reset` and `step` do.

pip install '.[jaxmarl]' brax 'mujoco==3.6.*' 'mujoco-mjx==3.6.*'  # Brax fails with MuJoCo 4.2
pip install mpe2 'pettingzoo[atari,butterfly,classic,sisl]'
python benchmarks/conformance.py [part of a name ...]

Both sides get the same random legal actions, and their observations, rewards, masks and ends are
compared at every step. The environment's side is flattened here, with none of heedful's code.
A run of everything writes results/conformance.csv. The status is 1 if anything differs.
"""

import csv
import importlib
import math
import pkgutil
import re
import sys
import warnings
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, redirect_stderr, redirect_stdout
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple

import jax
import numpy as np

from heedful import UsageError
from heedful.config.recipe import Recipe
from heedful.experiment import build

RESULTS = Path(__file__).parent / "results" / "conformance.csv"
FAMILIES = ["mpe2", *(f"pettingzoo.{name}" for name in ("butterfly", "sisl", "classic", "atari"))]
EPISODES, MOST_STEPS = 3, 1100
#: Shorter episodes, so that their ends are reached.
SHORT_BRAX, SHORT_CYCLES = {"episode_length": 40}, 60
BRAX = ("ant_4x2", "halfcheetah_6x1", "hopper_3x1", "humanoid_9|8", "walker2d_2x3")
AGREES, REFUSED, ABSENT, DIFFERS = "agrees", "refused", "not installed", "DIFFERS"


class TeamOutput(NamedTuple):
    verdict: str
    steps: int = 0
    terminated: int = 0
    truncated: int = 0
    cause: str = ""


class DifferenceError(Exception):
    pass


def expect(what: str, ours: Any, theirs: Any, tolerance: float = 1e-5) -> None:
    ours, theirs = np.asarray(ours, float), np.asarray(theirs, float)
    if ours.shape != theirs.shape:
        raise DifferenceError(f"{what}: shape {ours.shape}, not {theirs.shape}")
    if not (is_close := np.isclose(ours, theirs, tolerance, tolerance, equal_nan=True)).all():
        raise DifferenceError(f"{what}: {ours[~is_close][0]:g}, not {theirs[~is_close][0]:g}")


def parts_of(space: Any) -> dict[Any, Any] | None:
    inner = space if isinstance(space, dict) else getattr(space, "spaces", None)
    if isinstance(inner, Mapping):
        return {key: inner[key] for key in sorted(inner, key=str)}
    return None if inner is None else dict(enumerate(inner))


def options_of(space: Any) -> np.ndarray | None:
    """Of each value in a discrete space."""
    for name in ("nvec", "num_categories", "n"):
        if hasattr(space, name) and type(space).__name__ != "MultiBinary":
            return np.ravel(getattr(space, name))
    return None


def flat(space: Any, value: Any) -> np.ndarray:
    if (parts := parts_of(space)) is not None:
        return np.concatenate([flat(part, value[key]) for key, part in parts.items()])
    if (options := options_of(space)) is None:
        return np.ravel(value).astype(float)
    chosen = np.ravel(value) - np.ravel(getattr(space, "start", 0))
    return np.concatenate([np.arange(n) == one for n, one in zip(options, chosen, strict=True)])


def draw(space: Any, mask: Any, spec: Any, rng: np.random.Generator) -> tuple[Any, np.ndarray]:
    """A legal action for the environment, and the same one as a team gives it."""
    ours = np.zeros(spec.picks + spec.controls, np.float32)
    if (options := options_of(space)) is None:
        # Eighths are exact, so both sides scale them to the same number.
        unit = rng.integers(-8, 9, space.shape) / 8
        ours[spec.picks : spec.picks + unit.size] = unit.ravel()
        return (space.low + (unit + 1) / 2 * (space.high - space.low)).astype(space.dtype), ours
    ours[: len(options)] = [rng.choice(np.flatnonzero(part)) for part in allowed(options, mask)]
    theirs = ours[: len(options)].reshape(space.shape) + getattr(space, "start", 0)
    return theirs.astype(space.dtype)[()], ours


def allowed(options: np.ndarray, mask: Any) -> list[np.ndarray]:
    is_free = mask is None or not np.any(mask)
    legal = np.ones(options.sum(), bool) if is_free else np.ravel(mask) != 0
    return np.split(legal, np.cumsum(options)[:-1])


def expect_view(
    env: Any, agent: Any, seen: Any, mask: Any, now: Any, row: int, spec: Any, tolerance: float
) -> None:
    theirs = flat(env.observation_space(agent), seen)
    padded = np.pad(theirs.astype(float), (0, max(0, spec.observation_size - len(theirs))))
    expect(f"{agent}'s observation", now.observation[row], padded, tolerance)
    if (options := options_of(env.action_space(agent))) is not None:
        ours = (
            np.ones(spec.picks * spec.actions) if now.action_mask is None else now.action_mask[row]
        )
        for pick, legal in enumerate(allowed(options, mask)):
            part = ours[pick * spec.actions : (pick + 1) * spec.actions]
            expect(f"{agent}'s mask", part, np.pad(legal, (0, spec.actions - len(legal))))


def mask_among(*places: Any) -> Any:
    masks = (place.get("action_mask") for place in places if isinstance(place, Mapping))
    return next((mask for mask in masks if mask is not None), None)


def team_actions(world: Any, rows: np.ndarray) -> np.ndarray:
    return rows[:, 0].astype(np.int32) if world.spec.is_plain else rows


def play_jaxmarl(world: Any, env: Any, counts: Counter[str], episodes: int = EPISODES) -> None:
    """`env` is an unwrapped environment, so its `step_env` shows the last observation."""
    agents, spec, rng = list(env.agents), world.spec, np.random.default_rng(0)
    is_brax = hasattr(env, "episode_length")
    # Physics magnifies the rounding by which two compiled programs differ.
    tolerance = 1e-3 if is_brax else 1e-5
    reset = jax.jit(world.reset)
    step = jax.jit(lambda state, actions, key: world.step(state, world.in_units(actions), key))
    own_reset, own_step, unreset = jax.jit(env.reset), env.step, jax.jit(env.step_env)
    if is_brax:  # its `step_env` restarts too, unless it is told not to
        plain = type(env)(episode_length=env.episode_length, auto_reset=False)
        unreset = plain.step_env
    offer = jax.jit(getattr(env, "get_legal_moves", env.get_avail_actions))

    def masks_of(state: Any) -> Any:
        try:
            return jax.device_get(offer(state))
        except NotImplementedError:
            return {}

    def compare(now: Any, seen: Any, masks: Any) -> None:
        for row, agent in enumerate(agents):
            mask = masks.get(agent)
            expect_view(env, agent, seen[agent], mask, now, row, spec, tolerance)

    expect("the agents' order", list(world.agent_layout.agents) == list(map(str, agents)), True)
    for episode in range(episodes):
        key = jax.random.key(episode)
        (state, now), (seen, own) = reset(key), own_reset(key)
        masks = masks_of(own)
        compare(jax.device_get(now), jax.device_get(seen), masks)
        for time in range(1, MOST_STEPS + 1):
            drawn = [draw(env.action_space(a), masks.get(a), spec, rng) for a in agents]
            actions: Any = {agent: one for agent, (one, _) in zip(agents, drawn, strict=True)}
            if type(env).__name__ == "InTheGrid_2p":  # as its tutorial calls it
                actions = tuple(actions.values())
            key = jax.random.fold_in(key, time)
            inner_key = jax.random.split(key)[0]  # what `step` hands to `step_env`
            before = own
            seen, own, rewards, dones, infos = own_step(key, before, actions)
            rows = np.stack([row for _, row in drawn])
            if is_brax:  # so each step starts from the same state
                state = state._replace(inner=before)
            state, now = step(state, team_actions(world, rows), inner_key)
            now, rewards = jax.device_get((now, rewards))
            counts["steps"] += 1
            paid = [np.asarray(rewards[agent]).item() for agent in agents]
            expect("rewards", now.reward, paid, tolerance)
            expect("the end", now.done, dones["__all__"])
            if now.done:
                seen, own = unreset(inner_key, before, actions)[:2]
            masks = masks_of(own)
            compare(now, jax.device_get(seen), masks)
            if now.done:
                is_cut = was_cut(env, own, actions, before, infos, time)
                expect(
                    "terminated, truncated", [now.terminated, now.truncated], [not is_cut, is_cut]
                )
                counts["truncated" if is_cut else "terminated"] += 1
                break


def was_cut(env: Any, last: Any, actions: Any, before: Any, infos: Any, time: int) -> bool:
    """Whether only a time limit ended an episode, by the rules of each family."""
    if "truncation" in infos:
        return bool(infos["truncation"])
    if hasattr(last, "outer_t"):  # STORM and the coin game play a set number of rounds
        return True
    if hasattr(last, "agent_in_room"):
        return actions[env.agents[int(before.agent_in_room)]] != env.game_actions["TELL"]
    if hasattr(env, "num_allies"):
        alive = np.asarray(getattr(last, "state", last).unit_alive)
        return bool(alive[: env.num_allies].any() and alive[env.num_allies :].any())
    if hasattr(last, "goal_reached"):
        return not (last.goal_reached | last.move_term | last.term).all()
    return time >= getattr(env, "max_steps", math.inf)


def play_pettingzoo(world: Any, env: Any, counts: Counter[str], episodes: int = EPISODES) -> None:
    if hasattr(env, "agent_iter"):
        env = importlib.import_module("pettingzoo.utils.conversions").aec_to_parallel(env)
    agents, spec, rng = list(env.possible_agents), world.spec, np.random.default_rng(0)
    pool = world.vectorised(1)

    def compare(now: Any, shown: list[Any], seen: Any, infos: Any) -> None:
        expect("who is present", now.alive, [agent in shown for agent in agents])
        for agent in shown:
            mask = mask_among(seen[agent], infos.get(agent))
            expect_view(env, agent, seen[agent], mask, now, agents.index(agent), spec, 1e-5)

    for episode in range(episodes):
        seen, infos = env.reset(seed=episode)
        now = jax.tree.map(lambda x: x[0], pool.reset(np.array([episode]))[1])
        compare(now, list(env.agents), seen, infos)
        for _ in range(MOST_STEPS):
            rows, actions = np.zeros((len(agents), spec.picks + spec.controls), np.float32), {}
            for agent in env.agents:
                mask = mask_among(seen[agent], infos.get(agent))
                actions[agent], rows[agents.index(agent)] = draw(
                    env.action_space(agent), mask, spec, rng
                )
            seen, rewards, ended, cut, infos = env.step(actions)
            batch = pool.step(None, team_actions(world, rows)[None], np.array([True]), np.zeros(1))[
                1
            ]
            now = jax.tree.map(lambda x: x[0], batch)
            counts["steps"] += 1
            paid = [np.asarray(rewards.get(agent, 0)).item() for agent in agents]
            expect("rewards", now.reward, paid)
            # An agent that was cut short is shown once more, and one that ended is not.
            leaving = [a for a in actions if cut.get(a) and not ended.get(a)]
            compare(now, [*env.agents, *leaving], seen, infos)
            expect("who acts next", now.acts, [agent in env.agents for agent in agents])
            expect("the end", now.done, not env.agents)
            if not env.agents:
                expect("an end with a value", now.terminated and leaving != [], False)
                counts["truncated" if leaving else "terminated"] += 1
                break


def check(
    factory: Callable[..., Any], play: Callable[..., None], episodes: int = EPISODES
) -> TeamOutput:
    """Plays what `factory` makes, through heedful and by itself."""
    counts: Counter[str] = Counter()
    verdict, cause = AGREES, ""
    try:
        env = factory()
    except Exception as error:
        is_absent = isinstance(error, (ImportError, OSError)) or "not installed" in str(error)
        return TeamOutput(ABSENT if is_absent else REFUSED, cause=one_line(error))
    try:
        world = build.world_of(Recipe.named(factory, "random", 0).resolved(None, {}))
        with closing(world):
            play(world, env, counts, episodes)
    except Exception as error:
        # A crash, or a refusal that comes only once play is under way, is no agreement either.
        verdict = REFUSED if isinstance(error, UsageError) and not counts["steps"] else DIFFERS
        cause = f"step {counts['steps']}: " * (verdict == DIFFERS) + one_line(error)
    return TeamOutput(verdict, counts["steps"], counts["terminated"], counts["truncated"], cause)


def one_line(error: Exception) -> str:
    kind = "" if isinstance(error, (UsageError, DifferenceError)) else f"{type(error).__name__}: "
    sentence = " ".join(str(error).split()).partition(". ")[0]
    return kind + re.sub(r"(/[\w.-]+)+/", "", sentence)  # with no folders, which differ by machine


def wander(weights: Any, seen: Any) -> tuple[Any, None]:
    """A policy for enemies that must be given one. They move at random."""
    return SimpleNamespace(sample=lambda seed: jax.random.randint(seed, (len(seen),), 0, 5)), None


def jaxmarl_maker(name: str) -> Callable[[], Any]:
    settings: dict[str, Any] = SHORT_BRAX if name in BRAX else {}
    if name == "LearnedPolicyEnemySMAX":
        settings = {"policy": SimpleNamespace(apply=wander), "params": {}}

    def make() -> Any:
        return importlib.import_module("jaxmarl").make(name, **settings)

    return make


def pettingzoo_maker(name: str) -> Callable[[], Any]:
    def make() -> Any:
        module = importlib.import_module(name)
        if ".classic." in name:
            return module.env()
        return module.parallel_env(**{} if "mpe2" in name else {"max_cycles": SHORT_CYCLES})

    return make


def cases() -> Iterator[tuple[str, Callable[[], TeamOutput]]]:
    if find_spec("jaxmarl"):
        with redirect_stdout(sys.stderr), redirect_stderr(sys.stderr):  # its import resets them
            names = importlib.import_module("jaxmarl").registered_envs
        for name in names:
            yield f"jaxmarl:{name}", partial(check, jaxmarl_maker(name), play_jaxmarl)
    else:
        yield "jaxmarl", partial(TeamOutput, ABSENT)
    for family in FAMILIES:
        if not find_spec(family.partition(".")[0]) or not (found := find_spec(family)):
            yield family, partial(TeamOutput, ABSENT)
            continue
        for module in pkgutil.iter_modules(found.submodule_search_locations):
            if re.search(r"_v\d+$", module.name):
                name = f"{family}.{module.name}"
                yield name, partial(check, pettingzoo_maker(name), play_pettingzoo)


def main(wanted: list[str]) -> int:
    warnings.simplefilter("ignore")
    rows = {}
    for name, run in cases():
        if not wanted or any(part in name for part in wanted):
            rows[name] = output = run()
            played = "{1} steps, {2} terminated, {3} truncated".format(*output)
            print(f"{name:50}{output.verdict:15}{output.cause or played}", flush=True)
            jax.clear_caches()
    if not rows:
        sys.exit(f"No environment's name has any of {wanted} in it.")
    totals = Counter(output.verdict for output in rows.values())
    print(", ".join(f"{count} {verdict}" for verdict, count in totals.items()))
    if not wanted:
        with RESULTS.open("w", newline="") as file:
            table = csv.writer(file, lineterminator="\n")
            table.writerow(["environment", *TeamOutput._fields])
            table.writerows([name, *output] for name, output in rows.items())
    return int(DIFFERS in totals)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
