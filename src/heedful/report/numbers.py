"""Numbers as text: short, but never 0 for what is not, and never alike for what differs."""

import bisect
import math
from collections.abc import Iterable, Sequence

import numpy as np

MISSING = "-"
ROUNDING = 1e-9  # a smaller share of a value is no difference
NOISE_NATS = 1e-6  # float32 leaves this much in the divergence between equal policies
LARGEST_PLAIN = 1e15


def number(value: float | None, gap: float = math.inf) -> str:
    """Format a number to three digits, or to one decimal from 10 up.

    Args:
        value: It reads as "-" if it is None or not finite.
        gap: A difference that must stay visible, for which digits are added.
    """
    if value is None or not math.isfinite(value):
        return MISSING
    if value == 0:
        return "0"
    size = math.floor(math.log10(abs(value)))
    is_plain = 10 <= abs(value) < LARGEST_PLAIN
    decimals = 1 if is_plain else 2 - size
    if ROUNDING * abs(value) < gap < math.inf:
        decimals = max(decimals, math.floor(-math.log10(gap)) + 1)
    return f"{value:,.{decimals}f}" if is_plain else f"{value:.{decimals + size + 1}g}"


def gaps(values: Iterable[float | None]) -> list[float]:
    """Measure how far each value is from the nearest different one, as a `gap` for `number`."""
    given = [math.nan if value is None else value for value in values]
    known = [-math.inf, *sorted(filter(math.isfinite, given)), math.inf]

    def gap(value: float) -> float:
        blur = ROUNDING * abs(value)
        below = known[bisect.bisect_left(known, value - blur) - 1]
        above = known[bisect.bisect_right(known, value + blur)]
        return min(value - below, above - value)

    return [gap(value) if math.isfinite(value) else math.inf for value in given]


def numbers(values: Sequence[float | None]) -> list[str]:
    """Format values that are read side by side, with the digits that tell them apart."""
    return list(map(number, values, gaps(values), strict=True))


def width(ends: Sequence[float] | None) -> float:
    """Measure an interval, as a `gap` for `number`. It is infinite if the ends do not differ."""
    return min(gaps(ends or ()), default=math.inf)


def interval(ends: Sequence[float] | None, gap: float = math.inf) -> str:
    """Format an interval, such as "1.5 to 2.25", with the digits that tell its ends apart."""
    if not ends:
        return MISSING
    return " to ".join(number(end, min(gap, width(ends))) for end in ends)


def nats(value: float | None) -> str:
    """Format a divergence or an entropy to two digits. Rounding noise reads as 0."""
    if value is None:
        return MISSING
    return "0" if abs(value) < NOISE_NATS else number(float(f"{value:.2g}"))


def running_totals(totals: np.ndarray) -> list[str]:
    """Format each step of a float32 running sum. What is left when rewards cancel reads as 0."""
    sizes = np.abs(totals)
    is_noise = sizes < 1e-6 * np.maximum.accumulate(np.nan_to_num(sizes))
    return [number(total) for total in np.where(is_noise, 0, totals).tolist()]


def counted(count: int, noun: str) -> str:
    """Format a count with its noun, such as "1 link" or "2,000 links"."""
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"
