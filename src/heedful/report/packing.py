"""Packs a replay into JSON that is small enough to embed in the page."""

import base64
import zlib
from typing import Any

import numpy as np

from heedful.report import numbers, stages
from heedful.runs.folder import RunFolder
from heedful.runs.replays import Replay

PICTURE_ARRAYS = ("pictures", "picture_ends")  # which the page gets as images instead
EXACT_ARRAYS = ("score", "action", "influence")
MOST_NUMBERED = 12  # an agent's observed values, which are only coloured if there are more


def packed(name: str, replay: Replay, run: RunFolder) -> dict[str, Any]:
    """Give all that `assets/replay.js` needs to show one replay.

    Args:
        name: The label of the run's row.
        replay: The episode, which may be from before the run's last step.
        run: The folder that it was read from.
    """
    stage = stages.of_step(run, replay.about["trained_steps"])
    arrays = {key: array for key, array in replay.arrays.items() if key not in PICTURE_ARRAYS}
    arrays |= {f"arrows.{key}": boldness for key, boldness in replay.arrows.items()}
    if "influence" in arrays:
        arrays["influence"] = replay.noticeable
    return {
        **replay.about,
        "name": name,
        "stage": stage.title,
        "doubt": stage.doubt,
        "controls": run.record().spec.get("controls", 0) if run.has_record else 0,
        "scores": numbers.running_totals(arrays["score"]),
        "moments": replay.moments,
        "tops": {key: replay.top(key) for key in replay.arrows},
        "pictures": [data_url(picture, "image/webp") for picture in replay.pictures],
        "arrays": {key: _deflated(key, array) for key, array in arrays.items()},
    }


def data_url(content: bytes, media_type: str) -> str:
    """Make a URL that holds a file's content, so that the page needs no other file."""
    return f"data:{media_type};base64,{base64.b64encode(content).decode()}"


def _deflated(key: str, array: np.ndarray) -> dict[str, Any]:
    is_double = key == "observation" and array.dtype == np.float64
    is_numbered = key == "observation" and array.shape[-1] <= MOST_NUMBERED
    values = array.astype("<f8" if is_double else "<f4")
    if not (is_double or is_numbered or key in EXACT_ARRAYS):
        # Round off the low 13 bits: three digits are all that a screen shows, and zeros compress.
        values = (values.view("<u4") + 0x1000) & 0xFFFFE000
    data = base64.b64encode(zlib.compress(values.tobytes())).decode()
    return {"shape": array.shape, "is_double": is_double, "data": data}
