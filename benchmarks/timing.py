"""Times contenders in turns, so that a machine that slows down slows them all."""

import gc
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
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


@dataclass(frozen=True)
class SelfTimed:
    """A contender in another process. It runs `take_turn` there, so that its times leave out the cost of being told."""

    take_turn: Callable[[Sequence[Any]], list[float]]


def take_turn(
    name: str, contender: Callable[[Any], Any], inputs: Sequence[Any], is_right: Callable[[str, Any, Any], bool]
) -> list[float]:
    """The seconds that each input took. Every result is checked."""
    times = []
    for given in inputs:
        start = time.perf_counter()
        result = contender(given)
        elapsed = time.perf_counter() - start
        if not is_right(name, given, result):
            raise AssertionError(f"{name} gave a wrong result")
        del result  # Or the next call would pay for freeing it.
        times.append(elapsed)
    return times


def race(
    contenders: Mapping[str, Callable[[Any], Any] | SelfTimed],
    inputs: Sequence[Any],
    is_right: Callable[[str, Any, Any], bool],
    rounds: int = 15,
    during: Mapping[str, Callable[[], AbstractContextManager[Any]]] | None = None,
) -> dict[str, Timing]:
    """Each contender gets all inputs in each round. Every result is checked, and the first round only warms up."""
    gc.collect()
    samples: dict[str, list[float]] = {name: [] for name in contenders}
    for round in range(rounds + 1):
        for name, contender in contenders.items():
            with (during or {}).get(name, nullcontext)():
                if isinstance(contender, SelfTimed):
                    times = contender.take_turn(inputs)
                else:
                    times = take_turn(name, contender, inputs, is_right)
            if round:
                samples[name] += times
    return {name: Timing.of(times) for name, times in samples.items()}
