"""The one timing harness: a call's history from cold to steady, taken in a process of its own."""

import multiprocessing
import os
import resource
import signal
import statistics
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from time import perf_counter, process_time
from typing import Any

import numpy as np

MILESTONES = (1, 30, 1000)
TURNS = 15
CLOCKS = {"wall": perf_counter, "cpu": process_time}
PATIENCE = 5  # how many times `seconds` to wait for a call to leave NumPy


@dataclass
class Subject:
    """Something to time."""

    call: Callable[[int], Any]  # makes call number i, and waits for its results
    arrays: Callable[[Any], list[np.ndarray]]  # those results, as NumPy arrays
    counters: Callable[[], Any] | None = None  # `ad.counters`, for autodiff
    period: int = 1  # calls this far apart do the same work


@dataclass
class Measurement:
    """Times are in seconds and memory in bytes. `failure` says why there are none."""

    failure: str | None = None
    steady: float | None = None
    totals: dict[int, float] = field(default_factory=dict)  # of the first n calls
    calls: int = 0  # totals beyond this many calls are extrapolated at the steady time
    promotion: float | None = None  # until the end of the first call that ran on XLA
    promotion_call: int | None = None
    compilations: int | None = None
    peak_memory: int | None = None  # resident, of the whole process
    added_memory: int | None = None  # the part that came after imports and inputs
    answers: list[list[np.ndarray]] = field(default_factory=list, repr=False)  # call 0's results, cold and warm


def peak_memory() -> int:
    status = Path("/proc/self/status")
    if status.exists():  # on Linux, getrusage would count the parent's peak too
        return int(status.read_text().partition("VmHWM:")[2].split()[0]) * 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def best_time(call: Callable[[], Any], seconds: float, clock: Callable[[], float] = perf_counter) -> float:
    """The time of the fastest call in about this many seconds, and in at least three calls."""
    times: list[float] = []
    while len(times) < 3 or sum(times) < seconds:
        before = clock()
        call()
        times.append(clock() - before)
    return min(times)


def _turn(subject: Subject, seconds: float, times: list[float]) -> float:
    """The mean time of a call over a while. A mean keeps the pauses that a library causes, such as collections."""
    subject.call(len(times))  # to wake its threads and refill the caches
    first, end = len(times), perf_counter() + seconds
    while len(times) == first or perf_counter() < end:
        for _ in range(min(subject.period, 16)):
            before = perf_counter()
            subject.call(len(times))
            times.append(perf_counter() - before)
    return statistics.fmean(times[first:])


def measure(subject: Subject, seconds: float, wait_for_turn: Callable[[], Any]) -> Measurement:
    """Call until warm, for about `seconds` and longer while promotion is pending, then time for `seconds` more."""
    result, times, baseline = Measurement(), [], peak_memory()
    elapsed, on_numpy = 0.0, False
    last = subject.counters and subject.counters()
    while True:
        before = perf_counter()
        answer = subject.call(len(times))
        times.append(perf_counter() - before)
        if len(times) == 1:
            result.answers.append(subject.arrays(answer))
        del answer
        elapsed += times[-1]
        if subject.counters:
            now = subject.counters()
            on_numpy = now.numpy_runs > last.numpy_runs
            if result.promotion is None and now.xla_runs > last.xla_runs:
                result.promotion, result.promotion_call = elapsed, len(times)
            last = now
        warmed = elapsed - max(times[: 2 * min(subject.period, 16)])  # a compilation is not warming up
        if warmed >= seconds * PATIENCE if on_numpy else warmed >= seconds or len(times) >= MILESTONES[-1]:
            break
    means = []
    for _ in range(TURNS):
        wait_for_turn()
        means.append(_turn(subject, seconds / TURNS, times))
    result.steady = statistics.median(means)
    result.calls = len(times)
    result.totals = {n: sum(times[:n]) + max(0, n - len(times)) * result.steady for n in MILESTONES}
    result.peak_memory = peak_memory()
    result.added_memory = result.peak_memory - baseline
    result.compilations = subject.counters and subject.counters().compilations
    result.answers.append(subject.arrays(subject.call(0)))
    return result


def _report(pipe: Any, build: Callable[..., Subject], args: tuple[Any, ...], seconds: float) -> None:
    def wait_for_turn() -> None:
        pipe.send(None)
        pipe.recv()

    try:
        pipe.send(measure(build(*args), seconds, wait_for_turn))
    except Exception as error:
        pipe.send(Measurement(failure=f"{type(error).__name__}: {str(error).partition(chr(10))[0][:200]}"))


def _turns(build: Callable[..., Subject], args: tuple[Any, ...], seconds: float, limit: float) -> Iterator[Any]:
    """Measure `build(*args)` in a fresh process: None after each turn, then the measurement."""
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    process = context.Process(target=_report, args=(theirs, build, args, seconds), daemon=True)
    process.start()
    theirs.close()
    try:
        while (result := ours.recv() if ours.poll(limit) else Measurement(failure=f"over {limit:g} s")) is None:
            os.kill(process.pid, signal.SIGSTOP)  # its idle threads would spin through another's turn
            yield None
            os.kill(process.pid, signal.SIGCONT)
            ours.send(None)
    except EOFError:
        result = Measurement(failure="crashed")
    finally:
        process.kill()
        process.join()
    yield result


def measure_in_turns(
    build: Callable[..., Subject], contenders: dict[str, tuple[Any, ...]], *, seconds: float, limit: float
) -> dict[str, Measurement]:
    """Measure `build(*args)` for each contender. They take turns, so that a drift in the machine's speed hits all.

    A process is killed if its warm-up or a turn takes over `limit` seconds.
    """
    running = {name: _turns(build, args, seconds, limit) for name, args in contenders.items()}
    results: dict[str, Any] = dict.fromkeys(contenders)
    while waiting := [name for name in contenders if results[name] is None]:
        for name in waiting:
            results[name] = next(running[name])
    return results


def measure_apart(build: Callable[..., Subject], *args: Any, seconds: float, limit: float) -> Measurement:
    return measure_in_turns(build, {"": args}, seconds=seconds, limit=limit)[""]


def disagreement(measurement: Measurement, reference: Measurement) -> float:
    """The largest error in any array, cold or warm, as a fraction of what its dtype allows: under 1 agrees."""
    worst = 0.0
    for answer in measurement.answers:
        for actual, expected in zip(answer, reference.answers[0], strict=True):
            if actual.shape != expected.shape or not np.isfinite(actual).all() or not np.isfinite(expected).all():
                return np.inf
            # In norm, since rounding may put a few units of a large network on the other side of a kink.
            allowed = (2e-3 if expected.dtype == np.float32 else 1e-8) * np.linalg.norm(expected.ravel())
            worst = max(worst, float(np.linalg.norm((actual - expected).ravel()) / (allowed + 1e-30)))
    return worst
