"""Time single ops with their gradients on NumPy, on XLA and in PyTorch, and list the worst ratios."""

import argparse
import re
import sys
from importlib.util import find_spec

import numpy as np

import autodiff as ad
from benchmarks import libraries, report
from benchmarks.contenders import CONTENDERS
from benchmarks.op_cases import CASES
from benchmarks.report import duration, ratio, times
from benchmarks.timing import CLOCKS, Measurement, best_time, disagreement


def subject(case, contender):
    """A function that gives the case's result, weighted and summed, and the gradient of that."""
    rng, library = np.random.default_rng(0), CONTENDERS[contender].library("cpu")
    arrays = [np.asarray(rng.uniform(0.1, 0.9, x), "float32") for x in case.inputs if isinstance(x, tuple)]
    others = [x for x in case.inputs if not isinstance(x, tuple)]
    with ad.execution("numpy"):
        size = case.function(ad, *libraries.autodiff("cpu").tensors([*arrays, *others])).numpy().size

    def loss(arrays, weights, *others):
        return case.function(library.names, *arrays, *others).reshape(-1) @ weights

    step = CONTENDERS[contender].step(loss, library.tensors(arrays))
    return library.subject(step, [library.tensors([rng.uniform(size=size).astype("float32"), *others])])


def measure(case, clock, seconds):
    """The time of a call on each backend and in PyTorch, and whether they all agree."""
    row, answers = {}, []
    for column in ["numpy", "xla"] + ["torch"] * bool(find_spec("torch")):
        timed = subject(case, "torch" if column == "torch" else "autodiff")
        with ad.execution("xla" if column == "xla" else "numpy"):
            answers.append(Measurement(answers=[timed.arrays(timed.call(0))]))
            row[column] = best_time(lambda: timed.call(0), seconds, clock)
    return row, all(disagreement(answer, answers[0]) < 1 for answer in answers)


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pattern", nargs="?", default="", help="a regular expression for the names of the cases")
    parser.add_argument("--worst", type=int, default=25, help="how many rows each table has")
    parser.add_argument("--seconds", type=float, default=0.02, help="how long to time each case on each backend")
    parser.add_argument("--clock", choices=CLOCKS, default="wall", help="cpu suits a busy machine")
    options = parser.parse_args(arguments)
    rows, differing = {}, []
    for name in filter(re.compile(options.pattern).search, CASES):
        rows[name], agree = measure(CASES[name], CLOCKS[options.clock], options.seconds)
        differing += [name] * (not agree)
        print(name, *[f"{column} {duration(time)}" for column, time in rows[name].items()], sep=", ", file=sys.stderr)
    print(f"{report.machine()}. {len(rows)} cases. The answers differ in: {', '.join(differing) or 'none'}.")
    for title, compared in [
        ("NumPy's time over XLA's", lambda row: ratio(row["numpy"], row["xla"])),
        ("PyTorch's time over NumPy's", lambda row: ratio(row.get("torch"), row["numpy"])),
        (
            "PyTorch's time over the faster backend's",
            lambda row: ratio(row.get("torch"), min(row["numpy"], row["xla"])),
        ),
    ]:
        ratios = {name: compared(row) for name, row in rows.items()}
        worst = sorted(filter(ratios.get, rows), key=ratios.get)[: options.worst]
        cells = [[n, *[duration(rows[n].get(c)) for c in ("numpy", "xla", "torch")], times(ratios[n])] for n in worst]
        cells.append(["**all cases**", "", "", "", report.mean_ratio(list(ratios.values()))])
        report.table(title, ["case", "NumPy", "XLA", "PyTorch", "ratio"], cells)
    return int(bool(differing))


if __name__ == "__main__":
    sys.exit(main())
