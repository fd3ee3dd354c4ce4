"""Time the gradients of generated programs on NumPy and in the default mode once warm, and list the worst ratios.

The planner is made to compile at once whatever it would compile in the end.
"""

import argparse
import sys
from unittest import mock

import numpy as np

import autodiff as ad
from backends import costs
from benchmarks import report
from benchmarks.report import duration, times
from benchmarks.timing import CLOCKS, Measurement, best_time, disagreement

SHAPES = [(8, 8), (64, 64), (256, 256), (512, 512), (16384, 8), (8, 16384)]


def written(x, key, values):
    x = x * 1
    x[key] = values
    return x


def few_writes(x, y, rows):
    x = x * 1
    for row in rows[:6].tolist():
        x[row, 0] = ad.sin(x[row - 1, 0]) + y[row, 1]
    return x


# Each takes two matrices of one shape and a permutation of their rows, and gives a third.
STEPS = {
    "add": lambda x, y, rows: x + y,
    "multiply": lambda x, y, rows: x * ad.tanh(y),
    "sin": lambda x, y, rows: ad.sin(x),
    "where": lambda x, y, rows: ad.where(x > 0.3, x, y),
    "centre": lambda x, y, rows: x - ad.mean(y, axis=0),
    "max": lambda x, y, rows: x - ad.max(y, axis=1, keepdims=True),
    "softmax": lambda x, y, rows: ad.nn.softmax(x, axis=1),
    "cumsum": lambda x, y, rows: ad.cumsum(x, axis=0) / len(x),
    "cumprod": lambda x, y, rows: ad.cumprod(1 + ad.sin(x) / x.shape[1], axis=1),
    "sort": lambda x, y, rows: ad.sort(x + np.float32(1e-3) * y, axis=1),
    "matmul": lambda x, y, rows: x @ ad.tanh(y[:8].T) @ ad.tanh(y[:8]) / x.shape[1],
    "dot": lambda x, y, rows: x * (x.reshape(-1) @ y.reshape(-1) / x.size),
    "roll": lambda x, y, rows: ad.roll(x, 1, 1) - y,
    "transpose": lambda x, y, rows: x.T.reshape(x.shape),
    "concat": lambda x, y, rows: ad.concat([x[:, :3], y[:, 3:]], axis=1),
    "take rows": lambda x, y, rows: x[rows],
    "take columns": lambda x, y, rows: x[:, np.arange(x.shape[1]) // 2],
    "set rows": lambda x, y, rows: written(x, rows[:4], y[:4]),
    "stencil": lambda x, y, rows: written(x, np.s_[1:-1], (y[2:] + y[:-2]) / 2),
    "few writes": few_writes,
}


def generated(seed):
    """A description of a program, and a function that gives its value and gradient."""
    rng = np.random.default_rng(seed)
    shape, dtype = SHAPES[rng.integers(len(SHAPES))], rng.choice(["float32", "float64"])
    names, repeats = rng.choice(list(STEPS), rng.integers(1, 4)).tolist(), rng.choice([1, 2, 4])
    start, rows = [ad.asarray(rng.normal(size=shape), dtype) for _ in range(2)], rng.permutation(shape[0])

    @ad.value_and_grad
    def gradient(start):
        x, y = start
        for name in names * repeats:
            x, y = STEPS[name](x, y, rows), x
        return ad.mean(x * x + start[0] * start[1])

    def call():
        value, gradients = gradient(start)
        return [x.block_until_ready() for x in (value, *gradients)]

    return f"{seed}: {repeats} x ({', '.join(names)}) on {dtype}{list(shape)}", call


def measure(call, mode, clock, seconds):
    """The time of a warm call, the time of warming up, whether it then runs on XLA, and its answer."""
    with ad.execution(mode), mock.patch.multiple(costs, OPTIMISE_RUNS=1, SHARED_RUNS=1, runs_on_numpy=lambda *_: 0):
        start = clock()
        for _ in range(3):
            answer = Measurement(answers=[[x.numpy() for x in call()]])
        warming, before = clock() - start, ad.counters().xla_runs
        return best_time(call, seconds, clock), warming, ad.counters().xla_runs > before, answer


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("seeds", nargs="*", type=int, default=range(50), help="one for each program (default: 0 to 49)")
    parser.add_argument("--worst", type=int, default=15, help="how many rows the table has")
    parser.add_argument("--seconds", type=float, default=0.05, help="how long to time each program in each mode")
    parser.add_argument("--clock", choices=CLOCKS, default="wall", help="cpu suits a busy machine")
    options, rows, differing = parser.parse_args(arguments), [], []
    for name, call in map(generated, options.seeds):
        before, _, _, expected = measure(call, "numpy", CLOCKS[options.clock], options.seconds)
        after, warming, promoted, answer = measure(call, "auto", CLOCKS[options.clock], options.seconds)
        differing += [name] * (not disagreement(answer, expected) < 1)
        cells = [name, duration(before), duration(after), duration(warming) if promoted else "not compiled"]
        rows.append((before / after, cells))
    print(f"{report.machine()}. {len(rows)} programs. The answers differ in: {', '.join(differing) or 'none'}.")
    worst = [[*cells, times(gain)] for gain, cells in sorted(rows)[: options.worst]]
    worst.append(["**all programs**", "", "", "", report.mean_ratio([gain for gain, _ in rows])])
    report.table("NumPy's time over the default mode's", ["program", "NumPy", "default", "compiling", "ratio"], worst)
    return int(bool(differing))


if __name__ == "__main__":
    sys.exit(main())
