"""Time several functions against each other on a machine that may be busy."""

import math
import time
from collections.abc import Callable, Iterable, Mapping, Sequence


def best_times(
    functions: Mapping[str, Callable[[], object]], *, rounds: int = 5, seconds: float = 0.02
) -> dict[str, float]:
    """Return the best time of one call of each function, in seconds.

    Each function is called once to warm it up. Then they take turns for `rounds` rounds, so that a slow
    spell of the machine hits them all. A turn repeats the call for about `seconds`. A function must
    not return before its work is done.
    """
    for function in functions.values():
        function()
    repeats = dict.fromkeys(functions, 1)
    best = dict.fromkeys(functions, math.inf)
    for _ in range(rounds):
        for name, function in functions.items():
            best[name] = min(best[name], time_of(function, repeats[name]))
            repeats[name] = max(1, int(seconds / max(best[name], 1e-7)))
    return best


def time_of(function: Callable[[], object], repeats: int = 1) -> float:
    """Return the mean time of `repeats` calls, in seconds."""
    start = time.perf_counter()
    for _ in range(repeats):
        function()
    return (time.perf_counter() - start) / repeats


def geometric_mean(values: Iterable[float]) -> float:
    logs = [math.log(value) for value in values]
    return math.exp(sum(logs) / len(logs))


def duration(seconds: float) -> str:
    """Write a time with three digits and a unit that suits it."""
    unit, scale = ("s", 1) if seconds >= 1 else ("ms", 1e3) if seconds >= 1e-3 else ("µs", 1e6)
    return f"{seconds * scale:.3g} {unit}"


def markdown(rows: Sequence[Mapping[str, object]]) -> str:
    """Return rows as a Markdown table whose columns are their keys."""
    columns = list(dict.fromkeys(key for row in rows for key in row))
    lines = [columns, ["---"] * len(columns), *([str(row.get(key, "")) for key in columns] for row in rows)]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)
