"""Each array function against NumPy's: its values and dtype, and its derivatives by finite differences of NumPy's."""

import warnings

import numpy as np
import pytest

import autodiff as ad

X = np.random.default_rng(0).normal(size=(3, 4, 5))
MASK = X > -0.3
HOLES = np.where(np.random.default_rng(1).random(X.shape) < 0.3, np.nan, 0)
METHODS = [
    "linear", "lower", "higher", "nearest", "midpoint", "inverted_cdf", "averaged_inverted_cdf", "closest_observation",
    "interpolated_inverted_cdf", "hazen", "weibull", "median_unbiased", "normal_unbiased",
]  # fmt: skip
PAD_MODES = ["constant", "edge", "wrap", "reflect", "symmetric", "linear_ramp", "maximum", "minimum", "mean", "median"]


def changed(function, x, *args, **kwargs):
    x = x * 1
    assert function(x, *args, **kwargs) is None
    return x


# Each family gives a list of results. `m` is NumPy or `ad`, `x` has the shape (3, 4, 5), `a` (4, 5) and `v` (5,).
FAMILIES = {
    "creation": lambda m, x, a, v: [
        m.linspace(v[0], v[1], 4), m.linspace(v, a, 3, endpoint=False, axis=-1), m.linspace(v[0], 2, 1),
        m.linspace(v[0], 2, 0), *m.linspace(0, v[0], 3, retstep=True), m.logspace(v[0], v[1], 3, base=2.0),
        m.geomspace(-(v[0] ** 2), -3, 4), m.full((2, 5), v), m.full_like(a, v[0]), *m.meshgrid(v, a[:, 0], v[:2]),
        *m.meshgrid(v, v[:2], indexing="ij", sparse=True), m.diag(v), m.diag(v, -2), m.diag(a, 1), m.diag(a, 9),
        m.diagflat(a[:2, :2], 1), m.tril(x, -1), m.triu(a, 1), m.triu(v), m.vander(v, 3), m.vander(v, increasing=True),
        m.array([[v[0], 1.0], [0.0, v[1]]], ndmin=3), m.arange(5), m.arange(1, 2, 0.3), m.arange(7, -3, -4),
        m.arange(0.5, 4, 1.5, dtype=int), m.tri(2, 3, 1), m.identity(2), m.indices((2, 3)), *m.triu_indices(3, 1),
        m.linspace(-5, 5, 4, dtype=int),
    ],
    "shapes": lambda m, x, a, v: [
        m.transpose(x, (1, 0, 2)), m.swapaxes(x, 0, -1), m.rollaxis(x, 2), m.rollaxis(x, 0, 3), m.rollaxis(x, 0, -1),
        x.ravel(), x.flatten("F"), m.reshape(x, (6, -1), order="F"), *m.atleast_1d(v[0], v), *m.atleast_2d(v[0], v, x),
        *m.atleast_3d(v[0], v, a, x), *m.broadcast_arrays(v, a), m.flip(x, (0, 2)), m.fliplr(a), m.flipud(a),
        m.flip(x[:0]), *[m.rot90(x, k, (2, 0)) for k in range(-1, 3)], m.roll(x, 7), m.roll(x, (1, -2), (0, 2)),
        m.roll(x, (1, 2), 1), m.roll(x[:0], 1, 0), m.tile(v, (2, 3)), m.tile(x, 2), m.tile(a, (0, 1)), m.repeat(a, 2),
        m.repeat(a, [0, 2, 1, 3], 0), m.repeat(v[0], 3), m.resize(v, (3, 4)), m.diagonal(x, -1, 2, 0),
        m.diagonal(x[:, :0]), x.transpose(2, 0, 1), x.reshape(12, 5), v.transpose(0),
    ],
    "joining": lambda m, x, a, v: [
        m.concatenate([a, a * 2], 1), m.concatenate([a, v], None), m.vstack([a, v]), m.hstack([v, v[0]]),
        m.hstack([a, a]), m.dstack([a, a]), m.column_stack([a.T, v]), m.stack([v, v], -1), *m.unstack(a, axis=1),
        m.block([[a, a[:, :1]], [v, v[0]]]), m.r_[v, 0, 1:4, v[0]], m.c_[v, a.T], m.r_[0:1:3j], *m.split(x, 2, 1),
        *m.split(v, [1, 1, -1, 9]), *m.array_split(v, 3), *m.vsplit(a, 2), *m.hsplit(a, [2]), *m.dsplit(x, [3]),
        m.append(a, v), m.append(a, v[None], 0), m.delete(a, [1, -1], 1), m.delete(a, slice(1, 9, 3)),
        m.insert(v, 2, v[0]), m.insert(a, 1, v[:4], 1), m.insert(a, [1], a[:, :2], 1), m.insert(v, [3, 0, 3], v[:3]),
        m.insert(a, slice(0, 4, 2), 7, 0), m.insert(v, -1, a[0]),
    ],
    "products": lambda m, x, a, v: [
        m.dot(x, v), m.dot(a.T, x), m.dot(v[0], a), m.dot(v, v), m.inner(x, a), m.outer(a, v), m.vdot(a, x[1]),
        m.tensordot(x, a), m.tensordot(x, x, ([2, 0], [-1, 0])), m.tensordot(v, a, 0),
        m.tensordot(x[:0], x[:0], (0, 0)),
        m.vecdot(x, a), m.vecdot(x, a, axis=-2), m.matvec(x, v), m.vecmat(a[:, 0], x), m.kron(a, v), m.kron(v[:2], x),
        m.cross(x, x[::-1] ** 2, axis=0), m.cross(a[:, :3], v[:3], axisc=0), m.trace(x, 1, 1, 2), a.dot(v), a.trace(),
    ],
    "scans": lambda m, x, a, v: [
        m.cumsum(x), m.cumsum(x, 1), m.cumprod(x, 0), m.cumprod(a), m.cumprod(x * MASK, -1), m.cumprod(x[:0], 0),
        m.prod(x, (0, 2)), m.prod(a * MASK[0], 1, keepdims=True), m.prod(x[:0], 0), m.prod(v[0]), m.prod(a, ()),
        m.cumulative_sum(a, axis=0, include_initial=True), m.cumulative_prod(v, include_initial=True),
        m.sum(x, 1, where=MASK, initial=2.0), m.prod(x, 1, where=MASK), m.max(x, 0, where=MASK, initial=0.1),
        m.min(x[:0], 0, initial=1.0), m.ptp(x, 1), m.count_nonzero(x * MASK, 1), m.all(x > 0, 0, where=MASK),
    ],
    "statistics": lambda m, x, a, v: [
        m.var(x), m.var(x, (0, 2), ddof=1, keepdims=True), m.std(x, 1), m.std(a, correction=1),
        m.std(a, 1, where=MASK[0]),
        m.mean(x, (0, 1), where=MASK), m.average(a), *m.average(x, 2, v**2, returned=True),
        m.average(x, (2, 1), a.T**2), m.cov(a), m.cov(v, a[0] ** 2, bias=True), m.cov(a, rowvar=False), m.cov(v),
        m.cov(a, fweights=[1, 2, 0, 3, 1], aweights=v**2), m.corrcoef(a), m.corrcoef(v, v**2),
        m.bincount([1, 4, 1, 0, 1], v, 7), m.bincount([1, 4, 1]), m.var(a + 1j * a**2), m.cov(a + 1j * a**2),
    ],
    "nan": lambda m, x, a, v: [
        f(x + HOLES, axis) for axis in (None, 0) for f in (
            m.nansum, m.nanprod, m.nanmean, m.nanvar, m.nanstd, m.nanmax, m.nanmin, m.nancumsum, m.nancumprod,
            m.nanmedian, m.median, lambda y, axis: m.nanquantile(y, [0.3, 1], axis),
        )
    ] + [m.nanargmax(x + HOLES), m.nanargmin(x + HOLES, 2), m.nanpercentile(x + HOLES, 40, 2)],
    "sorting": lambda m, x, a, v: [
        m.sort(x), m.sort(x, 0), m.sort(a, None), m.argsort(x, 1), m.sort(x[:0], 0), m.partition(v, 2)[2],
        m.median(x), m.median(x, (0, 2), keepdims=True), m.median(v), m.median(x[:0], 0),
        m.percentile(a, [[0, 100]], 1),
        m.quantile(x, 1 / (1 + v**2), (0, 1), keepdims=True), m.searchsorted(m.sort(v), x[1]),
        m.digitize(a, [1, 0, -1]),
        m.digitize(a, [-1, 0, 1], right=True), m.lexsort([v, v > 0]), m.isin(a > 0, [True]), m.isin(x[1], x[1:, 2]),
        m.take_along_axis(x, m.argmax(x, 1, keepdims=True), 1), changed(lambda y: y.sort(0), a),
    ],
    "quantile methods": lambda m, x, a, v: [m.quantile(a, [0, 0.1, 0.5, 0.6, 0.7, 1], 1, method=k) for k in METHODS],
    "indexing": lambda m, x, a, v: [
        m.take(x, [[1, 1], [-1, 0]], 1), m.take(a, [25, -30], mode="wrap"), m.take(a, [25, -30], 1, mode="clip"),
        m.take(a, [], 0), m.compress([0, 1, 1], a, 1), m.extract(MASK, x), m.select([a > 1, a > 0], [a, a**2], -1),
        m.choose([0, 2, 1, 1, 0], [a, v, 3]), m.piecewise(v, [v < 0, v < -0.2], [lambda t: -t, 4, lambda t: t**2]),
        a[m.ix_([0, 2], [True, False, True, False, True])], *m.unravel_index([7, 19], (4, 5)),
        m.ravel_multi_index(([1, 3], [2, 4]), (4, 5)), m.apply_along_axis(lambda t: m.outer(t, t[:2]), 1, x[:2, :, :2]),
        (np.lib.stride_tricks if m is np else m).sliding_window_view(x, (2, 3), (2, 1)),
    ],
    "writing": lambda m, x, a, v: [
        changed(m.put, a, [3, -1, 3], v[:2]), changed(m.putmask, a, MASK[0], v[:3]), changed(m.place, a, MASK[0], v),
        changed(m.copyto, a, v**2, where=MASK[0]), changed(m.fill_diagonal, a, v[:2]), changed(m.fill_diagonal, a.T, 0),
        changed(m.fill_diagonal, x.reshape(12, 5), v, wrap=True), changed(m.fill_diagonal, x[:, :3, :3], v[0]),
        changed(m.put_along_axis, a, np.array([[0], [2], [2], [1]]), v[0], 1), changed(lambda y: y.fill(v[0]), a),
    ],
    "padding": lambda m, x, a, v: [
        *[m.pad(a, ((1, 9), (11, 0)), mode) for mode in PAD_MODES], m.pad(a[:1], 2, "reflect"), m.pad(a[:0], 1),
        *[m.pad(a, (13, 12), mode, reflect_type="odd") for mode in ("reflect", "symmetric")],
        m.pad(a, 1, constant_values=((1, 2), (3, v[0]))), m.pad(a, 2, "mean", stat_length=(2, 3)),
        m.pad(v, (2, 3), "linear_ramp", end_values=(5, -4)), m.pad(v, 1, constant_values=2.5),
    ],
    "signals": lambda m, x, a, v: [
        m.diff(x, 2, 1), m.diff(a, prepend=0, append=a[:, :2]), m.diff(v, 7), m.diff(v > 0), m.ediff1d(a, v, v[0]),
        *m.gradient(a), m.gradient(x, v[0], axis=1, edge_order=2), m.gradient(a, m.cumsum(v**2), axis=1),
        *m.gradient(a, 2.0, m.cumsum(v**2), edge_order=2), m.trapezoid(x), m.trapezoid(x, a[:, 0], axis=1),
        m.trapezoid(a, x[1], axis=0), m.trapezoid(v, dx=v[0]), m.trapezoid(v[:0]), m.unwrap(4 * a, axis=0),
        m.interp(x[1], m.sort(v), a[1]), m.interp(x[1], m.sort(v), a[1], v[0], 3), m.interp(a, v[:1] / 2, v[1:2]),
        m.interp(x[1], v, a[1], period=1.5), m.polyval(v, a), m.polyder(v, 2), m.polyadd(v, v[:2]), m.polymul(v, v[:2]),
        m.polysub(v[:2], v), m.polyint(v, 2, [1, 3]),
    ],
    "convolutions": lambda m, x, a, v: [
        *[
            f(v[:n], a[1, :k], mode) for f in (m.convolve, m.correlate) for mode in ("full", "same", "valid")
            for n, k in ((5, 2), (4, 3), (2, 5), (3, 4), (4, 4))
        ],
        m.correlate(v * 1j + 1, a[1, :2] * (1 + 2j), "full"), m.correlate(v[:2] * 1j, a[1] * (1 + 2j), "same"),
        m.convolve([1, 2**60, 3], [1, 2]),
    ],
}  # fmt: skip


def results(family, m, x):
    with warnings.catch_warnings(action="ignore"):
        return FAMILIES[family](m, x, x[0], x[0, 0])


def score(family, m, x):
    """One number to which every finite element of every result contributes differently."""
    flat = m.concatenate([y for y in results(family, m, x) if y.dtype.kind in "fc"], None)
    weights = np.exp(1j * np.arange(flat.size))
    return m.sum(m.sin(m.real(m.where(m.isfinite(flat), flat, 0) * weights)))


@pytest.mark.parametrize("family", FAMILIES)
def test_values_shapes_and_dtypes_are_numpys(family, backend):
    for index, (actual, expected) in enumerate(
        zip(results(family, ad, ad.asarray(X)), results(family, np, X), strict=True)
    ):
        np.testing.assert_allclose(actual.numpy(), expected, 1e-12, 1e-13, strict=True, err_msg=f"result {index}")


@pytest.mark.parametrize("family", FAMILIES)
def test_single_precision_stays_as_numpy_keeps_it(family):
    x = X.astype(np.float32)
    dtypes = [[(i, y.dtype) for i, y in enumerate(results(family, m, m.asarray(x)))] for m in (ad, np)]
    assert dtypes[0] == dtypes[1]


@pytest.mark.parametrize("family", FAMILIES)
def test_derivatives_match_finite_differences_of_numpy(family):
    def f(x):
        return score(family, ad, x)

    direction, step = np.random.default_rng(2).normal(size=X.shape), 1e-7
    slope = (score(family, np, X + step * direction) - score(family, np, X - step * direction)) / (2 * step)
    with ad.execution("numpy"):
        gradient = ad.grad(f)
        np.testing.assert_allclose(np.vdot(gradient(X), direction), slope, 1e-5)
        np.testing.assert_allclose(ad.jvp(f, (X,), (direction,))[1], slope, 1e-5)
        curvature = (gradient(X + step * direction) - gradient(X - step * direction)).numpy() / (2 * step)
        np.testing.assert_allclose(ad.hvp(f)(X, direction), curvature, atol=1e-5 * abs(curvature).max())


@pytest.mark.parametrize("family", FAMILIES)
def test_vmap_of_the_gradient_matches_a_loop(family):
    gradient, batch = ad.grad(lambda x: score(family, ad, x)), np.stack([X, X[::-1] + 0.1])
    with ad.execution("numpy"):
        np.testing.assert_allclose(ad.vmap(gradient)(batch), [gradient(x).numpy() for x in batch], 1e-9, 1e-9)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_result_sees_a_write_to_the_argument_only_if_numpys_does(family):
    found = []
    for m in (ad, np):
        x = m.array(X)
        found.append(results(family, m, x))
        x *= 2
    for index, (actual, expected) in enumerate(zip(*found, strict=True)):
        np.testing.assert_allclose(actual.numpy(), expected, 1e-12, 1e-13, err_msg=f"result {index}")
