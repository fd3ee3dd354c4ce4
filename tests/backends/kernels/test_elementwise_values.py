"""Elementwise values and dtypes against NumPy and SciPy, on infinities, NaNs, signed zeros and limits."""

from math import inf, nan

import numpy as np
import pytest
import scipy.special

import autodiff as ad
from autodiff.arrays import elementwise
from backends.kernels.elementwise_vectorised import MIN_SIZE

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

UFUNCS = sorted({f.__name__ for name in elementwise.__all__ if isinstance(f := getattr(np, name), np.ufunc)})
FLOATS = [0.0, -0.0, 1, -1, 0.5, -0.5, 2, -2, 3, -3, 2.5, -2.5, 0.1, 49, 1e-3, -1e-3, 100, -100.5, inf, -inf, nan]


def corners(dtype, arity):
    """Every combination of the dtype's awkward values, as one flat array for each argument."""
    dtype = np.dtype(dtype)
    if dtype.kind == "b":
        values = [False, True]
    elif dtype.kind in "iu":
        info = np.iinfo(dtype)
        values = [v for v in (0, 1, 2, 3, 7, 8, 64, 100, -1, -2, -7, info.min, info.max) if v >= info.min]
    elif dtype.kind == "c":
        parts = [0.0, -0.0, 1, -1, 2, -2, 0.3, 1e30, -1e30, inf, -inf, nan]
        values = [complex(x, y) for x in parts for y in parts]
    else:
        values = [*FLOATS, np.finfo(dtype).max / 8, np.finfo(dtype).min / 8, np.finfo(dtype).tiny * 16]
    return [x.ravel() for x in np.meshgrid(*[np.array(values, dtype)] * arity)]


def assert_agrees(name, actual, expected, ulps=50, signed_zeros=False):
    actual = actual.numpy()
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape), name
    if expected.dtype.kind not in "fc":
        return np.testing.assert_array_equal(actual, expected, name)
    info = np.finfo(expected.dtype)
    finite, rtol = np.isfinite(expected), float(info.eps) * min(ulps, info.bits**2 / 64)
    np.testing.assert_allclose(actual[finite], expected[finite], rtol, 2 * float(info.tiny), err_msg=name)
    for part in np.real, np.imag:
        np.testing.assert_allclose(part(actual[~finite]), part(expected[~finite]), rtol, err_msg=name)
    if signed_zeros:
        np.testing.assert_array_equal(np.signbit(actual[expected == 0]), np.signbit(expected[expected == 0]), name)


@pytest.mark.parametrize("dtype", ["float16", "float64", "uint8", "int64"])
def test_ufuncs_match_numpy_in_the_corners(backend, dtype):
    checks = []
    for name in UFUNCS:
        theirs, ours = getattr(np, name), getattr(elementwise, name)
        inputs = corners(dtype, theirs.nin)
        if name == "power" and dtype.startswith("int"):
            inputs[1] = np.maximum(inputs[1], 0)
        if name in ("reciprocal", "logaddexp2"):  # undefined for the integer 0; cancels to 0 at -1
            inputs = [x[(inputs[0] != 0) & (inputs[0] != -1)] for x in inputs]
        try:
            expected = theirs(*inputs)
        except TypeError:
            with pytest.raises(TypeError):
                ours(*inputs)
            continue
        actual = ours(*inputs)
        checks += [(name, *pair) for pair in (zip(actual, expected) if theirs.nout > 1 else [(actual, expected)])]
    for name, actual, expected in checks:
        unspecified = name in ("maximum", "minimum", "fmax", "fmin", "nextafter")
        assert_agrees(name, actual, expected, signed_zeros=not unspecified)


def test_complex_functions_match_numpy_on_both_sides_of_cuts_and_at_infinity(backend):
    (z,) = corners("complex128", 1)
    names = "abs sign sqrt exp log log2 log10 sin cos tan asin acos atan sinh cosh tanh asinh acosh atanh"
    for name, actual in [(name, getattr(elementwise, name)(z)) for name in names.split()]:
        assert_agrees(name, actual, getattr(np, name)(z))


def test_complex_log1p_and_expm1_are_accurate_near_zero(backend):
    z = np.array([1e-10 + 2e-10j])
    assert_agrees("log1p", ad.log1p(z), z - z * z / 2)
    assert_agrees("expm1", ad.expm1(z), z + z * z / 2)


@pytest.mark.parametrize("name", [name for name in UFUNCS if getattr(np, name).nin == 2 and name != "ldexp"])
def test_mixed_operands_and_python_numbers_get_numpys_dtype(name):
    arrays = [np.ones(0, dtype) for dtype in ("bool", "uint8", "int16", "int64", "float16", "float32")]
    for x in arrays:
        for y in [*arrays, True, 2, 2.5]:
            for inputs in (x, y), (y, x):
                try:
                    expected = np.asarray(getattr(np, name)(*inputs))
                except TypeError:
                    continue
                actual = getattr(elementwise, name)(*inputs)
                assert (actual[0] if name == "divmod" else actual).dtype == expected.dtype, inputs


def test_empty_and_bfloat16_inputs_keep_their_shape_and_dtype(backend):
    names = [name for name in UFUNCS if "f" * getattr(np, name).nin + "->f" in getattr(np, name).types]
    x, results = np.array([0.25, 0.5, 0.75]), []
    for name in names:
        for inputs in [x] * getattr(np, name).nin, [np.ones((0, 2))] * getattr(np, name).nin:
            actual = getattr(elementwise, name)(*[ad.asarray(v, ad.bfloat16) for v in inputs])
            results.append((name, actual, getattr(np, name)(*inputs)))
    for name, actual, expected in results:
        assert actual.dtype == ad.bfloat16, name
        np.testing.assert_allclose(actual.numpy().astype(float), expected, rtol=0.01, err_msg=name, strict=True)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_functions_are_right_in_vectorised_loops(dtype):
    x = np.linspace(0.1, 0.9, 200, dtype=dtype)
    names = [name for name in UFUNCS if "d->d" in getattr(np, name).types]
    with ad.execution("xla"):
        for name, actual in [(name, getattr(elementwise, name)(x)) for name in names]:
            assert_agrees(name, actual, getattr(np, name)(x))


@pytest.mark.parametrize("name", ["sin", "cos", "tan", "asin", "acos", "atan", "atan2", "pow"])
def test_large_float32_arrays_are_accurate_over_all_floats(name):
    rng, theirs = np.random.default_rng(0), getattr(np, name)
    inputs = [
        np.concatenate(
            [x, rng.integers(2**32, size=MIN_SIZE, dtype="u4").view("f4"), rng.normal(0, 2, MIN_SIZE)], dtype="f4"
        )
        for x in corners("float32", theirs.nin)
    ]
    inputs = [np.where(np.abs(x) < np.finfo("f4").tiny, x * 0, x) for x in inputs]  # XLA has no subnormals
    with ad.execution("xla"):
        expected = theirs(*[x.astype(float) for x in inputs]).astype("f4")
        assert_agrees(name, getattr(elementwise, name)(*inputs), expected, ulps=3, signed_zeros=True)


@pytest.mark.parametrize("name", ["sin", "cos"])
def test_large_float64_arrays_have_accurate_sines(name):
    rng = np.random.default_rng(0)
    turns = rng.integers(-(2**19), 2**19, MIN_SIZE) * np.pi / 2
    moderate = np.concatenate([[0.0, -0.0, 1e-200], turns, rng.normal(0, 2, 1000), rng.uniform(-1e6, 1e6, 1000)])
    with ad.execution("xla"):
        for last in (1.0, 1e22, inf, nan):
            x = np.append(moderate, last)
            assert_agrees(name, getattr(elementwise, name)(x), getattr(np, name)(x), ulps=3, signed_zeros=True)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_exact_powers_and_logarithms_are_exact(backend, dtype):
    k = np.arange(-30, 31).astype(dtype)
    results = ad.exp2(k), ad.log2(2**k), ad.log10(10.0 ** np.arange(11)), ad.ldexp(2**-k, k.astype(int) + 90)
    for actual, expected in zip(results, (2**k, k, np.arange(11), np.full_like(k, 2.0**90))):
        np.testing.assert_array_equal(actual.numpy(), expected)


def test_numpys_other_elementwise_functions_match(backend):
    x, z = np.array([0.0, 0.3, -1.255, 1234.5, inf, -inf, nan]), np.array([1j, -1, 1 - 2j, complex(nan, inf)])
    calls = [
        lambda xp: xp.round(x, 2), lambda xp: xp.round(x, -1), lambda xp: xp.round(np.array([15, 25, -149]), -1),
        lambda xp: xp.sinc(x[:3]), lambda xp: xp.angle(z), lambda xp: xp.angle(z, deg=True), lambda xp: xp.angle(x),
        lambda xp: xp.nan_to_num(x), lambda xp: xp.nan_to_num(x, nan=1, posinf=2, neginf=3),
        lambda xp: xp.nan_to_num(z),
        lambda xp: xp.isposinf(x), lambda xp: xp.isneginf(x), lambda xp: xp.isreal(z), lambda xp: xp.iscomplex(z),
        lambda xp: xp.real_if_close(x[:4] + 1e-17j), lambda xp: xp.real_if_close(z), lambda xp: xp.fix(x),
    ]  # fmt: skip
    for index, (call, actual) in enumerate([(call, call(elementwise)) for call in calls]):
        assert_agrees(f"call {index}", actual, call(np))


# SciPy gives NaN for i0(inf), rounds the zeros of sinc, and has conventions of its own at the poles of beta.
FINITE_ONLY = {"i0", "i1", "beta", "betaln", "boxcox", "boxcox1p", "kl_div", "yn", "kn", "huber", "sinc"}


def test_special_functions_match_scipy(backend):
    checks = []
    for name in ad.special.__all__:
        theirs = getattr(scipy.special, name)
        if isinstance(theirs, np.ufunc) and name in ad.special.basic.__all__:
            values = np.array([0.1, 0.7, 2.5, 31.3, -0.4] if name in FINITE_ONLY else FLOATS)
            inputs = [x.ravel() for x in np.meshgrid(*[values] * theirs.nin)]
            checks.append((name, getattr(ad.special, name)(*inputs), theirs(*inputs)))
    for name, actual, expected in checks:
        np.testing.assert_allclose(actual.numpy(), expected, 1e-12, 1e-307, err_msg=name, strict=True)


def test_special_functions_with_options_match_scipy(backend):
    a, b = np.array([[1.0, 900, -2], [0.5, -inf, 3]]), np.array([[2.0, 0, -30], [1, 1, 0.5]])
    calls = [
        lambda s: s.logsumexp(a), lambda s: s.logsumexp(a, 1, keepdims=True), lambda s: s.logsumexp(a, 1, abs(b)),
        lambda s: s.logsumexp(a, 1, b, return_sign=True)[0], lambda s: s.logsumexp(a, 1, b, return_sign=True)[1],
        lambda s: s.logsumexp(b + 1j, 0), lambda s: s.logsumexp(a[1], 0, 0 * b[1]), lambda s: s.softmax(b),
        lambda s: s.log_softmax(b / 9, 0), lambda s: s.polygamma(3, b + 0.25),
        lambda s: s.polygamma([0, 1, 12], abs(b) + 1),
        lambda s: s.zeta(3, abs(b) + 1), lambda s: s.zeta(2.5), lambda s: s.multigammaln(abs(b) + 2, 3),
        lambda s: s.softplus(b), lambda s: s.beta(-2, 1), lambda s: s.erf(np.arange(3)),
    ]  # fmt: skip
    for index, (call, actual) in enumerate([(call, call(ad.special)) for call in calls]):
        np.testing.assert_allclose(actual.numpy(), call(scipy.special), 1e-12, err_msg=f"call {index}", strict=True)
