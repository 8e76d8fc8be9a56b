"""The one rule for how much influence counts, in sentences, moments, arrows and colours."""

LEAST_NATS = 1e-3


def threshold(top: float, untrained: float = 0.0) -> float:
    """Give the influence, in nats, that a link must exceed to count as moving its listener.

    Args:
        top: The influence of the strongest links, beside which a far weaker one means nothing.
        untrained: The mean influence in an untrained team, if it was measured.
    """
    return max(LEAST_NATS, 2 * untrained, top / 10)
