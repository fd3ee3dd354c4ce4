"""Time each workload's value and gradient beside PyTorch and JAX, each in a process of its own."""

import sys

from benchmarks import report, workloads
from benchmarks.contenders import CONTENDERS, GROUPS, WORKLOADS, subject
from benchmarks.report import duration, megabytes, ratio, table, times
from benchmarks.timing import MILESTONES, measure_in_turns

OURS = {"autodiff", "ad.jit", "tape"}
EXTRAS = {"--jit": "ad.jit", "--tape": "tape", "--compile": "torch.compile"}


def speedups(title, groups, results, pairs, value, cell, more=None):
    """A table of one figure per contender, then the ratio for each pair, with each group's geometric mean."""
    contenders, more, rows = list(next(iter(results.values()))), more or {}, []
    for group, names in groups.items():
        ratios = {n: [ratio(value(results[n][b]), value(results[n][a])) for a, b in pairs] for n in names}
        for name in names:
            extra = [column[name] for column in more.values()]
            rows.append([name, *map(cell, results[name].values()), *map(times, ratios[name]), *extra])
        if pairs:
            means = [report.mean_ratio(list(column)) for column in zip(*ratios.values(), strict=True)]
            rows.append([f"**{group}**", *[""] * len(contenders), *means, *[""] * len(more)])
    table(title, ["workload", *contenders, *[f"{b} / {a}" for a, b in pairs], *more], rows)


def totals(results, ours):
    def cell(measurement, count):
        return ("~" if 0 < measurement.calls < count else "") + duration(measurement.totals.get(count))

    rows = []
    for name, row in results.items():
        cells = [" / ".join(cell(measurement, count) for count in MILESTONES) for measurement in row.values()]
        peers = [row[peer].totals for peer in ("torch", "jax.jit") if peer in row and row[peer].totals]
        best = {count: min((peer[count] for peer in peers), default=None) for count in MILESTONES}
        rows.append([name, *cells, " / ".join(times(ratio(best[n], row[ours].totals.get(n))) for n in MILESTONES)])
    title = "Total time of the first 1 / 30 / 1,000 calls (~ is extrapolated at the steady time)"
    table(title, ["workload", *row, f"better of torch and jax.jit / {ours}"], rows)


def show(groups, results, agreements, contenders):
    ours = [name for name in contenders if name in OURS]
    pairs = [(a, b) for a in ours for b in contenders if b not in OURS and (a, b) != ("tape", "jax.jit")]
    agree = {"gradients agree": agreements}
    speedups("Steady time per call", groups, results, pairs, lambda m: m.steady, report.steady, agree)
    promotions = {
        f"{a} on XLA after": {
            name: f"{duration(row[a].promotion)}, call {row[a].promotion_call}" if row[a].promotion else "-"
            for name, row in results.items()
        }
        for a in ours[:1]
    }
    first = lambda measurement: measurement.totals.get(1)
    speedups("First call, and promotion", groups, results, pairs, first, lambda m: duration(first(m)), promotions)
    totals(results, contenders[0])
    memory = lambda m: f"{megabytes(m.peak_memory)} (+{megabytes(m.added_memory)})" if m.peak_memory else "-"
    title = "Peak resident memory of the process (and the part added after imports and inputs)"
    speedups(title, groups, results, pairs, lambda m: m.peak_memory, memory)


def main(arguments=None):
    parser = report.parser(
        __doc__ + f" By default, the groups {', '.join(workloads.GROUPS)}.",
        ["all", *GROUPS, *WORKLOADS],
        [*CONTENDERS],
    )
    parser.add_argument("--scale", type=int, default=1, help="multiplies each batch or problem size")
    for flag, name in EXTRAS.items():
        parser.add_argument(flag, dest="extras", action="append_const", const=name, default=[], help=f"add {name}")
    options = parser.parse_args(arguments)
    chosen = [*(options.only or ["autodiff", "torch", "jax.jit"]), *options.extras]
    contenders = [name for name in CONTENDERS if name in chosen]
    wanted = set(options.names or workloads.GROUPS)
    groups = {
        group: names
        for group, members in GROUPS.items()
        if (names := [w.__name__ for w in members if wanted & {"all", group, w.__name__}])
    }
    results, agreements = {}, {}
    for name in (name for names in groups.values() for name in names):
        able = [c for c in contenders if name not in CONTENDERS[c].cannot]
        limit = options.limit * (8 if "torch.compile" in able else 1)  # it runs a C++ compiler
        arguments = {contender: (name, contender, options.scale, options.device) for contender in able}
        measured = measure_in_turns(subject, arguments, seconds=options.seconds, limit=limit)
        row = results[name] = {contender: measured.get(contender, report.CANNOT) for contender in contenders}
        report.progress(name, measured)
        agreements[name] = report.agreement(row)
    print(f"{report.machine()}; device {options.device}, scale {options.scale}. Ratios above 1 favour autodiff.")
    show(groups, results, agreements, contenders)
    return report.finish(options, results, agreements, OURS)


if __name__ == "__main__":
    sys.exit(main())
