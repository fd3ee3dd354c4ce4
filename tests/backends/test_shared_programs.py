"""Flushes that differ only in their sizes share one program, which is right at sizes that it has not seen."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import autodiff as ad
from autodiff.testing.op_inputs import _sample_reduction
from backends import planner, shared_programs
from tape.cache import SHARED
from tape.recorder.log import thread
from tape.recorder.record import apply
from tests.gradients.test_shared_rules import PROGRAMS, SIZES, differences
from tests.test_every_op import DRAWN


@pytest.fixture
def shared(monkeypatch):
    """For each flush that had no program of its own, whether its family's ran it."""
    for name in ("families of flushes", "outlines seen", "flushes seen", "programs"):
        SHARED[name].age()
        SHARED[name].age()
    runs = []

    def run_shared(*arguments, **options):
        found = shared_programs.run_shared(*arguments, **options)
        runs.append(found is not None)
        return found

    monkeypatch.setattr(planner, "run_shared", run_shared)
    return runs


@pytest.mark.parametrize("name", PROGRAMS)
def test_gradients_are_right_at_every_new_size(name, shared):
    f, rng = PROGRAMS[name], np.random.default_rng(0)
    for rows, inner, columns in [*SIZES, (10, 5, 7)]:
        x, y = rng.normal(size=(rows, inner)), rng.normal(size=(inner, columns))
        value, (dx, dy) = ad.value_and_grad(lambda x, y: f(np, x, y), (0, 1))(x, y)
        np.testing.assert_allclose(value, f(np, x, y), 1e-10)
        np.testing.assert_allclose(dx, differences(lambda x: f(np, x, y), x), 1e-5, 1e-6)
        np.testing.assert_allclose(dy, differences(lambda y: f(np, x, y), y), 1e-5, 1e-6)
    assert shared[-1]


def test_a_size_that_was_fixed_or_tied_at_first_may_change_later(shared):
    gradient = ad.grad(lambda x, y: ad.sum(ad.mean(x, 0)) * ad.mean(y**2), (0, 1))
    for rows, columns, length in [(n, 3, n) for n in range(4, 9)] + [(5, 4, 5), (6, 2, 9), (7, 5, 3), (2, 2, 2)]:
        dx, dy = gradient(np.ones((rows, columns)), np.full(length, 2.0))
        np.testing.assert_allclose(dx, np.full((rows, columns), 4 / rows))
        np.testing.assert_allclose(dy, np.full(length, 4 * columns / length))
    assert all(shared[2:])


def test_sizes_that_were_related_by_chance_need_not_stay_so(shared):
    gradient = ad.grad(lambda x, y, z: ad.sum(ad.concat([x, y])[1:] ** 2) + ad.mean(z), (0, 1, 2))
    for a, b, c in [(2, 3, 5), (4, 5, 9), (3, 8, 11), (6, 4, 10), (6, 4, 3), (2, 7, 7)]:
        dx, dy, dz = gradient(np.ones(a), np.ones(b), np.ones(c))
        assert (dx.tolist(), dy.tolist(), dz.tolist()) == ([0] + [2] * (a - 1), [2] * b, [1 / c] * c)
    assert all(shared[2:])


def test_an_empty_axis_beside_one_that_changes():
    curvature = ad.grad(lambda x: ad.sum(ad.grad(lambda x: ad.sum(x[:0] ** 2) + ad.sum(x**3))(x)))
    for size in range(2, 10):
        assert curvature(np.ones((2, size))).tolist() == [[6] * size] * 2


def test_called_graphs_change_size_too_and_are_told_apart(shared):
    rng = np.random.default_rng(0)
    for size in range(3000, 3008):
        x = rng.normal(size=(size, 40))
        for f in (np.sin, np.cos):
            np.testing.assert_allclose(ad.vmap(lambda row, f=f: f(row) @ row)(x), np.sum(f(x) * x, 1))
    assert all(shared[-4:])


def test_a_family_gets_its_masks_once_one_member_needs_them(shared):
    for size in range(11, 24):
        x = np.linspace(0.5 if size < 16 else -1, 1, size)
        found = ad.grad(lambda x: ad.sum(ad.where(x > 0, ad.sqrt(x) * 2, 0) * 3))(x)
        np.testing.assert_allclose(found, np.where(x > 0, 3 / np.sqrt(np.abs(x) + (x <= 0)), 0))
    assert shared[4] and shared[-1]


def test_an_error_spoils_only_what_depends_on_it(shared):
    for size in range(5, 12):
        x = ad.sin(ad.asarray(np.arange(size, dtype=float)))
        picked, total = x[ad.argmax(x * 0) + (size if size == 11 else 0)], ad.sum(x)
        thread.log.flush()
        assert total.item() == pytest.approx(np.sin(np.arange(size)).sum())
    with pytest.raises(IndexError, match="11 is out of bounds"):
        picked.item()


def test_a_large_buffer_is_written_in_place_by_slices_that_grow(shared):
    x, addresses = ad.asarray(np.zeros(1 << 18)) + 0, set()
    for size in range(2, 12):
        x[:size] += np.ones(size)
        addresses.add(x._array().ctypes.data)
    assert x[:12].tolist() == [10, *range(10, -1, -1)]
    assert sum(shared) >= 6 and len(addresses) <= 2


def written(x, key, values):
    x = x * 1
    x[key] = values
    return x


# Each makes an (n, m) array from two others, through sizes that are related to those.
STEPS = [
    lambda x, y: np.tanh(x) * y,
    lambda x, y: x - np.mean(y, 0),
    lambda x, y: x / (1 + np.var(y, axis=1, keepdims=True)),
    lambda x, y: np.sin(x @ y.T) @ y / len(x),
    lambda x, y: np.roll(x, 1, 0) + y[::-1],
    lambda x, y: np.concatenate([x[1:], y[:1]]),
    lambda x, y: np.concatenate([x, y], 1)[:, 1:][:, : x.shape[1]],
    lambda x, y: np.pad(np.diff(x, axis=1), ((0, 0), (1, 0))),
    lambda x, y: np.cumsum(x.reshape(-1)).reshape(x.shape[::-1]).T / x.size,
    lambda x, y: np.sort(x + y / 7, axis=0),
    lambda x, y: np.tril(x) + np.trace(y) / len(y),
    lambda x, y: x[np.arange(len(x)) // 2] * np.max(y + x / 3),
    lambda x, y: np.where(x > 0.1731, np.sqrt(np.abs(x) + 0.1), y),
    lambda x, y: np.stack([x, y, x * y]).sum(0) / 3,
    lambda x, y: np.tile(x, (2, 1))[::2],
    lambda x, y: np.linalg.solve(x @ x.T + np.eye(len(x)), y),
    lambda x, y: np.einsum("ij,kj,k->ij", x, y, y[:, 0]) / len(x),
    lambda x, y: written(x, slice(len(x) // 2, None), y[len(x) // 2 :] * 2),
    lambda x, y: x + np.sum(y[y[:, 0] > 0.0917], 0) / len(y),
    lambda x, y: x * np.prod(np.cos(y), 1)[:, None],
]
shapes = st.tuples(st.integers(1, 7), st.integers(2, 7))


@settings(max_examples=25)
@given(st.lists(st.sampled_from(STEPS), min_size=1, max_size=5), st.lists(shapes, min_size=14, max_size=14))
def test_random_programs_are_right_in_every_mode_at_every_size(steps, sizes):
    def f(x):
        y = np.cos(3 * x)
        for step in steps:
            x, y = np.arctan(step(x, y)), x
        return np.sum(np.sin(x) * y)

    rng = np.random.default_rng(0)
    for shape in sizes:
        x, v = rng.normal(size=(2, *shape))
        slope = (f(x + 1e-7 * v) - f(x - 1e-7 * v)) / 2e-7
        value, gradient = ad.value_and_grad(f)(x)
        np.testing.assert_allclose(value, f(x), 1e-9, 1e-12)
        np.testing.assert_allclose([np.vdot(gradient.numpy(), v), ad.jvp(f, (x,), (v,))[1]], slope, 1e-5, 1e-6)
        curvature = ad.grad(lambda x, v=v: ad.sum(ad.grad(f)(x) * v))(x)
        np.testing.assert_allclose(curvature, ad.jvp(ad.grad(f), (x,), (v,))[1], 1e-7, 1e-9)


class Draw:
    """The same choices each time, at sizes that grow with `scale`."""

    def __init__(self, scale):
        self.scale, self.choices, self.values = scale, np.random.default_rng(1), np.random.default_rng(scale)

    def size(self, minimum=0):
        return minimum + self.scale + int(self.choices.integers(3))

    def shape(self, min_rank=0, min_size=0):
        return tuple(self.size(min_size) for _ in range(max(min_rank, 2)))

    def choice(self, options):
        return options[int(self.choices.integers(len(options)))]

    def array(self, *shape, low=None, high=None):
        low = (0.2 if high is None else high - 1) if low is None else low
        return low + ((low + 1 if high is None else high) - low) * self.values.uniform(0.1, 0.9, shape)

    def indices(self, size, *shape):
        return self.values.integers(size, size=shape)


def sample(schema, draw):
    if schema.sample or schema.kind == "reduction":
        return (schema.sample or _sample_reduction)(draw)
    shape, domain = draw.shape(), [*schema.domain, *[(None, None)] * schema.arity][: schema.arity]
    return [draw.array(*shape[i % 2 :], low=low, high=high) for i, (low, high) in enumerate(domain)], {}


def results_and_gradients(schema, inputs, attrs):
    tensors = [ad.asarray(x) for x in inputs]
    sources = [x for x in tensors if x.dtype.kind in "fc"]
    with ad.GradientTape() as tape:
        tape.watch(sources)
        results = apply(schema, *tensors, **attrs)
        results = list(results) if isinstance(results, tuple) else [results]
        loss = sum(ad.sum(ad.cos(ad.real(y))) for y in results if y.dtype.kind in "fc")
    if schema.differentiable and sources and isinstance(loss, ad.Tensor):
        results += tape.gradient(loss, sources, unconnected="zero")
    return [x.numpy() for x in results]


@pytest.mark.parametrize("name", DRAWN)
def test_every_op_is_right_at_a_size_that_its_family_has_not_seen(name, shared, monkeypatch):
    schema = ad.op_schema(name)
    try:
        for scale in (4, 2, 5):
            results_and_gradients(schema, *sample(schema, Draw(scale)))
    except TypeError:
        pytest.skip("it takes no floats")
    actual = [results_and_gradients(schema, *sample(schema, Draw(scale))) for scale in (3, 9)]
    monkeypatch.setattr(planner, "_run_without_program", lambda *_: None)
    for scale, found in zip((3, 9), actual, strict=True):
        for a, b in zip(found, results_and_gradients(schema, *sample(schema, Draw(scale))), strict=True):
            np.testing.assert_allclose(a, b, rtol=1e-8, atol=1e-10, strict=True)


def test_explain_says_that_shapes_keep_changing(shared):
    gradient = ad.grad(lambda x: ad.sum(ad.tanh(x) ** 2))
    for size in range(5, 10):
        gradient(np.ones(size))
    assert "one plan on NumPy serves them all" in ad.explain(gradient, np.ones(77))


def test_a_high_derivative_of_a_determinant_is_zero_only_past_its_degree():
    def along_identity(f):
        return lambda a: ad.jvp(f, [a], [a * 0 + ad.eye(a.shape[-1])])[1]

    third, rng = along_identity(along_identity(along_identity(ad.linalg.det))), np.random.default_rng(0)
    with ad.execution("numpy"):
        for count, order in [
            (20, 2),
            (2, 3),
            (30, 2),
            (3, 3),
            (25, 2),
            (4, 3),
            (5, 3),
            (40, 2),
            (6, 3),
            (7, 3),
            (8, 3),
        ]:
            np.testing.assert_allclose(third(ad.asarray(rng.normal(size=(count, order, order)))), 6 * (order == 3))
