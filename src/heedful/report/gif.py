"""A replay as an animated GIF, drawn from the same shapes and arrows as the page."""

import io
import math
from collections.abc import Iterator

import numpy as np
from PIL import Image, ImageColor, ImageDraw, ImageFont

from heedful import scene
from heedful.report.numbers import running_totals
from heedful.runs.replays import Replay

SIDE, CAPTION = 360, 24
OVERSAMPLING = 2
FRAME_MILLISECONDS, SHORTEST_MILLISECONDS = 80, 6000
COLOURS = 48
CORNERS = {
    "square": [(-1, -1), (1, -1), (1, 1), (-1, 1)],
    "diamond": [(0, -1), (1, 0), (0, 1), (-1, 0)],
}


def animated(replay: Replay, most_frames: int | None = None) -> bytes:
    """Draw a replay as the content of a looping GIF, of its first `most_frames` steps or all."""
    frames = list(_frames(replay, most_frames))
    # One palette for all frames, which keeps them from flickering and the file small.
    stride = math.ceil(len(frames) / 12)
    sample = Image.fromarray(np.concatenate([*map(np.asarray, frames[::stride])]))
    palette = sample.quantize(256 if replay.pictures else COLOURS, Image.Quantize.FASTOCTREE)
    first, *rest = (frame.quantize(palette=palette, dither=Image.Dither.NONE) for frame in frames)
    pause = int(np.clip(SHORTEST_MILLISECONDS / len(frames), FRAME_MILLISECONDS, 500))
    file = io.BytesIO()
    first.save(file, "GIF", save_all=True, append_images=rest, duration=pause, loop=0)
    return file.getvalue()


def _frames(replay: Replay, most_frames: int | None) -> Iterator[Image.Image]:
    arrows = next(iter(replay.arrows.values()), None)
    pictures, font = replay.pictures, ImageFont.load_default(13)
    for step, score in enumerate(running_totals(replay.arrays["score"][:most_frames])):
        if pictures:
            world = Image.open(io.BytesIO(pictures[step])).convert("RGB")
        else:
            world = _drawn(replay, step, None if arrows is None else arrows[step])
        frame = Image.new("RGB", (max(world.width, 200), world.height + CAPTION), "white")
        frame.paste(world)
        caption = f"step {step + 1}    score {score}"
        ImageDraw.Draw(frame).text((6, world.height + 4), caption, scene.BLACK, font)
        yield frame


def _drawn(replay: Replay, step: int, arrows: np.ndarray | None) -> Image.Image:
    about, arrays = replay.about, replay.arrays
    unit = SIDE * OVERSAMPLING / max(about["width"], about["height"])
    image = Image.new("RGB", (round(about["width"] * unit), round(about["height"] * unit)), "white")
    pen = ImageDraw.Draw(image, "RGBA")
    layers = [arrays[f"layer.{index}"][step] * unit for index in range(len(about["layers"]))]
    for layer, things in zip(about["layers"], layers, strict=True):
        if layer["seen_by"] is None:
            for thing in things[things[:, -1] > 0]:
                _shape(pen, layer["form"], layer["colour"], thing)
    agents = layers[-1]
    if "raised" in arrays:
        for agent in np.flatnonzero(arrays["raised"][step]):
            x, y, size = agents[agent]
            pen.circle((x, y), 1.5 * size, outline=scene.VERMILION, width=3 * OVERSAMPLING)
    if arrows is not None:
        for receiver, sender in np.argwhere(arrows):
            _arrow(pen, agents[sender], agents[receiver], arrows[receiver, sender])
    pen.rectangle((0, 0, image.width - 1, image.height - 1), outline=scene.GREY, width=OVERSAMPLING)
    return image.reduce(OVERSAMPLING)


def _shape(pen: ImageDraw.ImageDraw, form: str, colour: str, thing: np.ndarray) -> None:
    at, size = thing[:-1], float(thing[-1])
    if form == "line":
        pen.line(at.tolist(), colour, max(round(2 * size), 1))
    elif form == "disc":
        pen.circle(at.tolist(), size, colour)
    else:
        pen.polygon((at + size * np.array(CORNERS[form])).ravel().tolist(), colour)


def _arrow(pen: ImageDraw.ImageDraw, sender: np.ndarray, receiver: np.ndarray, bold: float) -> None:
    gap = receiver[:2] - sender[:2]
    if (length := np.hypot(*gap)) <= sender[2] + receiver[2]:
        return
    along = gap / length
    across = np.array([-along[1], along[0]]) * OVERSAMPLING
    tail, tip = sender[:2] + along * sender[2], receiver[:2] - along * receiver[2]
    neck = tip - along * 6 * OVERSAMPLING
    colour = (*ImageColor.getrgb(scene.BLACK), round(255 * (0.25 + 0.6 * bold)))
    pen.line([*tail, *neck], colour, round((0.6 + bold) * OVERSAMPLING))
    pen.polygon([*tip, *(neck + 3 * across), *(neck - 3 * across)], colour)
