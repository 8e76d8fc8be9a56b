"""Runs an export as separate robots, which share nothing but their messages.

heedful train grid-predator-prey --out runs/grid
heedful export runs/grid --out exports/grid
python examples/deploy.py exports/grid grid-predator-prey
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

    def run(self, half: str, **news: Any) -> dict[str, np.ndarray]:
        for name, value in news.items():
            self.inputs[name][...] = value
        self.inputs["draws"][...] = self.rng.random(len(self.inputs["draws"]), np.float32)
        model = self.models[half]
        results = model.run(
            None, {each.name: self.inputs[each.name] for each in model.get_inputs()}
        )
        outputs = dict(zip([each.name for each in model.get_outputs()], results, strict=True))
        for name in ("thought", "memory"):
            self.inputs[name] = outputs.get(f"next_{name}", self.inputs[name])
        return outputs


def step(robots: list[Robot], senses: list[dict[str, Any]]) -> list[dict[str, np.ndarray]]:
    """Speak, pass the messages on as a radio would, and act."""
    outputs = [robot.run("speak", **sensed) for robot, sensed in zip(robots, senses, strict=True)]
    for half in ["relay"] * (robots[0].team["rounds"] - 1) + ["act"]:
        messages, sent = ([output[name] for output in outputs] for name in ("message", "sent"))
        outputs = [robot.run(half, messages=messages, arrived=sent) for robot in robots]
    return outputs


if __name__ == "__main__":
    import heedful  # only to stand in for the real world

    env = heedful.parallel_env(sys.argv[2])
    robots = [Robot(Path(sys.argv[1]), index) for index in range(len(env.possible_agents))]
    (observations, _), score = env.reset(seed=0), 0.0
    while env.agents:
        outputs = step(robots, [{"observation": observations[agent]} for agent in env.agents])
        actions = [output["action"][0] for output in outputs]
        observations, rewards, *_ = env.step(dict(zip(env.agents, actions, strict=True)))
        score += sum(rewards.values())
    print(score, "in one episode")
