"""Times contenders side by side, for `torch-cpuops bench` and the full benchmarks."""

import statistics
import time
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple, TypeVar

from torch import Tensor

T = TypeVar("T")


class Timing(NamedTuple):
    median: float  # seconds for one call
    spread: float  # the interquartile range, as a share of the median
    best: float = 0.0

    def __str__(self) -> str:
        unit, factor = ("µs", 1e6) if self.median < 1e-3 else ("ms", 1e3)
        return f"{float(f'{self.median * factor:.3g}'):g} {unit} ±{self.spread / 2:.0%}"


def race(
    contenders: Mapping[str, Callable[[], object]], rounds: int = 5, turn: float = 0.03
) -> dict[str, Timing]:
    """Give each contender `rounds` turns of `turn` seconds, so that noise falls on all alike."""
    samples: dict[str, list[float]] = {name: [] for name in contenders}
    for round_, name, run in _turns(contenders, rounds):
        # The first call wakes the threads and fills the caches. That is lost in a long one.
        first = _seconds(run, 1)
        if first > 10 * turn and round_ > 0:
            samples[name].append(first)
            continue
        batch = 20 if first < 2e-4 else 1
        deadline = time.perf_counter() + turn
        samples[name].append(_seconds(run, batch))
        while time.perf_counter() < deadline:
            samples[name].append(_seconds(run, batch))
    return {name: _summary(times) for name, times in samples.items()}


def race_answers(
    contenders: Mapping[str, Callable[[Callable[[], None]], object]], rounds: int
) -> dict[str, tuple[Timing, Timing]]:
    """The time to each contender's first token, and for each later one.

    A contender gives one answer, and calls its argument whenever a token is ready.
    """
    samples: dict[str, tuple[list[float], list[float]]] = {name: ([], []) for name in contenders}
    times: list[float] = []
    for _, name, answer in _turns(contenders, rounds):
        times[:] = [time.perf_counter()]
        answer(lambda: times.append(time.perf_counter()))
        samples[name][0].append(times[1] - times[0])
        samples[name][1].append((times[-1] - times[1]) / (len(times) - 2))
    return {name: (_summary(first), _summary(later)) for name, (first, later) in samples.items()}


def check_agreement(name: str, result: Tensor, reference: Tensor, limit: float) -> float:
    """The relative L2 error, which must be within `limit`: a wrong answer is not worth timing."""
    error = ((result.double() - reference.double()).norm() / reference.double().norm()).item()
    if not error <= limit:
        raise RuntimeError(f"{name} is off by {error:.2g}, and at most {limit:g} is allowed")
    return error


def _turns(contenders: Mapping[str, T], rounds: int) -> Iterator[tuple[int, str, T]]:
    for round_ in range(rounds):
        for name, contender in contenders.items():
            _wait_until_idle()
            yield round_, name, contender


def _seconds(run: Callable[[], object], calls: int) -> float:
    start = time.perf_counter()
    for _ in range(calls):
        run()
    return (time.perf_counter() - start) / calls


def _wait_until_idle() -> None:
    """A thread pool spins for a while after its last call, on the next contender's cores."""
    nap = 0.01
    for _ in range(50):
        before = time.process_time()
        time.sleep(nap)
        if time.process_time() - before < nap / 10:
            return


def _summary(times: list[float]) -> Timing:
    low, median, high = statistics.quantiles(
        times * 2 if len(times) == 1 else times, n=4, method="inclusive"
    )
    return Timing(median, (high - low) / median, min(times))
