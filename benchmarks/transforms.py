"""Time each transform, small and large, with and without ad.jit, beside jax.jit and torch.func."""

import functools
import os
import sys
from types import SimpleNamespace

from benchmarks import libraries, report
from benchmarks.report import duration, megabytes, ratio, table, times
from benchmarks.timing import measure_in_turns
from benchmarks.workloads import normal

# A case takes a library's transforms, its array functions and a size, and gives a function and its arguments.


def network(xp, x, w1, w2):
    return xp.tanh(xp.tanh(x @ w1) @ w2)


def weights(n):
    return normal(n, n, std=n**-0.5), normal(n, n, std=n**-0.5)


def energy(xp):
    return lambda x, w1, w2: xp.sum(network(xp, x, w1, w2) ** 2) + xp.sum(xp.sin(x[1:]) * x[:-1])


def jvp(t, xp, n):
    def f(x, v, w1, w2):
        return t.jvp(lambda x: network(xp, x, w1, w2), (x,), (v,))

    return f, (normal(n, n), normal(n, n), *weights(n))


def vmap(t, xp, n):
    batched = t.vmap(functools.partial(network, xp), (0, None, None))
    return lambda *args: [batched(*args)], (normal(2 * n, n), *weights(n))


def per_example(t, xp, n):
    gradients = t.vmap(t.grad(energy(xp), (1, 2)), (0, None, None))
    return gradients, (normal(32, n), *weights(n))


def jacobian(t, xp, n):
    f = t.jacobian(functools.partial(network, xp))
    return lambda *args: [f(*args)], (normal(n), *weights(n))


def hessian(t, xp, n):
    f = t.hessian(energy(xp))
    return lambda *args: [f(*args)], (normal(n), *weights(n))


def hvp(t, xp, n):
    f = t.hvp(energy(xp))
    return lambda *args: [f(*args)], (normal(n, n), normal(n, n), *weights(n))


def scan(t, xp, n):
    """The gradient through 10,000 steps."""

    def loss(w, h, xs):
        return xp.sum(t.scan(lambda h, x: (xp.tanh(w @ h + x), None), h, xs)[0] ** 2)

    gradient, n = t.grad(loss), n // 4
    return lambda *args: [gradient(*args)], (normal(n, n, std=0.5 * n**-0.5), normal(n), normal(10_000, n))


def loop_hessian(t, xp, n):
    """Through 500 steps of a pendulum in a Python loop. What matters here is the time of the first call."""

    def miss(parameters):
        angle, speed, gravity, drag = (parameters[index] for index in range(4))
        for _ in range(500):
            speed = speed - 0.01 * (gravity * xp.sin(angle) + drag * speed)
            angle = angle + 0.01 * speed
        return (angle - 1) ** 2

    f = t.hessian(miss)
    return lambda parameters: [f(parameters)], (abs(normal(4)),)


def call(t, xp, n):
    """Next to no work, so that the time is the cost of a call."""
    return lambda x, y: [x * y + x], (normal(4), normal(4))


SIZES = {"small": 16, "large": 256}
CASES = {
    f"{case.__name__}_{label}": (case, size)
    for case in (jvp, vmap, per_example, jacobian, hessian, hvp, scan)
    for label, size in SIZES.items()
} | {"loop_hessian": (loop_hessian, 0), "call": (call, 0)}


def _autodiff():
    import autodiff as ad

    return ad


def _with_hvp(module, **others):
    def hvp(f):
        return lambda x, v, *rest: module.jvp(lambda x: module.grad(f)(x, *rest), (x,), (v,))[1]

    shared = {name: getattr(module, name) for name in ("grad", "jvp", "vmap", "hessian")}
    return SimpleNamespace(**shared, hvp=hvp, jacobian=module.jacrev, **others)


def _jax():
    import jax

    return _with_hvp(jax, scan=jax.lax.scan, jit=jax.jit)


def _torch():
    import torch.func

    def loop(body, carry, xs):  # PyTorch's own scan needs torch.compile
        for x in xs:
            carry, _ = body(carry, x)
        return carry, None

    return _with_hvp(torch.func, scan=loop)


# A library, its transforms, and whether to wrap the function in its jit.
CONTENDERS = {
    "autodiff": (libraries.autodiff, _autodiff, False),
    "ad.jit": (libraries.autodiff, _autodiff, True),
    "torch.func": (libraries.pytorch, _torch, False),
    "jax.jit": (libraries.jax, _jax, True),
}


def subject(name, contender, device="cpu"):
    (case, size), (load, load_transforms, jit) = CASES[name], CONTENDERS[contender]
    library, transforms = load(device), load_transforms()
    function, arguments = case(transforms, library.names, size)
    return library.subject(transforms.jit(function) if jit else function, [library.tensors(arguments)])


def deep_chain(checkpointed, backend, device):
    """The gradient of 8 blocks of 8 layers, whose activations take 4 MB each."""
    os.environ["AUTODIFF_EXECUTION"] = backend  # this is a fresh process, which has not imported autodiff yet
    library = libraries.autodiff(device)
    ad = library.names

    def block(x, w):
        for _ in range(8):
            x = ad.tanh(x @ w)
        return x

    def loss(w, x):
        for _ in range(8):
            x = (ad.checkpoint(block) if checkpointed else block)(x, w)
        return ad.mean(x * x)

    arguments = library.tensors([normal(32, 32, std=32**-0.5), normal(2**15, 32)])
    return library.subject(lambda *args: [ad.grad(loss)(*args)], [arguments])


def show_times(results, agreements, contenders):
    pairs = [pair for pair in [("autodiff", "torch.func"), ("ad.jit", "jax.jit")] if set(pair) <= set(contenders)]
    rows = [
        [
            name,
            *map(report.steady, row.values()),
            *[times(ratio(row[theirs].steady, row[ours].steady)) for ours, theirs in pairs],
            " / ".join(duration(measurement.totals.get(1)) for measurement in row.values()),
            agreements[name],
        ]
        for name, row in results.items()
    ]
    table(
        "Steady time per call", ["case", *contenders, *[f"{b} / {a}" for a, b in pairs], "first calls", "agree"], rows
    )
    ours, theirs = (getattr(results.get("call", {}).get(name), "steady", None) for name in ("ad.jit", "jax.jit"))
    if ours and theirs:
        print(f"\nA call of ad.jit costs {(ours - theirs) * 1e6:.1f} µs more than jax.jit's call of the same program.")


def main(arguments=None):
    kinds = dict.fromkeys(case.__name__ for case, _ in CASES.values())
    parser = report.parser(__doc__, [*dict.fromkeys([*kinds, *SIZES, *CASES]), "checkpoint"], [*CONTENDERS])
    options = parser.parse_args(arguments)
    contenders, wanted = options.only or [*CONTENDERS], set(options.names or [*CASES, "checkpoint"])
    measure = functools.partial(measure_in_turns, seconds=options.seconds, limit=options.limit)
    results, agreements = {}, {}
    for name in CASES:
        if wanted & {name, *name.rsplit("_", 1)}:
            row = results[name] = measure(subject, {c: (name, c, options.device) for c in contenders})
            report.progress(name, row)
            agreements[name] = report.agreement(row)
    print(f"{report.machine()}; device {options.device}. Ratios above 1 favour autodiff.")
    if results:
        show_times(results, agreements, contenders)
    if "checkpoint" in wanted:
        rows = []
        for backend in ("numpy", "xla"):
            variants = {"plain": (False, backend, options.device), "checkpointed": (True, backend, options.device)}
            row = results[name := f"checkpoint on {backend}"] = measure(deep_chain, variants)
            agreements[name] = report.agreement(row)
            cells = [f"{megabytes(m.added_memory)}, {report.steady(m)}" for m in row.values()]
            rows.append([backend, *cells, agreements[name]])
        table("Checkpointing 64 layers: peak host memory added, and time", ["backend", *row, "agree"], rows)
    return report.finish(options, results, agreements, {"autodiff", "ad.jit", "plain", "checkpointed"})


if __name__ == "__main__":
    sys.exit(main())
