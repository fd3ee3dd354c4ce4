import subprocess
import sys

import numpy as np
import pytest
import scipy.integrate
import scipy.sparse
import scipy.special
from hypothesis import given, settings
from hypothesis import strategies as st

import autodiff as ad
from autodiff.structured import colouring, sparse
from tests import programs

RNG = np.random.default_rng(0)
X = RNG.uniform(0.5, 1.5, 12)
MATRIX, KERNEL = RNG.normal(size=(3, 3)), RNG.normal(size=(3, 1, 2))


def dense(transform, f, x):
    return transform(f)(x).numpy().reshape(-1, np.size(x))


def written(x):
    y = ad.zeros(12)
    y[np.array([0, 3, 3])] = x[:3] ** 2
    y[5:8] += x[6:9] * x[0]
    return y


def written_at_largest(x):
    y = ad.reshape(x, (4, 3)) * 1
    y[ad.argmax(x[:4]), 1] = x[11] ** 2
    return y


def counted_scan(x):
    def step(carry, item):
        return (item, carry[1] + 1), carry[0] * item + x[11 - carry[1]]

    return ad.scan(step, (0.0, 0), x)[1]


def rows(x):
    return ad.reshape(x, (4, 3))


# A function of 12 numbers, and how many entries its Jacobian has.
FUNCTIONS = {
    "elementwise": (lambda x: ad.sin(x) * x, 12),
    "stencil": (lambda x: x[2:] - 2 * x[1:-1] ** 2 + x[:-2], 30),
    "roll": (lambda x: ad.roll(x, 1) * x, 24),
    "reduction": (lambda x: ad.prod(rows(x), 1) + ad.max(rows(x), 1), 12),
    "gather": (lambda x: x[np.array([3, 3, 7])] * x[:3], 6),
    "writes": (written, 8),
    "write at a computed index": (written_at_largest, 16),
    "fixed mask": (lambda x: ad.where(np.arange(12) < 4, x, x[::-1] ** 2), 12),
    "moving mask": (lambda x: ad.where(x > 1, x, x[::-1] ** 2), 24),
    "triangle": (lambda x: ad.tril(rows(x) ** 2), 9),
    "sort": (lambda x: ad.sort(rows(x) ** 2, axis=1), 36),
    "matmul": (lambda x: ad.tanh(rows(x) @ MATRIX), 36),
    "matmul from the left": (lambda x: ad.tanh(MATRIX @ rows(x).T), 36),
    "vector products": (lambda x: (rows(x) @ x[:3])[1:] + x[:3] @ MATRIX, 18),
    "cumsum": (lambda x: ad.cumsum(rows(x), 1) ** 2, 24),
    "cumprod": (lambda x: ad.cumprod(rows(x), 0), 30),
    "softmax": (lambda x: ad.nn.softmax(rows(x)), 36),
    "bias": (lambda x: ad.nn.bias_add(rows(x)[1:], x[:3]) ** 2, 18),
    "conv": (lambda x: ad.nn.conv(ad.reshape(x, (1, 12, 1)), KERNEL, stride=2) ** 2, 34),
    "convolve": (lambda x: ad.convolve(x**2, MATRIX[0], "same"), 34),
    "max pool": (lambda x: ad.nn.max_pool(ad.reshape(x**2, (1, 12, 1)), 3, stride=2), 15),
    "fft": (lambda x: abs(ad.fft.rfft(rows(x))), 24),
    "solves": (lambda x: ad.linalg.solve(ad.reshape(x, (3, 2, 2)) + 3 * np.eye(2), np.ones(2)), 24),
    "scan": (counted_scan, 34),
    "cond": (ad.jit(lambda x: ad.cond(x[0] > 1, lambda: x**2, lambda: x[::-1] ** 3)), 24),
    "checkpoint": (ad.checkpoint(lambda x: x[1:] * x[:-1]), 22),
    "arrowhead": (lambda x: ad.concat([x * x[0], ad.sum(x**3)[None]]), 35),
    "no gradient": (lambda x: ad.floor(x[::-1]) + ad.stop_gradient(x[0]) * x**2, 12),
    "constant": (lambda x: ad.ones(3), 0),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_patterns_are_tight_and_entries_equal_the_dense_ones(name):
    f, entries = FUNCTIONS[name]
    loss = lambda x: ad.sum(ad.sin(f(x)))
    for x in (X, X[::-1]):
        jacobian = ad.sparse_jacobian(f)(x)
        assert isinstance(jacobian, scipy.sparse.csr_array)
        assert jacobian.nnz == entries
        np.testing.assert_allclose(jacobian.toarray(), dense(ad.jacobian, f, x), atol=1e-12)
        np.testing.assert_allclose(ad.sparse_hessian(loss)(x).toarray(), dense(ad.hessian, loss, x), atol=1e-11)


@settings(max_examples=10)
@given(programs.programs(12), st.integers(0, 99))
def test_random_programs_agree_with_dense_derivatives(program, seed):
    unravel = ad.ravel(programs.arguments(0))[1]
    f = lambda x: programs.run(program, programs.AUTODIFF, unravel(x))[0]
    loss = lambda x: ad.sum(f(x) ** 2)
    for x in (ad.ravel(programs.arguments(seed + k))[0] for k in range(2)):
        np.testing.assert_allclose(ad.sparse_jacobian(f)(x).toarray(), dense(ad.jacobian, f, x), atol=1e-10)
        np.testing.assert_allclose(ad.sparse_hessian(loss)(x).toarray(), dense(ad.hessian, loss, x), atol=1e-10)


def test_values_that_happen_to_be_zero_leave_the_pattern_alone():
    jacobian = ad.sparse_jacobian(lambda x, w: w * x * x[::-1])
    assert jacobian(np.zeros(4), np.zeros(4)).nnz == 8
    np.testing.assert_array_equal(jacobian(np.ones(4), np.ones(4)).toarray(), np.eye(4) + np.eye(4)[::-1])


def test_branches_indices_and_masks_get_their_own_patterns():
    branching = ad.sparse_jacobian(lambda x: x * 2 if x[0] > 0 else x[::-1] * 2)
    indexing = ad.sparse_jacobian(lambda x, i, k: x[i] + x[k])
    masking = ad.sparse_jacobian(lambda x, mask: ad.where(mask, x, 0))
    unit = np.eye(3)
    for sign, order in ((1, [0, 1, 2]), (-1, [2, 1, 0]), (1, [0, 1, 2])):
        np.testing.assert_array_equal(branching(sign * X[:3]).toarray(), 2 * unit[order])
        np.testing.assert_array_equal(
            indexing(X[:3], np.array(order), order[0]).toarray(), unit[order] + unit[order[0]]
        )
        np.testing.assert_array_equal(masking(X[:3], np.array(order) > 0).toarray(), np.diag(np.array(order) > 0))


def test_jit_returns_the_same_matrices_and_follows_a_changed_index():
    index = ad.asarray([0, 1, 2])
    f = lambda t, x: t * x[index] * x[3]
    both = lambda t, x: (ad.sparse_jacobian(f, 1)(t, x), ad.sparse_hessian(lambda x: ad.sum(f(t, x)))(x))
    compiled = ad.jit(both)
    for t in (1.0, 2.0, 3.0):
        for found, expected in zip(compiled(t, X * t), both(t, X * t)):
            assert isinstance(found, scipy.sparse.csr_array) and found.nnz == expected.nnz
            np.testing.assert_allclose(found.toarray(), expected.toarray())
        index[0] = int(t) + 5


def test_a_while_loop_has_the_pattern_of_any_number_of_steps():
    f = ad.jit(lambda x: ad.while_loop(lambda y: ad.sum(y) < 40, lambda y: y + ad.roll(y, 1, 1), rows(x)))
    for x in (X, X / 9):
        jacobian = ad.sparse_jacobian(f)(x)
        assert jacobian.nnz == 36
        np.testing.assert_allclose(jacobian.toarray(), dense(ad.jacobian, f, x))


def test_results_may_be_changed_and_arguments_nested():
    jacobian = ad.sparse_jacobian(lambda t, p: {"a": p[0] * t, "b": p[0][1] * p[1]}, argnums=1)
    first = jacobian(0.0, [np.ones(2, np.float32), np.float32(3)])
    first.eliminate_zeros()
    second = jacobian(2.0, [np.ones(2, np.float32), np.float32(3)])
    assert second.dtype == np.float32
    np.testing.assert_array_equal(second.toarray(), [[2, 0, 0], [0, 2, 0], [0, 3, 1]])


@pytest.mark.parametrize("f", [lambda z: z[1:] * z[:-1], lambda z: abs(z[1:]) * ad.real(z[:-1])])
def test_complex_entries_follow_the_dense_convention(f):
    z = X + 1j * X[::-1]
    np.testing.assert_allclose(ad.sparse_jacobian(f)(z).toarray(), dense(ad.jacobian, f, z))


def test_users_ops_take_the_pattern_of_their_rules(registry):
    bessel = ad.define_op("J0", elementwise=True, host=True)(lambda xp, x: scipy.special.j0(x))
    ad.register_gradient("J0")(lambda op, grad: -grad * scipy.special.j1(op.inputs[0].numpy()))
    flip = ad.define_op("Flipped")(lambda xp, x: x[::-1] ** 2)
    ad.register_gradient("Flipped")(lambda op, grad: 2 * op.inputs[0] * grad[::-1])
    through = ad.custom_gradient(lambda x: (ad.round(x), lambda grad: grad))
    clipped = ad.custom_gradient(lambda x: (x, lambda grad: ad.clip(grad, -0.5, 0.5)))
    reading = ad.custom_gradient(lambda x: (x, lambda grad: grad.numpy()[::-1]))
    for op, entries in ((bessel, 22), (flip, 22), (through, 22), (clipped, 22), (reading, 132)):
        f = lambda x: op(x)[1:] * op(x)[:-1]
        for x in (X, X + 1):
            jacobian = ad.sparse_jacobian(f)(x)
            assert jacobian.nnz == entries
            np.testing.assert_allclose(jacobian.toarray(), dense(lambda f: ad.jacobian(f, mode="reverse"), f, x))
    loss = lambda x: ad.sum(flip(x) * through(x))
    np.testing.assert_allclose(ad.sparse_hessian(loss)(X).toarray(), dense(ad.hessian, loss, X))


def test_colourings_need_few_colours():
    n = 200
    band = scipy.sparse.diags_array([1.0, 1.0, 1.0], offsets=[-1, 0, 1], shape=(n, n), format="csr")
    arrow = scipy.sparse.eye_array(n, format="lil")
    arrow[-1, :] = arrow[:, -1] = 1
    arrow = arrow.tocsr()
    assert colouring.count(colouring.colour_columns(band)) == colouring.count(colouring.colour_stars(band)) == 3
    assert colouring.count(colouring.colour_stars(arrow)) == 2
    both = colouring.compress(arrow, colouring.rows_for_reverse(arrow))
    assert (colouring.count(both.column_colours), colouring.count(both.row_colours)) == (2, 1)


def test_long_rows_come_from_reverse_mode_and_many_colours_in_chunks(backend, monkeypatch):
    x = RNG.normal(size=60)
    f = FUNCTIONS["arrowhead"][0]
    np.testing.assert_allclose(ad.sparse_jacobian(f)(x).toarray(), dense(ad.jacobian, f, x))
    monkeypatch.setattr("autodiff.structured.products.MAX_ELEMENTS", 500)
    np.testing.assert_allclose(ad.sparse_jacobian(ad.cumsum)(x).toarray(), np.tri(60))


def test_a_hundred_thousand_unknowns_fit_in_a_gigabyte():
    script = """
import numpy as np, autodiff as ad
from benchmarks.timing import peak_memory
x = np.linspace(0, 1, 100_000)
jacobian = ad.sparse_jacobian(lambda x: ad.concat([x[1:] * x[:-1] + x[0], ad.sum(x * x)[None]]))(x)
assert np.allclose(jacobian @ np.ones(x.size), np.append(x[1:] + x[:-1] + 1, 2 * x.sum()))
hessian = ad.sparse_hessian(lambda x: ad.sum(100 * (x[1:] - x[:-1] ** 2) ** 2 + (1 - x[:-1]) ** 2))(x)
assert hessian.nnz == 299_998 and np.allclose(hessian.diagonal(1), -400 * x[:-1])
assert peak_memory() < 2**30
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_mistakes_are_explained():
    with pytest.raises(MemoryError, match="too dense"):
        ad.sparse_jacobian(lambda x: x - ad.mean(x))(np.ones(1_000_000))
    with pytest.raises(ad.GradientError, match="one real float scalar"):
        ad.sparse_hessian(ad.sin)(X)
    with pytest.raises(ad.TraceError, match="use it outside"):
        ad.jit(lambda x: ad.sparse_jacobian(ad.sin)(x).toarray())(X)
    with pytest.raises(ad.TraceError, match="in a loop"):
        ad.vmap(ad.sparse_jacobian(ad.sin))(MATRIX)
    with pytest.raises(ad.GradientError, match="would lose"):
        ad.grad(lambda x: ad.sparse_jacobian(ad.sin)(x).sum() * ad.sum(x))(X)


def test_a_stiff_pde_is_integrated_with_its_sparse_jacobian():
    n = 200
    grid = np.linspace(-20, 20, n + 2)
    wave = lambda t: (1 + np.exp((grid - 5 * t / 6**0.5) / 6**0.5)) ** -2  # solves Fisher's equation

    def fisher(t, u):
        padded = ad.concat([wave(t)[:1], u, wave(t)[-1:]])
        return (padded[2:] - 2 * u + padded[:-2]) / (grid[1] - grid[0]) ** 2 + u * (1 - u)

    jacobian = ad.sparse_jacobian(fisher, argnums=1)
    solution = scipy.integrate.solve_ivp(fisher, (0, 4), wave(0)[1:-1], "Radau", jac=jacobian, rtol=1e-6, atol=1e-9)
    assert solution.success and solution.njev and solution.nfev < 500
    np.testing.assert_allclose(solution.y[:, -1], wave(4)[1:-1], atol=1e-3)


@pytest.mark.parametrize("wrap", [lambda f: f, ad.jit])
def test_rows_that_gather_their_unknowns_follow_their_indices_and_keep_an_infinite_slope_apart(wrap):
    shared, own = np.arange(30) % 2, np.arange(30) // 3 + 2

    def residuals(x):
        blocks = ad.reshape(x, (-1, 4))
        return ad.sum(ad.sqrt(blocks[shared]) * blocks[own], 1) * x[-30:] ** 2

    jacobian, x = wrap(ad.sparse_jacobian(residuals)), np.linspace(1, 2, 80)
    for point in (x, x - 1):  # the second has an infinite slope
        np.testing.assert_allclose(jacobian(point).toarray(), ad.jacobian(residuals)(point))
    own[:] = shared  # each entry is now the sum of two
    np.testing.assert_allclose(jacobian(x).toarray(), ad.jacobian(residuals)(x))


def test_bundle_adjustment_takes_a_product_for_each_coordinate_of_a_view(monkeypatch):
    colours, evaluator = [], sparse.evaluator
    monkeypatch.setattr(sparse, "evaluator", lambda *args: colours.append(args[-1]) or evaluator(*args))
    by, which = np.arange(30) % 2, np.arange(30) // 2
    errors = lambda cameras, points: ad.sin(cameras[by] * points[which]) @ MATRIX[:, :2]
    arguments = X[:6].reshape(2, 3), np.linspace(1, 2, 45).reshape(15, 3)
    expected = [block.numpy().reshape(60, -1) for block in ad.jacobian(errors, (0, 1))(*arguments)]
    np.testing.assert_allclose(ad.sparse_jacobian(errors, (0, 1))(*arguments).toarray(), np.hstack(expected))
    assert colours == [(0, 2)]
