"""Tensors are values with NumPy's dtypes, and Variables are tensors that tapes watch."""

import copy
import itertools
import math
import operator
import pickle

import numpy as np
import pytest

import autodiff as ad

DTYPES = ["bool", "uint8", "int8", "int32", "int64", "uint64", "float16", "float32", "float64", "complex64"]


@pytest.mark.parametrize("function", [operator.add, operator.mul, operator.truediv, operator.pow, operator.eq])
def test_operators_promote_as_numpy_does(function):
    arrays = [np.ones(2, dtype) for dtype in DTYPES]
    for a, b in itertools.product(arrays, [*arrays, True, 3, 1.5, 2j, np.float64(2), np.int16(2)]):
        tensor = ad.asarray(b) if isinstance(b, np.ndarray) else b
        results = function(ad.asarray(a), tensor), function(b, ad.asarray(a))
        for actual, expected in zip(results, (function(a, b), function(b, a))):
            assert isinstance(actual, ad.Tensor)
            np.testing.assert_allclose(actual.numpy(), expected, rtol=1e-6, strict=True, err_msg=f"{a!r}, {b!r}")


@pytest.mark.parametrize("dtype", [ad.float16, ad.bfloat16, ad.float32, ad.float64])
def test_a_float_keeps_its_dtype_through_python_numbers_and_gradients(backend, dtype):
    value, gradient = ad.value_and_grad(lambda x: ad.mean(2 * x * x + 0.5))(ad.asarray([1, 2], dtype))
    assert (value.dtype, gradient.dtype, gradient.numpy().dtype) == (dtype,) * 3
    assert (value.item(), gradient.tolist()) == (5.5, [2, 4])


def test_half_precision_sums_do_not_stall(backend):
    assert ad.sum(ad.asarray(np.ones(4096), ad.bfloat16)).item() == 4096
    assert ad.mean(ad.asarray(np.full(4096, 100), ad.float16)).item() == 100


def test_reads_give_python_and_numpy_values():
    x = ad.asarray([[1.5, 2.0]], ad.float32) * 1
    assert (x.shape, x.ndim, x.size, len(x), x.device) == ((1, 2), 2, 2, 1, "cpu")
    assert (x.tolist(), x[0, 0].item(), float(x[0, 1]), int(x[0, 0])) == ([[1.5, 2]], 1.5, 2, 1)
    assert (f"{x[0, 0]:.3f}", str(x)) == ("1.500", str(x.numpy()))
    assert "float32" in repr(x)
    assert [element.item() for element in x[0]] == [1.5, 2]
    assert "abc"[ad.asarray(1) + 1] == "c"
    assert 2.0 in x
    assert 3.0 not in x
    with pytest.raises(ValueError, match="ambiguous"):
        bool(x)
    with pytest.raises(TypeError):
        len(x[0, 0])


DERIVED = {
    "astype": lambda x: ad.astype(x, x.dtype),
    "conj": ad.conj,
    "plus": operator.pos,
    "power": lambda x: x**1,
    "sum of nothing": lambda x: ad.sum(x, axis=()),
    "concat of one": lambda x: ad.concat([x]),
    "array": ad.array,
    "copy": copy.copy,
    "deepcopy": copy.deepcopy,
    "pickle": lambda x: pickle.loads(pickle.dumps(x)),
    "Variable": ad.Variable,
    "stop_gradient": ad.stop_gradient,
    "vjp": lambda x: ad.vjp(lambda y: y, x)[0],
}


@pytest.mark.parametrize("name", DERIVED)
def test_an_in_place_update_changes_one_tensor_only(name):
    x = ad.asarray([1.0, 2.0]) * 1
    alias, derived = x, DERIVED[name](x)
    x[0] = 10
    derived += 1
    assert (alias.tolist(), derived.tolist()) == ([10, 2], [2, 3])


def test_a_copied_variable_is_a_variable_of_its_own():
    for duplicate in (copy.copy, copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))):
        w = ad.Variable([1.0, 2.0], name="w").assign_add(1.0)
        other = duplicate(w)
        with ad.GradientTape() as tape:
            y = ad.sum(w * 2 + other * 3)
        assert (type(other), other.name, other.tolist()) == (ad.Variable, "w", [2, 3])
        assert [g.tolist() for g in tape.gradient(y, [w, other])] == [[2, 2], [3, 3]]


def test_a_write_through_a_temporary_view_reaches_the_base():
    t = ad.zeros((2, 2))
    t[0][1] = 5
    t[0][1] += 5
    t.T[0] = 1
    assert t.tolist() == [[1, 10], [1, 0]]


def test_an_in_place_update_keeps_the_shape_and_dtype():
    x, counts = ad.ones(2, ad.float32), ad.ones(2, ad.int32)
    x += np.ones(2)
    assert x.dtype == ad.float32
    with pytest.raises(ValueError, match="shape"):
        x += ad.ones((2, 2))
    with pytest.raises(TypeError, match="int32"):
        counts += 0.5
    assert (x.tolist(), counts.tolist()) == ([2, 2], [1, 1])


def test_a_tensor_can_be_written_with_its_own_overlapping_part(backend):
    values = np.arange(10_000.0)
    x = ad.asarray(values) * 1
    x[1:] = x[:-1]
    x[::-1] += x
    values[1:] = values[:-1]
    np.testing.assert_array_equal(x, values + values[::-1])


def test_in_place_updates_are_differentiable(backend):
    def f(x):
        y = x * 2
        y[0] = x[1] ** 3
        y *= y
        y[y > 100] = 0
        return ad.sum(y)

    assert ad.grad(f)(np.array([5.0, 1.0, 7.0])).tolist() == [0, 6 + 8, 0]


def in_place_on_numpy(t):
    array = np.zeros(())
    array += t


def into_numpy(t):
    np.zeros(2)[0] = t


@pytest.mark.parametrize(
    "escape", [float, complex, math.exp, np.asarray, lambda t: np.array([t, t]), in_place_on_numpy, into_numpy]
)
def test_a_followed_tensor_cannot_leave_the_library_unnoticed(escape):
    w, plain = ad.Variable(2.0), ad.asarray(2.0)
    with ad.GradientTape():
        y = w * 2
        for followed in (w, y):
            with pytest.raises((ad.GradientError, ValueError)) as raised:  # NumPy wraps ours when it sets an element
                escape(followed)
            assert "numpy()" in (text := f"{raised.value} {raised.value.__cause__}") or "item()" in text
        escape(plain * 2)
        escape(ad.stop_gradient(y))
    escape(y)


def test_a_variable_is_assigned_in_its_own_shape_and_dtype():
    w = ad.Variable(np.ones(2, "float32"), name="w")
    before = w * 1
    assert w.assign([3.0, 4.0]).assign_add(np.ones(2)).assign_sub(2) is w
    assert (before.tolist(), w.tolist(), w.dtype, w.name, w.trainable) == ([1, 1], [2, 3], ad.float32, "w", True)
    with pytest.raises(ValueError, match="shape"):
        w.assign(np.ones(3))
    with pytest.raises(TypeError, match="complex"):
        w.assign(np.ones(2, complex))


def test_a_variable_stays_watched_after_each_kind_of_update():
    w = ad.Variable([1.0, 1.0])
    for update in (lambda: w.assign(w + 1), lambda: w.__iadd__(1), lambda: w.__setitem__(0, 9.0)):
        update()
        with ad.GradientTape() as tape:
            y = ad.sum(w * w)
        assert tape.gradient(y, w).tolist() == (2 * w).tolist()


def test_variables_made_from_one_tensor_are_separate_sources():
    start = ad.asarray([1.0])
    a, b = ad.Variable(start), ad.Variable(start)
    c = ad.Variable(a)
    b.assign(a)
    with ad.GradientTape() as tape:
        y = a + 10 * b + 100 * c + 1000 * start
    assert [g.item() for g in tape.gradient(y, [a, b, c])] == [1, 10, 100]


def test_tensors_are_keys_by_identity():
    a, b = ad.Variable([1.0, 2.0]), ad.Variable([1.0, 2.0])
    table = {a: "a", b: "b"}
    a += 1
    assert (table[a], table[b]) == ("a", "b")
