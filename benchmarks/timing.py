"""Times contenders in turns, so that a machine that slows down slows them all, and prints Markdown tables."""

import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

OURS = "gpumuster"


@dataclass(frozen=True)
class Timing:
    """In seconds."""

    median: float
    p99: float

    @classmethod
    def of(cls, samples: Sequence[float]) -> "Timing":
        return cls(float(np.median(samples)), float(np.quantile(samples, 0.99)))

    def __str__(self) -> str:
        return f"{duration(self.median)} ({duration(self.p99)})"


def duration(seconds: float) -> str:
    scale, unit = (1e6, "µs") if seconds < 1e-3 else (1e3, "ms") if seconds < 1 else (1, "s")
    return f"{float(f'{seconds * scale:.3g}'):g} {unit}"


def race(
    contenders: Mapping[str, Callable[[Any], Any]],
    inputs: Sequence[Any],
    is_right: Callable[[Any, Any], bool],
    rounds: int = 15,
) -> dict[str, Timing]:
    """Each contender gets all inputs in each round. Every result is checked, and the first round only warms up."""
    samples: dict[str, list[float]] = {name: [] for name in contenders}
    for round in range(rounds + 1):
        for name, contender in contenders.items():
            for given in inputs:
                start = time.perf_counter()
                result = contender(given)
                elapsed = time.perf_counter() - start
                if not is_right(given, result):
                    raise AssertionError(f"{name} gave a wrong result")
                if round:
                    samples[name].append(elapsed)
    return {name: Timing.of(times) for name, times in samples.items()}


def show(title: str, results: Mapping[str, Mapping[str, Timing]], peers: Sequence[str]) -> None:
    """One row for each piece of work. The last column says how many times faster we are than the best peer."""
    names = list(dict.fromkeys(name for timings in results.values() for name in timings))
    rows = [[title, *names, "Times faster"], ["---"] * (len(names) + 2)]
    for work, timings in results.items():
        best = min(timings[peer].median for peer in peers if peer in timings)
        rows.append([work, *(str(timings.get(name, "")) for name in names), f"{best / timings[OURS].median:.3g}"])
    print("\n".join(f"| {' | '.join(row)} |" for row in rows), end="\n\n", flush=True)
