"""The one place where a PettingZoo step is checked and read into arrays. It loads no JAX."""

import inspect
import logging
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from heedful.env.agent_layout import EVERYONE, AgentLayout, mask_in
from heedful.env.targets import TargetFunction, given_by
from heedful.limits import UsageError, in_one_line

log = logging.getLogger(__name__)
WAIT, STEP, RESET = range(3)
NO_MASK, IN_OBSERVATION, IN_INFO = range(3)
SHARED = (
    "heedful plays many episodes side by side, so each call of the factory must make a new"
    " environment that shares no state with the others."
)


class Arrays(NamedTuple):
    """What some environments showed, [environments, agents, ...]."""

    observation: np.ndarray
    reward: np.ndarray
    alive: np.ndarray
    joined: np.ndarray
    leaving: np.ndarray
    action_mask: np.ndarray
    mask_source: np.ndarray
    target: np.ndarray
    truncated: np.ndarray  # [environments]

    @classmethod
    def blank(cls, count: int, layout: AgentLayout, has_target: bool) -> Arrays:
        """Give what `count` environments show while they wait."""
        shape = (count, len(layout.agents))
        return cls(
            np.zeros((*shape, layout.observation_size)),
            np.zeros(shape, np.float32),
            np.zeros(shape, bool),
            np.zeros(shape, bool),
            np.zeros(shape, bool),
            np.tile(layout.unpadded, (count, 1, 1)),
            np.zeros(shape, np.int8),
            np.zeros((*shape, shape[1] * has_target), bool),
            np.ones(count, bool),
        )


def parallel(env: Any) -> Any:
    """Give an environment as a parallel one, or say why it cannot be played."""
    from pettingzoo import AECEnv
    from pettingzoo.utils.conversions import aec_to_parallel

    if not hasattr(env, "possible_agents"):
        raise UsageError(
            f"{type(env).__name__} has no possible_agents, so the size of its team is unknown."
        )
    if isinstance(env, AECEnv):
        metadata = getattr(env, "metadata", {})
        if not metadata.get("is_parallelizable"):
            name = metadata.get("name", type(env.unwrapped).__name__)  # often just `raw_env`
            raise UsageError(
                f"{name} is turn-based, and PettingZoo cannot convert it:"
                " its metadata does not say is_parallelizable. A team's agents must act at once."
            )
        env = aec_to_parallel(env)
    try:
        inspect.signature(env.reset).bind(seed=0)
    except TypeError:
        raise UsageError("The environment's reset must take a seed, as reset(seed=...).") from None
    return env


def close(env: Any) -> None:
    """Close an environment, and only warn if that fails."""
    try:
        env.close()
    except Exception as error:  # which must not keep the others open
        log.warning("An environment could not be closed: %s", in_one_line(error))


class EnvBatch:
    """Some environments, each of which waits, steps or resets as it is told. Close it after use."""

    def __init__(self, layout: AgentLayout, target: TargetFunction | None):
        self.agent_layout, self._target = layout, target
        self.envs: list[Any] = []
        self._made: dict[int, Any] = {}  # by the identity of what is inside any wrappers
        self._rows: list[dict[Any, int]] = []
        self._present: list[list[Any]] = []

    def add(self, make: Callable[[], Any], count: int) -> None:
        """Make `count` more environments, each of which must be a new object."""
        for _ in range(count):
            made = make()
            identity = id(getattr(made, "unwrapped", made))
            if identity in self._made:
                raise UsageError(f"The factory returned the same environment twice. {SHARED}")
            self._made[identity] = made
            self.envs.append(env := parallel(made))
            self._rows.append(self.agent_layout.rows_of(env.possible_agents))
            self._present.append([])

    def close(self) -> None:
        """Close every environment that was made."""
        while self._made:
            close(self._made.popitem()[1])

    def play(self, orders: np.ndarray, seeds: np.ndarray, actions: np.ndarray) -> Arrays:
        """Have each environment wait, step by its actions or reset by its seed, as it is ordered.

        The observations are in float64, as the environments gave them.
        """
        arrays = Arrays.blank(len(self.envs), self.agent_layout, bool(self._target))
        for slot in np.flatnonzero(orders != WAIT).tolist():
            if orders[slot] == RESET:
                self._reset(slot, int(seeds[slot]), arrays)
            else:
                self._step(slot, actions[slot], arrays)
            if self._target:
                self._aim(self._target, slot, arrays)
        return arrays

    def _aim(self, function: TargetFunction, slot: int, arrays: Arrays) -> None:
        """A user's function knows only its environment's own order of agents."""
        env = self.envs[slot]
        rows = np.array([self._rows[slot][agent] for agent in env.possible_agents])
        target = given_by(function, arrays.observation[slot, rows], env)
        arrays.target[slot, rows[:, None], rows] = target

    def _reset(self, slot: int, seed: int, arrays: Arrays) -> None:
        env = self.envs[slot]
        observations, infos = _by_agent(env.reset(seed=seed), "reset", "observations", "infos")
        self._present[slot] = self._agents(slot)
        if not self._present[slot]:
            raise UsageError("The environment has no agents after a reset.")
        self._show(slot, self._present[slot], observations, infos, arrays)
        arrays.truncated[slot] = False

    def _step(self, slot: int, actions: np.ndarray, arrays: Arrays) -> None:
        env, before, rows = self.envs[slot], self._present[slot], self._rows[slot]
        results = env.step({a: self.agent_layout.decode(rows[a], actions[rows[a]]) for a in before})
        observations, rewards, terminations, truncations, infos = _by_agent(
            results, "step", "observations", "rewards", "terminations", "truncations", "infos"
        )
        ended = _flagged(terminations, "termination", rows)
        cut = _flagged(truncations, "truncation", rows) - ended
        present = [a for a in self._agents(slot) if a not in ended and a not in cut]
        leaving = [a for a in before if a in cut and a in observations]
        self._show(slot, present + leaving, observations, infos, arrays)
        for agent, reward in rewards.items():  # also of those that have left
            if agent not in rows:
                raise _stranger("reward", agent, rows)
            arrays.reward[slot, rows[agent]] = _number(reward, agent)
        for agent in set(present).difference(before):
            arrays.joined[slot, rows[agent]] = True
        # The episode as a whole is always "cut": an agent that ended has no row left to value.
        arrays.truncated[slot] = not present
        for agent in leaving if present else ():
            arrays.leaving[slot, rows[agent]] = True
        self._present[slot] = present

    def _agents(self, slot: int) -> list[Any]:
        agents = getattr(self.envs[slot], "agents", None)
        if agents is None or callable(agents):
            raise UsageError("The environment must list the agents that are in play, as `agents`.")
        return list(agents)

    def _show(
        self, slot: int, agents: list[Any], observations: Any, infos: Any, arrays: Arrays
    ) -> None:
        rows = self._rows[slot]
        for agent in agents:
            if agent not in rows or agent not in observations:
                lack = "an observation" if agent in rows else "a place in possible_agents"
                raise UsageError(f"{agent} is among the environment's agents, but lacks {lack}.")
            row, observation = rows[agent], observations[agent]
            values = self.agent_layout.flattened(row, observation)
            arrays.observation[slot, row, : len(values)] = values
            arrays.alive[slot, row] = True
            if (mask := mask_in(observation, infos.get(agent))) is not None:
                arrays.action_mask[slot, row] = self.agent_layout.legal(row, mask)
                is_in_info = mask_in(observation, None) is None
                arrays.mask_source[slot, row] = IN_INFO if is_in_info else IN_OBSERVATION


def _by_agent(results: Any, call: str, *names: str) -> Any:
    if not isinstance(results, (tuple, list)) or len(results) != len(names):
        raise UsageError(f"The environment's {call} must return ({', '.join(names)}).")
    for name, part in zip(names, results, strict=True):
        if not isinstance(part, (dict, Mapping)):
            raise UsageError(
                f"The {name} that the environment's {call} returns must be a dict by agent,"
                f" not {type(part).__name__}."
            )
    return results


def _flagged(flags: Mapping[Any, Any], what: str, rows: dict[Any, int]) -> set[Any]:
    for agent in flags.keys() - rows.keys() - {EVERYONE}:
        raise _stranger(what, agent, rows)
    try:
        flagged = {agent for agent, flag in flags.items() if flag}
    except ValueError:
        raise UsageError(f"Each agent's {what} must be one truth value.") from None
    return set(rows) if EVERYONE in flagged else flagged


def _number(reward: Any, agent: Any) -> float:
    if isinstance(reward, (float, int)):
        return reward
    try:
        return float(np.asarray(reward).item())
    except TypeError, ValueError:
        shown = " ".join(repr(reward).split())
        raise UsageError(f"{agent}'s reward must be one number, not {shown:.60}.") from None


def _stranger(what: str, agent: Any, rows: dict[Any, int]) -> UsageError:
    known = ", ".join(map(repr, [*rows][:6])) + ", ..." * (len(rows) > 6)
    return UsageError(
        f"The environment gave a {what} for {agent!r}, which is not in possible_agents ({known})."
    )
