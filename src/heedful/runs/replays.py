"""One recorded episode, stored with its run so that drawing it needs neither JAX nor the world."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy
from safetensors import SafetensorError

from heedful.runs.files import write_atomically

FILE = "replay.safetensors"
ARROWS_TO_EACH, FAINTEST_ARROW = 3, 0.1
MOMENTS, STEPS_BETWEEN_MOMENTS = 5, 5
NOTICEABLE_NATS = 1e-3


@dataclass(frozen=True)
class Replay:
    """docs/runs.md lists what the two hold."""

    about: dict[str, Any]
    arrays: dict[str, np.ndarray]  # with steps on the first axis

    @classmethod
    def of(cls, run: Path) -> "Replay | None":
        """None if there is none. A damaged one is as good as none, since it can be made again."""
        try:
            arrays = safetensors.numpy.load((run / FILE).read_bytes())
        except (SafetensorError, FileNotFoundError):
            return None
        return cls(json.loads(arrays.pop("about").tobytes()), arrays)

    def save(self, run: Path) -> None:
        about = np.frombuffer(json.dumps(self.about).encode(), np.uint8)
        arrays = {name: np.ascontiguousarray(array) for name, array in self.arrays.items()}
        write_atomically(run / FILE, safetensors.numpy.save(arrays | {"about": about}))

    @property
    def pictures(self) -> list[bytes]:
        """The environment's own frames, as WebP."""
        if "pictures" not in self.arrays:
            return []
        each = np.split(self.arrays["pictures"], self.arrays["picture_ends"][:-1])
        return [picture.tobytes() for picture in each]

    @property
    def arrows(self) -> dict[str, np.ndarray]:
        """By measure, how boldly to draw each edge, from 0 to 1. Most are 0, to keep it legible."""
        boldness: dict[str, np.ndarray] = {}
        for name in ("attention", "influence"):
            if name in self.arrays:
                weights = self.arrays[name] / self.top(name)
                rank = np.argsort(np.argsort(-weights, axis=-1, kind="stable"), axis=-1)
                is_drawn = (rank < ARROWS_TO_EACH) & (weights >= FAINTEST_ARROW)
                boldness[name] = np.minimum(weights, 1) * is_drawn
        return boldness

    def top(self, name: str) -> float:
        """The value at which a measure's colours and arrows are boldest."""
        if name != "influence":
            return 1.0
        each_step = self.arrays[name].max((1, 2))
        peaks = each_step[each_step > NOTICEABLE_NATS]
        return float(np.quantile(peaks, 0.9)) if peaks.size else 10 * NOTICEABLE_NATS

    @property
    def moments(self) -> list[dict[str, Any]]:
        """The steps on which a message mattered most, with no two close together."""
        if "influence" not in self.arrays:
            return []
        influence, found = self.arrays["influence"], list[dict[str, Any]]()
        for step in np.argsort(-influence.max((1, 2)), kind="stable").tolist():
            nats = float(influence[step].max())
            if len(found) == MOMENTS or nats < NOTICEABLE_NATS:
                break
            if all(abs(step - other["step"]) >= STEPS_BETWEEN_MOMENTS for other in found):
                receiver, sender = divmod(int(influence[step].argmax()), influence.shape[-1])
                found.append({"step": step, "receiver": receiver, "sender": sender, "nats": nats})
        return found
