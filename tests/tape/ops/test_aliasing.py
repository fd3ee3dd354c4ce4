"""Views and scalars where they meet tapes, traces and Variables. `test_aliasing_programs` has the rest."""

import copy
import gc
import pickle
import tracemalloc

import numpy as np
import pandas as pd
import pytest

import autodiff as ad
from tape.recorder.log import thread

X = np.array([1.0, 2.0, 3.0, 4.0])


@pytest.mark.parametrize(
    "make",
    [
        lambda m: m.zeros(()), lambda m: m.asarray(0.0), lambda m: m.array(m.zeros(2)[0]), lambda m: m.zeros(2)[0],
        lambda m: m.zeros(2)[0, ...], lambda m: m.zeros(2).sum(), lambda m: m.zeros(()) * 1, lambda m: m.full((), 0.0),
        lambda m: m.zeros(1).reshape(()), lambda m: m.zeros(1).squeeze(), lambda m: m.zeros(()).copy(),
        lambda m: m.zeros(2)[0].copy(), lambda m: m.copy(m.zeros(2)[0]), lambda m: m.zeros(()).astype("float32"),
        lambda m: m.zeros(())[()], lambda m: m.where(True, 0.0, 1.0), lambda m: copy.deepcopy(m.zeros(())),
        lambda m: m.zeros_like(m.zeros(2).max()), lambda m: m.zeros(2) @ m.ones(2),
        lambda m: pickle.loads(pickle.dumps(m.zeros(()))), lambda m: pickle.loads(pickle.dumps(m.zeros(2)[0])),
    ],
)  # fmt: skip
def test_what_has_no_axes_is_mutable_if_it_is_in_numpy(make):
    def after_an_update(m):
        x = y = make(m)
        y += 1
        return x.item(), y.item()

    assert after_an_update(ad) == after_an_update(np)


def test_a_scalar_refuses_a_write():
    with pytest.raises(TypeError, match="immutable"):
        ad.asarray(X)[0][...] = 1


@pytest.mark.parametrize("transform", [ad.value_and_grad, lambda f: ad.jit(ad.value_and_grad(f))])
def test_an_argument_with_no_axes_keeps_its_kind(transform):
    def f(x):
        y = x
        y *= 3
        return x * 1

    g = transform(f)
    assert [g(x)[0].item() for x in (2.0, np.array(2.0), np.float64(2), ad.asarray(2.0))] == [2, 6, 2, 6]


@pytest.mark.parametrize("use", ["never", "inside", "paused", "traced", "after"])
def test_the_gradient_of_a_view_does_not_depend_on_when_it_is_used(use):
    w = ad.Variable(X)
    with ad.GradientTape() as tape:
        y = w * 1
        head = y[:2]
        y *= w
        if use == "inside":
            head.numpy()
        if use == "paused":
            with tape.stop_recording():
                head.numpy()
        if use == "traced":
            ad.vmap(lambda v: v * head)(X)
    if use == "after":
        head.numpy()
    assert tape.gradient(head, w).tolist() == [2, 4, 0, 0]


@pytest.mark.parametrize("read", [False, True])
def test_a_write_before_the_tape_stays_out_of_its_sight(read):
    x = ad.asarray(X)
    head = x[:2]
    x *= 2
    if read:
        head.numpy()
    with ad.GradientTape() as tape:
        tape.watch(x)
        y = head.sum() + x.sum()
    assert y == 26 and tape.gradient(y, x).tolist() == [1, 1, 1, 1]


@pytest.mark.parametrize("write", [lambda x, row: row.__imul__(3), lambda x, row: x.__imul__(3), "element"])
def test_a_watched_view_means_its_value_when_watched(write):
    x = ad.asarray(X.reshape(2, 2))
    row, other = x[0], x[1]
    with ad.GradientTape() as tape:
        tape.watch([row, other])
        if write == "element":
            row[0] *= 3
            row[1] *= 3
        else:
            write(x, row)
        y = ad.sum(row * row)
    assert tape.gradient(y, row).tolist() == [18, 36] and x[0].tolist() == [3, 6]


def test_two_sources_that_share_memory_refuse_a_write():
    x = ad.asarray(X)
    head, middle = x[:2], x[1:3]
    for sources in ([head, x], [head, middle]):
        with ad.GradientTape() as tape, pytest.raises(ad.GradientError, match="watched view"):
            tape.watch(sources)
            head *= 2


def test_the_gradient_by_a_view_that_was_written_is_part_of_its_bases():
    w = ad.Variable(X)
    with ad.GradientTape() as tape:
        y = w * 1
        head = y[:2]
        head[0] = 5.0
        loss = ad.sum(head * head) + ad.sum(y)
    assert tape.gradient(loss, head).tolist() == [11, 5]


def test_an_activation_that_only_mattered_before_its_update_is_refused():
    w = ad.Variable(X)
    with ad.GradientTape() as tape:
        h = w * 1
        loss = ad.sum(h * h)
        h += 1
    with pytest.raises(ad.GradientError, match="updated in place"):
        tape.gradient(loss, h)


@pytest.mark.parametrize("wrap", [lambda f: f, ad.jit])
def test_a_variables_views_see_updates_and_not_new_contents(wrap):
    w = ad.Variable(X)
    optimiser = ad.optim.SGD([w], 1.0)
    for change, sees in [
        (lambda: w.__isub__(1), True),
        (lambda: w.assign(w - 1), False),
        (lambda: optimiser.step([ad.ones(4)]), False),
    ]:
        change = wrap(change)
        for _ in range(2):
            head, before = w[:2], w.numpy()
            change()
            assert w.tolist() == (before - 1).tolist() and head.tolist() == (before - sees)[:2].tolist()


def test_jit_replays_a_write_through_a_view_that_it_closes_over(backend):
    x = ad.asarray(X)
    head, middle = x[:2], x[1:3]

    @ad.jit
    def double():
        head[...] *= 2
        return middle.sum()

    assert [double().item() for _ in range(3)] == [7, 11, 19]
    assert (x.tolist(), head.tolist(), middle.tolist()) == ([8, 16, 3, 4], [8, 16], [16, 3])


def test_views_of_a_base_that_is_gone_stay_linked_under_jit():
    head, middle = (lambda x: (x[:2], x[1:3]))(ad.asarray(X))
    double = ad.jit(lambda: head.__imul__(2).sum() + middle.sum())
    assert [double().item() for _ in range(2)] == [13, 23] and middle.tolist() == [8, 3]


def test_a_row_at_a_traced_position_is_a_view(backend):
    def f(x, i):
        table = ad.outer(x, x)
        row = table[i]
        row[1:] *= 2
        table += 1
        return table.sum() + row[3]

    assert [ad.jit(f)(X, i).item() for i in (0, 2)] == [134, 168]


def test_views_work_with_unknown_sizes():
    def f(x):
        y = x * 1
        inner, flat = y[1:-1], y.reshape(-1)
        inner[:, 0] = 0.0
        flat *= 2
        return inner + 0

    assert ad.trace(f, ad.TensorSpec((None, 2)))(np.ones((4, 2))).tolist() == [[0, 2], [0, 2]]


def test_a_transform_leaves_the_base_of_an_argument_alone():
    data = ad.asarray(X)

    def loss(w, batch):
        batch[0] = 0.0
        batch -= 1
        return w * batch.sum()

    batch = data[1:]
    assert ad.grad(loss)(1.0, batch) == 4 and data.tolist() == X.tolist()
    assert ad.grad(loss)(1.0, data) == 5 and batch.tolist() == X[1:].tolist()
    data *= 2
    assert batch.tolist() == [4, 6, 8]


def test_the_parts_of_complex_numbers_are_views():
    def f(m):
        z = m.asarray(X) * (1 + 2j)
        real = z.real
        z.imag[0] = 7
        z.real *= 2
        z[1:] *= 1j
        return z.tolist(), real.tolist()

    assert f(ad) == f(np)


@pytest.mark.parametrize("view", [ad.diagonal, lambda x: ad.broadcast_to(x, (2, 2, 2))[0], lambda x: ad.diag(x)[:1]])
def test_a_read_only_view_refuses_a_write(view):
    with pytest.raises(ValueError, match="read-only"):
        view(ad.eye(2))[0] = 5


@pytest.mark.parametrize("read", [False, True])
def test_a_write_that_depends_on_the_memory_layout_is_refused(read):
    y = ad.asarray(X).reshape(2, 2).T * 2
    if read:
        y.numpy()
    with pytest.raises(ValueError, match="memory layout"):
        y.reshape(-1)[0] = 5
    z, flat = y.copy(), y.ravel()
    y += flat[0]
    with pytest.raises(ValueError, match="memory layout"):
        flat.sum()
    z.reshape(-1)[1] = 5
    assert z.tolist() == [[2, 5], [4, 8]]


def test_a_view_does_not_keep_its_base_from_being_a_temporary():
    x = ad.ones(1 << 20).block_until_ready()
    gc.collect()
    with ad.execution("numpy"):
        tracemalloc.start()
        head = (x * 2)[:4].block_until_ready()
        kept = tracemalloc.get_traced_memory()[0]
        tracemalloc.stop()
    assert head.tolist() == [2] * 4 and kept < 1 << 20


def recorded_bytes(f, n):
    """The bytes of all results, but for a write only of the part that it changes."""
    graph = ad.trace(f, np.ones((n, 4)))._contents.graph
    return sum((op.inputs[1] if op.schema.name == "SliceUpdate" else op).nbytes for op, *_ in graph.body)


def normalised_rows(x):
    rows = list(y := x * 1)
    for row in rows:
        row /= row.sum()
    return y


def test_a_loop_of_writes_beside_many_views_is_linear():
    assert recorded_bytes(normalised_rows, 400) < 11 * recorded_bytes(normalised_rows, 40)


def test_a_loop_of_writes_through_a_view_touches_only_its_elements():
    def f(x):
        y = x * 1
        inner = y.T[::-1, 1:]
        for i in range(1, len(x) - 1):
            inner[0, i] = inner[0, i - 1] * 0.5
        return y

    assert recorded_bytes(f, 400) < 11 * recorded_bytes(f, 40)
    np.testing.assert_array_equal(f(ad.ones((6, 4))), f(np.ones((6, 4))))


def test_a_long_chain_of_views_takes_flat_memory():
    base = x = ad.asarray(X).reshape(2, 2)
    for _ in range(3001):
        x = x.T
    thread.log.flush()
    link, depth = x._link, 0
    while link is not None:
        link, depth = getattr(link, "parent", None), depth + 1
    x[0, 1] = 9
    assert depth < 40 and base.tolist() == [[1, 2], [9, 4]]


FOREIGN = {
    "masked": np.ma.masked_equal([2.0, 4, 6, -9], -9),
    "pandas": pd.Series([1.0, np.nan, 2, 3], index=[3, 2, 1, 0]),
    "matrix": np.ones((4, 4)).view(np.matrix),
}


@pytest.mark.parametrize("name", FOREIGN)
@pytest.mark.parametrize("f", [lambda x, y: x * y, lambda x, y: y - x, np.add, lambda x, y: np.maximum(y, x)])
def test_an_array_with_a_meaning_of_its_own_is_honoured_or_refused_by_name(name, f):
    other = FOREIGN[name]
    result, expected = f(ad.asarray(X), other), f(X, other)
    assert type(result) is type(expected) and repr(result) == repr(expected)
    with pytest.raises((ad.GradientError, TypeError), match=name):
        ad.grad(lambda x: f(x, other).sum())(X)
    with pytest.raises(TypeError, match=name):
        ad.sum(other)


def test_a_type_that_overrides_ufuncs_has_its_turn():
    class Symbol:
        def __array_ufunc__(self, ufunc, method, *inputs):
            return ufunc.__name__

    class Reflected:
        def __rmul__(self, other):
            return "rmul"

    x = ad.ones(2)
    assert [x + Symbol(), x ** Symbol(), np.exp2(x) > Symbol(), np.hypot(x, Symbol()), x * Reflected()] == [
        "add", "power", "less", "hypot", "rmul",
    ]  # fmt: skip
    assert (x == None) is False and (x != "x") is True  # noqa: E711
