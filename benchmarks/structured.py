"""Time the structured derivatives beside the JAX packages made for each, all compiled, each in a process of its own.

Install the peers with `pip install asdex folx`. One that is missing is left out.
"""

import functools
import importlib.util
import itertools
import sys

import numpy as np

from benchmarks import report
from benchmarks.timing import Subject, measure_in_turns

OURS, EAGER, BY_HAND = "autodiff", "autodiff eager", "by hand"


def _libraries(contender):
    """The array namespace, and the module whose transforms go with it."""
    if contender in (OURS, EAGER):
        import autodiff as ad

        return ad, ad
    import jax

    jax.config.update("jax_enable_x64", True)
    return jax.numpy, jax


def _compiled(contender, function, *arguments):
    import jax

    xp, library = _libraries(contender)
    function, arguments = library.jit(function), jax.tree.map(xp.asarray, arguments)

    def call(_):
        results = function(*arguments)
        for x in results:
            x.block_until_ready()
        return results

    return Subject(call, lambda results: [np.asarray(x) for x in results])


# Sparse derivatives


def _diffused(xp, u):
    return xp.roll(u, 1, 0) + xp.roll(u, -1, 0) + xp.roll(u, 1, 1) + xp.roll(u, -1, 1) - 4 * u


def _brusselator(xp, side, state):
    u, v = xp.reshape(state, (2, side, side))
    reaction = u * u * v
    rates = [1 + reaction - 4.4 * u + 10 * _diffused(xp, u), 3.4 * u - reaction + 10 * _diffused(xp, v)]
    return xp.reshape(xp.stack(rates), (-1,))


def _surface_area(xp, side, state):
    u = xp.reshape(state, (2 * side, side))
    return xp.sum(xp.sqrt(1 + (u[1:, :-1] - u[:-1, :-1]) ** 2 + (u[:-1, 1:] - u[:-1, :-1]) ** 2))


def _sparse_arrays(matrix):
    return [matrix @ np.random.default_rng(1).normal(size=matrix.shape[1])]


def _sparse(contender, f, side):
    kind, x = "jacobian" if f is _brusselator else "hessian", np.random.default_rng(0).uniform(size=2 * side * side)
    return _sparse_subject(contender, kind, functools.partial(f, _libraries(contender)[0], side), x)


def _sparse_subject(contender, kind, f, x):
    """A SciPy matrix from NumPy values, as `solve_ivp` asks for it. "asdex BCOO" stays inside JAX instead."""
    xp, library = _libraries(contender)
    if contender in (OURS, EAGER):
        evaluate = getattr(library, f"sparse_{kind}")(f)
        evaluate = library.jit(evaluate) if contender == OURS else evaluate
        return Subject(lambda _: evaluate(x), _sparse_arrays, library.counters)
    import asdex
    import scipy.sparse

    if contender == "asdex":
        evaluate = getattr(asdex, kind)(f, x, output_format="scipy_csr")
        return Subject(lambda _: evaluate(x), _sparse_arrays)
    evaluate, x = library.jit(getattr(asdex, kind)(f, x)), xp.asarray(x)
    as_scipy = lambda m: scipy.sparse.coo_array((np.asarray(m.data), tuple(np.asarray(m.indices).T)), m.shape)
    return Subject(lambda _: library.block_until_ready(evaluate(x)), lambda m: _sparse_arrays(as_scipy(m)))


def _reprojection(xp, camera, point, seen):
    """The error in where a camera sees a point, as in the BAL problems. It broadcasts over leading axes."""
    dot = lambda a, b: xp.sum(a * b, axis=-1, keepdims=True)
    angle = xp.sqrt(dot(camera[..., :3], camera[..., :3]))
    axis, cos = camera[..., :3] / angle, xp.cos(angle)
    turned = point * cos + xp.cross(axis, point) * xp.sin(angle) + axis * dot(axis, point) * (1 - cos)
    moved = turned + camera[..., 3:6]
    flat = -moved[..., :2] / moved[..., 2:]
    radius = dot(flat, flat)
    return camera[..., 6:7] * (1 + radius * (camera[..., 7:8] + radius * camera[..., 8:])) * flat - seen


def bundle_adjustment(contender, cameras=50, points=8000, views=4):
    """Each point is seen by a few cameras. "by hand" is our own `vmap(jacobian)`, put into a known pattern."""
    import scipy.sparse

    xp, library = _libraries(OURS if contender == BY_HAND else contender)
    rng = np.random.default_rng(0)
    which = np.repeat(np.arange(points), views)
    by = np.argsort(rng.uniform(size=(points, cameras)))[:, :views].ravel()
    x = np.append(rng.normal(size=(cameras, 9)) / 4 + np.eye(9)[5] * 9, rng.normal(size=(points, 3)))
    seen, by_, which_ = map(xp.asarray, (rng.normal(size=(len(by), 2)), by, which))

    def observed(x):
        return xp.reshape(x[: 9 * cameras], (-1, 9))[by_], xp.reshape(x[9 * cameras :], (-1, 3))[which_], seen

    if contender != BY_HAND:
        return _sparse_subject(contender, "jacobian", lambda x: xp.reshape(_reprojection(xp, *observed(x)), (-1,)), x)
    each = library.vmap(library.jacobian(functools.partial(_reprojection, xp), (0, 1)))
    entries = library.jit(lambda x: xp.concat(each(*observed(x)), axis=-1))
    columns = np.hstack([9 * by[:, None] + np.arange(9), 9 * cameras + 3 * which[:, None] + np.arange(3)])
    columns = np.repeat(columns, 2, axis=0).ravel().astype(np.int32)
    starts = np.arange(0, columns.size + 1, 12, np.int32)
    matrix = lambda _: scipy.sparse.csr_array((entries(x).numpy().ravel(), columns, starts), (2 * len(by), x.size))
    return Subject(matrix, _sparse_arrays, library.counters)


def detection(contender):
    """Finding and colouring a pattern. Each call has a grid of its own; ours includes evaluating it, on NumPy."""
    xp, library = _libraries(contender)
    shapes = itertools.count()

    def call(_):
        extra = next(shapes)
        f, x = lambda x: _brusselator(xp, 40, x[extra:]), np.ones(3200 + extra)
        if contender == OURS:
            return library.sparse_jacobian(f)(x).nnz
        import asdex

        return asdex.jacobian_coloring(f, x).sparsity.nnz

    return Subject(call, lambda entries: [np.array([float(entries)])])


# Laplacians and Taylor mode


def _network(sizes):
    rng = np.random.default_rng(0)
    return [(rng.normal(size=(m, n)) / m**0.5, rng.normal(size=n) / 4) for m, n in itertools.pairwise(sizes)]


def _predict(xp, layers, x):
    for w, b in layers[:-1]:
        x = xp.tanh(x @ w + b)
    return (x @ layers[-1][0] + layers[-1][1])[..., 0]


def _laplacian(contender, points):
    xp, library = _libraries(contender)

    def laplacians(layers, xs):
        f = functools.partial(_predict, xp, layers)
        if contender == "folx":
            import folx

            return [library.vmap(lambda x: folx.forward_laplacian(f)(x).laplacian)(xs)]
        each = library.laplacian(f) if contender == OURS else lambda x: xp.trace(library.hessian(f)(x))
        return [library.vmap(each)(xs)]

    xs = np.random.default_rng(1).normal(size=(points, 30))
    return _compiled(contender, laplacians, _network([30, 128, 128, 128, 1]), xs)


def _taylor(contender, network, order):
    xp, library = _libraries(contender)

    def series(layers, x, v):
        f = lambda x: _predict(xp, layers, x) if network else xp.exp(xp.sin(x)) * xp.tanh(x) / (1 + x * x)
        if contender == OURS:
            return library.derivatives(f, order)(x, v)
        if contender == "jet":
            from jax.experimental.jet import jet

            value, rest = jet(f, (x,), ([v, *[xp.zeros_like(v)] * (order - 1)],))
            return [value, *rest]
        g = lambda x: [f(x)]
        for _ in range(order):
            g = lambda x, g=g: (lambda lower, higher: [*lower, higher[-1]])(*library.jvp(g, (x,), (v,)))
        return g(x)

    x, v = np.random.default_rng(1).normal(size=(2, 256, 4) if network else (2, 10_000))
    return _compiled(contender, series, _network([4, 64, 64, 1]) if network else [], x, v)


def fixed_point(contender):
    """The gradient of a layer's equilibrium. The unrolled loops take as many steps as the tolerance needs."""
    xp, library = _libraries(OURS if contender == "unrolled" else contender)
    rng = np.random.default_rng(0)
    w, b = 0.95 * np.linalg.qr(rng.normal(size=(256, 256)))[0], rng.normal(size=256) / 10
    x, steps = np.zeros(256), 1
    while np.abs(x - (x := np.tanh(w @ x + b))).max() > 1e-10:
        steps += 1

    def loss(w, b):
        layer, start = lambda x, params: xp.tanh(params[0] @ x + params[1]), xp.zeros(256)
        if contender == OURS:
            return xp.sum(library.fixed_point(layer, start, (w, b)) ** 2)
        scan = library.scan if contender == "unrolled" else library.lax.scan
        return xp.sum(scan(lambda x, _: (layer(x, (w, b)), None), start, length=steps)[0] ** 2)

    return _compiled(OURS if contender == "unrolled" else contender, library.grad(loss, (0, 1)), w, b)


SPARSE, LAPLACIAN, TAYLOR = [EAGER, "asdex", "asdex BCOO"], ["folx", "jax.hessian"], ["jet", "nested jvp"]
CASES = {  # what to build, and its peers
    "sparse_jacobian": (functools.partial(_sparse, f=_brusselator, side=40), SPARSE),
    "sparse_jacobian_100k": (functools.partial(_sparse, f=_brusselator, side=224), SPARSE),
    "sparse_hessian": (functools.partial(_sparse, f=_surface_area, side=40), SPARSE),
    "bundle_adjustment": (bundle_adjustment, [*SPARSE, BY_HAND]),
    "detection": (detection, ["asdex"]),
    "laplacian_16": (functools.partial(_laplacian, points=16), LAPLACIAN),
    "laplacian_256": (functools.partial(_laplacian, points=256), LAPLACIAN),
    **{
        f"{name}_order_{order}": (functools.partial(_taylor, network=name == "network", order=order), TAYLOR)
        for name in ("network", "pointwise")
        for order in (4, 8)
    },
    "fixed_point": (fixed_point, ["unrolled", "jax unrolled"]),
}


def subject(name, contender):
    return CASES[name][0](contender)


def _is_installed(contender):
    package = contender.split()[0]
    return package not in ("asdex", "folx") or importlib.util.find_spec(package) is not None


def main(arguments=None):
    everyone = list(dict.fromkeys([OURS, *[peer for _, peers in CASES.values() for peer in peers]]))
    parser = report.parser(__doc__, list(CASES), everyone)
    options = parser.parse_args(arguments)
    if options.device != "cpu":
        parser.error("these benchmarks run on the CPU only")
    results, agreements, rows = {}, {}, []
    for name in options.names or CASES:
        chosen = [c for c in filter(_is_installed, [OURS, *CASES[name][1]]) if c in (options.only or everyone)]
        arguments = {contender: (name, contender) for contender in chosen}
        row = results[name] = measure_in_turns(subject, arguments, seconds=options.seconds, limit=options.limit)
        report.progress(name, row)
        agreements[name] = report.agreement(row)
        ours = row[OURS].steady if OURS in row else None
        for contender, measurement in row.items():
            speedup = "" if contender == OURS else report.times(report.ratio(measurement.steady, ours))
            memory = report.megabytes(measurement.peak_memory)
            rows.append([name, contender, report.steady(measurement), speedup, memory, agreements[name]])
    print(f"{report.machine()}; float64. Ratios above 1 favour autodiff.")
    header = ["case", "contender", "time", "over autodiff's", "peak memory", "answers agree"]
    report.table("Steady time per call", header, rows)
    return report.finish(options, results, agreements, {OURS})


if __name__ == "__main__":
    sys.exit(main())
