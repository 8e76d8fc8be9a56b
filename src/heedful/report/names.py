"""Names for a world's metrics, under which none can pass for one of heedful's own figures."""

import re
from collections.abc import Callable, Iterable

PREFIX = "metrics."
#: The terminal's lines, the tables' columns and marl-eval's keys.
RESERVED = re.compile(
    r"score|score_std|sd|episodes|method|label|return|step_count|run|report|trained|failed"
    r"|failed_seeds|ci_low|ci_high|95% interval|each seed|seed_\d+|bits|bits sent|bits_per_step"
    r"|agent scores|attention (precision|recall)|(world|method|model|channel|train)\..*",
    re.IGNORECASE,
)


def is_reserved(name: str) -> bool:
    """Tell whether heedful itself shows something under this name."""
    return RESERVED.fullmatch(name.strip()) is not None


def of_metrics(
    names: Iterable[str], is_taken: Callable[[str], bool] = is_reserved
) -> dict[str, str]:
    """Give each metric a title: its own name or, if that `is_taken`, "metrics." and its name."""
    titles = {name: name for name in names}
    for name in filter(is_taken, list(titles)):
        title = PREFIX + name
        while title in titles.values():
            title = PREFIX + title
        titles[name] = title
    return titles
