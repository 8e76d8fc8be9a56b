"""Runs an export as separate robots, which share nothing but their messages.

heedful train grid-predator-prey --out runs/grid
heedful export runs/grid --out exports/grid
python examples/deploy.py exports/grid grid-predator-prey [episodes]
"""

import json
import sys
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime


class Robot:
    """All that runs on a robot. It needs NumPy and onnxruntime, and neither heedful nor JAX."""

    def __init__(self, folder: Path, agent: int):
        self.team = json.loads((folder / "team.json").read_text("utf-8"))
        self.models = {
            name: onnxruntime.InferenceSession(folder / file)
            for name, file in self.team["models"].items()
        }
        self.agent, self.rng = agent, np.random.default_rng(agent)
        self.reset()

    def reset(self) -> None:
        """As an episode begins, all inputs are 0 but these."""
        self.inputs = {name: np.zeros(**array) for name, array in self.team["inputs"].items()}
        self.inputs["agent"][...] = self.agent
        self.inputs["action_mask"][...] = self.inputs["linked"][...] = True

    def forget(self) -> None:
        self.inputs["memory"][...] = 0

    def run(self, half: str, **news: Any) -> dict[str, np.ndarray]:
        """Run one model. It takes the `news` that it needs, and keeps its other inputs."""
        for name in news.keys() & self.inputs.keys():
            self.inputs[name][...] = news[name]
        self.inputs["draws"][...] = self.rng.random(len(self.inputs["draws"]), np.float32)
        model = self.models[half]
        results = model.run(
            None, {each.name: self.inputs[each.name] for each in model.get_inputs()}
        )
        outputs = dict(zip([each.name for each in model.get_outputs()], results, strict=True))
        for name in ("thought", "memory"):
            self.inputs[name] = outputs.get(f"next_{name}", self.inputs[name])
        return outputs


def radio(
    agent: int, senses: list[dict[str, Any]], talks: np.ndarray, spoken: list[dict[str, np.ndarray]]
) -> dict[str, Any]:
    """What one robot receives, with a row for each agent, or for each that the world lists."""
    sensed = senses[agent]
    senders = sensed.get("senders", np.arange(len(senses)))
    linked = (talks & np.bool_(sensed.get("links", True)))[senders] & (senders >= 0)
    sent = [spoken[s]["to"][agent] if "to" in spoken[s] else spoken[s]["sent"] for s in senders]
    news = {"messages": [spoken[s]["message"] for s in senders], "senders": senders}
    if "position" in sensed:
        news["offsets"] = [senses[s]["position"] - sensed["position"] for s in senders]
    return news | {"arrived": linked & sent, "linked": linked}


def step(robots: list[Robot], senses: list[dict[str, Any]]) -> list[dict[str, np.ndarray]]:
    """Speak, pass the messages on as a radio would, and act.

    Each robot senses its "observation" and any of the "cues" that team.json lists.
    """
    alive = np.array([sensed.get("alive", True) for sensed in senses], bool)
    talks = alive & [not sensed.get("leaving", False) for sensed in senses]
    outputs = []
    for robot, sensed in zip(robots, senses, strict=True):
        if sensed.get("joined", False):
            robot.forget()
        robot.inputs["action_mask"][...] = sensed.get("action_mask", True)
        signal = sensed.get("signal", False)
        outputs.append(robot.run("speak", observation=sensed["observation"], signal=signal))
    for half in ["relay"] * (robots[0].team["rounds"] - 1) + ["act"]:
        outputs = [
            robot.run(half, **radio(robot.agent, senses, talks, outputs)) for robot in robots
        ]
    for robot, is_alive in zip(robots, alive, strict=True):
        if not is_alive:  # its action is ignored, and it starts afresh when it comes back
            robot.forget()
    return outputs


def in_space(action: np.ndarray, team: dict[str, Any]) -> Any:
    """An action as `heedful.parallel_env` takes it."""
    picks, controls = action[: team["picks"]].astype(int), action[team["picks"] :]
    if not team["controls"]:
        return picks[0] if len(picks) == 1 else picks
    return (picks, controls) if len(picks) else controls


def play(robots: list[Robot], env: Any, seed: int) -> float:
    """The team's score in one episode."""
    team, score = robots[0].team, 0.0
    observations, infos = env.reset(seed=seed)
    for robot in robots:
        robot.reset()
    while env.agents:
        senses = [
            {"observation": observations[agent]} | {cue: infos[agent][cue] for cue in team["cues"]}
            for agent in team["agents"]
        ]
        actions = [in_space(output["action"], team) for output in step(robots, senses)]
        observations, rewards, *_, infos = env.step(dict(zip(team["agents"], actions, strict=True)))
        score += sum(rewards[agent] for agent in team["team"])
    return score


if __name__ == "__main__":
    import heedful  # only to stand in for the real world

    env, episodes = heedful.parallel_env(sys.argv[2]), int(sys.argv[3]) if sys.argv[3:] else 100
    robots = [Robot(Path(sys.argv[1]), index) for index in range(len(env.possible_agents))]
    print(np.mean([play(robots, env, seed) for seed in range(episodes)]), "in an episode")
