"""One recorded episode, stored with its run so that drawing it needs neither JAX nor the world."""

import hashlib
import json
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, TypedDict, cast

import numpy as np
import safetensors.numpy
from safetensors import SafetensorError

from heedful.runs.files import json_text, write_atomically
from heedful.runs.findings import ReplayAbout
from heedful.runs.threshold import LEAST_NATS, threshold

FILE = "replay.safetensors"
ARROWS_TO_EACH, FAINTEST_ARROW = 3, 0.1
MOMENTS, STEPS_BETWEEN_MOMENTS = 5, 5
LEAST_VISIBLE_CHANGE = 0.0125  # in a chance or a control, which the page rounds to 0.01
REQUIRED_ARRAYS = {"score", "alive", "action", "policy"}


class Moment(TypedDict):
    """A step of a replay on which one message changed its receiver's policy a lot."""

    step: int  # counted from 0
    receiver: int  # an index into the agents
    sender: int  # an index into the agents
    nats: float  # the message's influence


@dataclass(frozen=True)
class Replay:
    """One recorded episode, with all that the page and the GIF need to draw it.

    Attributes:
        about: What is the same on every step.
        arrays: What changes, with steps on the first axis. There are always `score` (so far),
            `alive`, `action`, `policy`, and `layer.N` for each layer's shapes. A team that talks
            adds arrays of shape [steps, receivers, senders], such as `attention` and `influence`,
            and `without`: each receiver's policy without its most influential sender.
    """

    about: ReplayAbout
    arrays: dict[str, np.ndarray]

    @classmethod
    def of(cls, run: Path) -> Replay | None:
        """Read the replay in a run's folder. It is None if absent or damaged."""
        try:
            arrays = safetensors.numpy.load((run / FILE).read_bytes())
            checksum = arrays.pop("checksum", None)
            if checksum is not None and checksum.tobytes() != _checksum(arrays):
                return None
            about = json.loads(arrays.pop("about").tobytes())
        except SafetensorError, FileNotFoundError, KeyError, ValueError:
            return None
        # Release 0.1.0 wrote no checksum, so all that can be asked of its files is every part.
        has_checksum = checksum is not None
        if not isinstance(about, dict) or about.pop("has_checksum", False) != has_checksum:
            return None
        return cls(cast(ReplayAbout, about), arrays) if _is_complete(about, arrays) else None

    def save(self, run: Path) -> None:
        """Store the replay in a run's folder, with a checksum."""
        about = json_text({**self.about, "has_checksum": True}).encode()
        arrays = {name: np.ascontiguousarray(array) for name, array in self.arrays.items()}
        arrays["about"] = np.frombuffer(about, np.uint8)
        arrays["checksum"] = np.frombuffer(_checksum(arrays), np.uint8)
        write_atomically(run / FILE, safetensors.numpy.save(arrays))

    @property
    def pictures(self) -> list[bytes]:
        """The environment's own frame for each step, as WebP. It is empty if there are none."""
        if "pictures" not in self.arrays:
            return []
        each = np.split(self.arrays["pictures"], self.arrays["picture_ends"][:-1])
        return [picture.tobytes() for picture in each]

    @property
    def arrows(self) -> dict[str, np.ndarray]:
        """How boldly to draw each link, from 0 to 1, for attention and for influence.

        Each array is [steps, receivers, senders]. Only the strongest few links to a receiver are
        above 0, so that the picture stays legible.
        """
        boldness: dict[str, np.ndarray] = {}
        for name in ("attention", "influence"):
            if name in self.arrays:
                values = self.noticeable if name == "influence" else self.arrays[name]
                weights = values / self.top(name)
                rank = np.argsort(np.argsort(-weights, axis=-1, kind="stable"), axis=-1)
                is_drawn = (rank < ARROWS_TO_EACH) & (weights >= FAINTEST_ARROW)
                boldness[name] = np.where(is_drawn, np.minimum(weights, 1), 0)
        return boldness

    def top(self, name: str) -> float:
        """Give the value at which the colours and arrows of the array `name` are boldest."""
        if name != "influence":
            return 1.0
        each_step = self._visible.max((1, 2))
        peaks = each_step[each_step > LEAST_NATS]
        return float(np.quantile(peaks, 0.9)) if peaks.size else 10 * LEAST_NATS

    @cached_property
    def noticeable(self) -> np.ndarray:
        """The influence worth drawing, [steps, receivers, senders], with 0 for the rest."""
        return np.where(self._visible > threshold(self.top("influence")), self._visible, 0)

    @cached_property
    def _visible(self) -> np.ndarray:
        """The influence on receivers whose choice looks different without their main sender."""
        nats = self.arrays["influence"]
        change = np.abs(self.arrays["policy"] - self.arrays["without"]).max(-1, keepdims=True)
        return np.where((change >= LEAST_VISIBLE_CHANGE) & np.isfinite(nats), nats, 0)

    @property
    def moments(self) -> list[Moment]:
        """The steps on which a message mattered most, strongest first and well spaced out."""
        if "influence" not in self.arrays:
            return []
        influence, found = self.noticeable, list[Moment]()
        for step in np.argsort(-influence.max((1, 2)), kind="stable").tolist():
            nats = float(influence[step].max())
            if len(found) == MOMENTS or nats == 0:
                break
            if all(abs(step - other["step"]) >= STEPS_BETWEEN_MOMENTS for other in found):
                receiver, sender = divmod(int(influence[step].argmax()), influence.shape[-1])
                found.append({"step": step, "receiver": receiver, "sender": sender, "nats": nats})
        return found


def _checksum(arrays: dict[str, np.ndarray]) -> bytes:
    digest = hashlib.sha256()
    for name, array in sorted(arrays.items()):
        digest.update(f"{name} {array.dtype} {array.shape}".encode() + array.tobytes())
    return digest.digest()


def _is_complete(about: dict[str, Any], arrays: dict[str, np.ndarray]) -> bool:
    if not about.keys() >= ReplayAbout.__required_keys__ or not isinstance(about["layers"], list):
        return False
    needed = REQUIRED_ARRAYS | {f"layer.{index}" for index in range(len(about["layers"]))}
    pairs = [("influence", "without"), ("pictures", "picture_ends")]
    return needed <= arrays.keys() and all((a in arrays) == (b in arrays) for a, b in pairs)
