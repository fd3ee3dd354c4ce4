import tracemalloc

import numpy as np
import pytest
from numpy.testing import assert_allclose

import autodiff as ad

X = np.array([0.3, 0.7, 1.2, -0.4])


def step(carry, x, gain):
    return ad.sin(carry * x) + gain, carry * 2


def scanned(x, reverse=False):
    carry, ys = ad.scan(lambda c, a: step(c, a, x[0]), 1.0, x, reverse=reverse)
    return carry + ad.sum(ys * x)


def unrolled(x, reverse=False):
    carry, total = 1.0, 0.0
    for index in range(4)[:: -1 if reverse else 1]:
        carry, y = step(carry, x[index], x[0])
        total = total + y * x[index]
    return carry + total


@pytest.mark.parametrize(
    "transform",
    [
        ad.grad,
        ad.hessian,
        lambda f: ad.jacobian(ad.grad(f), mode="reverse"),
        lambda f: lambda x: ad.grad(f)(x, True),
        lambda f: lambda x: ad.vmap(ad.grad(f))(np.stack([x, 2 * x])),
    ],
)
def test_a_scan_has_the_derivatives_of_the_unrolled_loop(backend, transform):
    assert_allclose(transform(scanned)(X), transform(unrolled)(X), atol=1e-13)


def test_a_scans_program_does_not_grow_with_its_length():
    def size(length):
        graph = ad.trace(ad.grad(lambda x: ad.scan(lambda c, _: (ad.sin(c), None), x, length=length)[0]), 1.0)
        return len(graph.nodes)

    assert size(10) == size(10_000)


def test_a_scan_threads_variables_and_random_state_through_its_steps(backend):
    total, rng = ad.Variable(0.0), ad.random.default_rng(0)

    def body(carry, x):
        total.assign_add(x)
        return carry, rng.normal()

    _, draws = ad.scan(body, None, X)
    assert_allclose(total, X.sum())
    assert len(set(draws.tolist())) == 4


def test_a_python_number_as_a_carry_takes_the_bodys_dtype():
    assert ad.scan(lambda c, x: (c + x, None), 0, X.astype("float32"))[0].dtype == ad.float32


def test_the_branch_not_taken_gives_no_nan(backend):
    def f(x):
        return ad.cond(x > 0, ad.sqrt, lambda x: 0.0, x)

    expected = [0.25, 0, 0]
    assert_allclose(ad.vmap(ad.grad(f))(np.array([4.0, 0, -1])), expected)
    assert_allclose(ad.elementwise_grad(ad.vmap(f))(np.array([4.0, 0, -1])), expected)
    assert_allclose([ad.jit(ad.grad(f))(x) for x in (4.0, 0.0, -1.0)], expected)


def test_the_branch_not_taken_neither_fails_nor_assigns(backend):
    table, count = ad.asarray(X), ad.Variable(0)
    pick = ad.vmap(lambda i: ad.cond(i < 4, lambda: table[i], lambda: 0.0))
    assert pick(np.array([1, 9])).tolist() == [0.7, 0]
    bump = ad.jit(lambda x: ad.cond(x > 0, lambda: count.assign_add(1) * 0, lambda: 0))
    for x in X:
        bump(x)
    assert count.item() == 3


def geometric(x, max_steps=None):
    return ad.while_loop(lambda total: total < 10, lambda total: total * x + 1, 1.0, max_steps, truncate=True)


def test_while_loops_run_and_differentiate_inside_and_outside_traces(backend):
    assert ad.vmap(geometric)(np.array([2.0, 3.0, 20.0])).tolist() == [15, 13, 21]
    slopes = [ad.grad(geometric)(2.0), ad.jvp(ad.jit(geometric), (2.0,), (1.0,))[1]]
    assert [*slopes, ad.jit(ad.grad(lambda x: geometric(x, 20)))(2.0)] == [17, 17, 17]
    assert geometric(2.0, 2) == ad.jit(geometric, 1)(2.0, 2) == 7
    assert ad.jit(ad.grad(geometric))(2.0) == 17


def test_debug_print_shows_real_values_once_per_run_and_in_order(backend, capsys):
    def body(carry, x):
        ad.debug_print("{:.1f} {x}", carry, x=x)
        return carry * x, None

    f = ad.jit(ad.grad(lambda c: ad.scan(body, c, np.array([2.0, 3.0]))[0]))
    assert [f(1.0).item(), f(5.0).item()] == [6, 6]
    assert capsys.readouterr().out.splitlines() == ["1.0 2.0", "2.0 3.0", "5.0 2.0", "10.0 3.0"]


@pytest.mark.parametrize(
    ("call", "error", "text"),
    [
        (lambda: ad.scan(lambda c, x: c, 0.0, X), TypeError, "pair"),
        (lambda: ad.scan(lambda c, x: (ad.stack([c, x]), None), 0.0, X), TypeError, r"float64\[2\]"),
        (lambda: ad.scan(lambda c, x: (c, None), 0.0, (X, X[:2])), ValueError, "one number of steps"),
        (lambda: ad.cond(X > 0, ad.sin, ad.cos, X), ValueError, "ad.where"),
        (lambda: ad.jit(lambda x: ad.cond(x[0] > 0, ad.sin, ad.sum, x))(X), TypeError, "two results"),
    ],
)
def test_mistakes_are_explained(call, error, text):
    with pytest.raises(error, match=text):
        call()


def deep(wrap):
    def block(x, w):
        for _ in range(8):
            x = ad.tanh(x @ w)
        return x

    def loss(w, x):
        for _ in range(8):
            x = wrap(block)(x, w)
        return ad.sum(x)

    return ad.grad(loss)(np.eye(8) * 1.1, np.ones((4096, 8)))


def test_checkpoint_lowers_peak_memory_on_numpy():
    peaks, gradients = [], []
    for wrap in (lambda f: f, ad.checkpoint):
        tracemalloc.start()
        with ad.execution("numpy"):
            gradients.append(deep(wrap))
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert_allclose(*gradients)
    assert peaks[1] < peaks[0] / 2


def test_checkpoint_lowers_the_memory_that_xla_plans(monkeypatch):
    from backends.xla import executable

    sizes, compile_ = [], executable.compile_with

    def measuring(*arguments):
        compiled = compile_(*arguments)
        sizes.append(compiled.memory_analysis().temp_size_in_bytes)
        return compiled

    monkeypatch.setattr(executable, "compile_with", measuring)
    with ad.execution("xla"):
        assert_allclose(deep(lambda f: f), deep(ad.checkpoint))
    assert sizes[1] < sizes[0] / 2


def test_checkpoint_repeats_random_draws_and_follows_closed_over_variables(backend):
    w, rng, runs = ad.Variable(np.ones(32)), ad.random.default_rng(0), []
    with ad.GradientTape() as tape:
        y = ad.checkpoint(lambda: runs.append(1) or ad.nn.dropout(w * w, 0.5, rng))()
    assert_allclose(tape.gradient(y, w), 2 * y.numpy())
    assert runs == [1]


def test_a_barrier_inside_a_tiny_loop_compiles(backend):
    f = ad.grad(lambda x: ad.scan(lambda c, _: (ad.checkpoint(ad.sin)(c), None), x, length=2)[0])
    assert_allclose(f(0.5), np.cos(0.5) * np.cos(np.sin(0.5)))


def test_carries_that_the_derivative_does_not_connect_cannot_spoil_it(backend):
    def with_diagnostic(x):
        return ad.scan(lambda c, v: ((c[0] + v, ad.sqrt(v)), None), (0.0, 0.0), x)[0][0]

    def with_clock(w):
        return ad.scan(lambda c, _: ((c[0] + w * ad.sqrt(c[1]), c[1] + 1), None), (0.0, 0.0), length=3)[0][0]

    assert ad.grad(with_diagnostic)(np.array([-1.0, 0, 4])).tolist() == [1, 1, 1]
    assert_allclose([ad.jvp(with_clock, (1.0,), (1.0,))[1], ad.hessian(with_clock)(1.0)], [1 + 2**0.5, 0])


@pytest.mark.parametrize("wrap", [lambda f: f, ad.jit])
def test_whatever_leaves_a_checkpoint_keeps_its_gradient(backend, wrap):
    def f(x):
        aux, total = [], ad.zeros(())
        y = ad.checkpoint(lambda x: aux.append(x * x) or total.__iadd__(x**3) * 2)(x)
        return y + aux[0] + total

    assert ad.grad(wrap(f))(3.0) == ad.jvp(wrap(f), (3.0,), (1.0,))[1] == 54 + 6 + 27


def test_a_loop_in_a_branch_not_taken_does_not_run(backend):
    def count_down(x):
        return ad.cond(x > 0, lambda: ad.while_loop(lambda c: c != 0, lambda c: c - 1, x), lambda: x)

    assert ad.vmap(count_down)(np.array([2.0, -1])).tolist() == [0, -1]


def test_a_scan_or_vmap_prints_before_the_next_line(capsys):
    ad.scan(lambda c, _: (ad.debug_print("{} {}", "step", c), (c + 1, None))[1], 1, length=2)
    ad.vmap(lambda x: ad.debug_print("{}", x) or x)(np.array([7]))
    assert capsys.readouterr().out.splitlines() == ["step 1", "step 2", "7"]


@pytest.mark.parametrize("wrap", [lambda f: f, ad.jit])
def test_a_python_number_as_an_operand_stays_weak(wrap):
    f = wrap(lambda x: ad.cond(x[0] > 0, lambda s: x * s, lambda s: x, 2.0))
    assert f(X.astype("float32")).dtype == ad.float32
