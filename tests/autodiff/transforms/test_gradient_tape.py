"""GradientTape: what it follows, how tapes nest, and how it explains a failure."""

from collections import namedtuple

import numpy as np
import pytest

import autodiff as ad


def test_gradients_are_nested_as_the_sources_are(backend):
    Pair = namedtuple("Pair", "scale shift")
    x, pair = ad.asarray([1.0, 2.0], ad.float32), Pair(ad.Variable(3.0), ad.Variable([[1.0], [1.0]]))
    with ad.GradientTape() as tape:
        tape.watch({"x": [x]})
        y = x * pair.scale + pair.shift
    gradients = tape.gradient(y, {"x": x, "rest": (pair, None), "again": [x]})
    assert (gradients["x"].tolist(), gradients["x"].dtype) == ([6, 6], ad.float32)
    assert (gradients["rest"][0].scale.item(), gradients["rest"][0].shift.tolist()) == (6, [[2], [2]])
    gradients["x"] += 1
    assert gradients["again"][0].tolist() == [6, 6]


def test_targets_are_summed_with_their_output_gradients():
    x = ad.Variable([1.0, 2.0])
    with ad.GradientTape(persistent=True) as tape:
        square, total = x * x, ad.sum(x)
    assert tape.gradient([square, total, total], x).tolist() == [4, 6]
    assert tape.gradient([square, total], x, [np.array([1.0, 10.0]), 100.0]).tolist() == [102, 140]
    assert tape.gradient({"a": square, "b": total}, x, {"a": None, "b": 2}).tolist() == [4, 6]
    with pytest.raises((ValueError, ad.GradientError), match="output_gradients"):
        tape.gradient(square, x, np.ones(3))


def test_an_intermediate_or_the_target_itself_can_be_a_source():
    x = ad.Variable(2.0)
    with ad.GradientTape() as tape:
        square = x * x
        y = square * square
    assert [g.item() for g in tape.gradient(y, [x, square, y])] == [32, 8, 1]


def test_an_intermediate_that_was_updated_in_place_means_its_present_value():
    x = ad.Variable([2.0])
    with ad.GradientTape() as tape:
        h = x * x
        h *= 3
        y = h * 5
    assert [g.item() for g in tape.gradient(y, [x, h])] == [60, 5]


def test_a_source_means_its_value_when_the_tape_began_to_follow_it():
    w, x = ad.Variable(2.0), ad.asarray(3.0)
    with ad.GradientTape() as tape:
        tape.watch(x)
        w.assign(w * w)
        x *= w
        y = x + w
    w.assign(100.0)
    x += 100
    assert [g.item() for g in tape.gradient(y, [w, x])] == [16, 4]


def test_a_variable_assigned_twice_under_a_tape_passes_gradients_through():
    w, state = ad.Variable(2.0), ad.Variable(0.0)
    with ad.GradientTape() as tape:
        for _ in range(3):
            state.assign(state * 2 + w)
        y = state * 1
    assert [g.item() for g in tape.gradient(y, [w, state])] == [7, 8]


def test_a_variable_made_under_the_tape_is_a_fresh_source():
    x = ad.Variable(2.0)
    with ad.GradientTape() as tape:
        w = ad.Variable(x * 3)
        y = w * x
    assert [g.item() for g in tape.gradient(y, [x, w])] == [6, 2]


def test_tapes_nest_to_the_third_derivative(backend):
    x = ad.Variable(0.5)
    with ad.GradientTape() as outer:
        with ad.GradientTape() as middle:
            with ad.GradientTape() as inner:
                y = ad.sin(x) * x
            first = inner.gradient(y, x)
        second = middle.gradient(first, x)
    np.testing.assert_allclose(outer.gradient(second, x), -3 * np.sin(0.5) - 0.5 * np.cos(0.5))


def test_a_persistent_tape_can_differentiate_its_own_gradient():
    x = ad.Variable(2.0)
    with ad.GradientTape(persistent=True) as tape:
        slope = tape.gradient(x**3, x)
    assert [tape.gradient(slope, x).item() for _ in range(2)] == [12, 12]


def test_output_gradients_are_differentiable():
    x, weight = ad.Variable(3.0), ad.Variable(5.0)
    with ad.GradientTape() as outer:
        with ad.GradientTape() as inner:
            y = x * x
        slope = inner.gradient(y, x, weight)
    assert [g.item() for g in outer.gradient(slope, [x, weight])] == [10, 6]


def test_nested_derivatives_are_not_confused():
    assert ad.grad(lambda x: x * ad.grad(lambda y: x + y)(1.0))(1.0).item() == 1
    assert ad.grad(lambda x: x * ad.grad(lambda y: x * y)(x))(3.0).item() == 6


def test_a_tape_sees_through_grad_and_grad_through_a_tape():
    w = ad.Variable(3.0)
    with ad.GradientTape() as tape:
        slope = ad.grad(lambda x: w * w * x * x)(1.0)
    assert tape.gradient(slope, w).item() == 12

    def inner_slope(x):
        with ad.GradientTape() as tape:
            y = x * x * w * w
        return tape.gradient(y, w)

    assert ad.grad(inner_slope)(1.0).item() == 12


def test_a_tape_can_be_entered_again_and_tapes_can_overlap():
    x, first, second = ad.Variable(2.0), ad.GradientTape(), ad.GradientTape()
    with first:
        square = x * x
    with first, second:
        cube = square * x
    assert (first.gradient(cube, x).item(), second.gradient(cube, x).item()) == (12, 4)


def test_stop_recording_hides_ops_from_one_tape_only():
    x = ad.Variable(2.0)
    with ad.GradientTape() as outer, ad.GradientTape() as inner:
        with inner.stop_recording():
            hidden = x * x
        y = hidden * x
    assert (inner.gradient(y, x).item(), outer.gradient(y, x).item()) == (4, 12)


def test_an_exception_closes_the_tape():
    x = ad.Variable(2.0)
    with pytest.raises(KeyError), ad.GradientTape() as tape, tape.stop_recording():
        raise KeyError
    assert float(x * 2) == 4


def test_watched_variables_are_the_trainable_ones_used_in_order():
    a, b, frozen, _ = ad.Variable(1.0), ad.Variable(2.0), ad.Variable(3.0, trainable=False), ad.Variable(4.0)
    with ad.GradientTape() as tape:
        y = b * frozen + a * b
    assert list(map(id, tape.watched_variables())) == [id(b), id(a)]
    assert [g.item() for g in tape.gradient(y, tape.watched_variables())] == [4, 2]
    assert len(tape.watched_variables()) == 2


def test_an_op_keeps_the_rule_that_it_was_recorded_with(registry):
    x = ad.Variable(0.0)
    with ad.GradientTape() as tape:
        y = ad.sin(x)
        ad.register_gradient("Sin")(lambda op, grad: grad * 10)
        y = y + ad.sin(x)
    ad.register_gradient("Sin")(lambda op, grad: grad * 100)
    assert tape.gradient(y, x).item() == 11


def test_a_users_rule_runs_on_every_call(backend, registry):
    factors = [1.0, 2.0, 3.0, 4.0]
    ad.register_gradient("Sin")(lambda op, grad: grad * factors.pop())
    assert [ad.grad(ad.sin)(0.0).item() for _ in range(4)] == [4, 3, 2, 1]


def test_complex_gradients_follow_pytorch(backend):
    z = ad.Variable(3 + 4j)
    with ad.GradientTape() as tape:
        y = abs(z) ** 2
    np.testing.assert_allclose(tape.gradient(y, z), 6 + 8j)


KNOWN_ZEROS = {
    "another source only": lambda x, other: other * 2,
    "stop_gradient": lambda x, other: ad.stop_gradient(x) * other,
    "a comparison": lambda x, other: ad.where(x > 0, 1.0, 0.0),
    "an integer": lambda x, other: ad.astype(ad.astype(x, ad.int64), ad.float64),
    "floor": lambda x, other: ad.floor(x),
    "a constant made under the tape": lambda x, other: ad.zeros(2) + 1,
    "zeros_like": lambda x, other: ad.zeros_like(x),
}


@pytest.mark.parametrize("name", KNOWN_ZEROS)
def test_a_gradient_that_the_tape_knows_to_be_zero_is_zeros(name):
    x, other = ad.asarray([1.5, 2.5], ad.float32), ad.Variable(1.0)
    with ad.GradientTape() as tape:
        tape.watch(x)
        y = KNOWN_ZEROS[name](x, other)
    np.testing.assert_array_equal(tape.gradient(y, x).numpy(), np.zeros(2, "float32"), strict=True)


def never_watched():
    x = ad.ones(3)
    with ad.GradientTape() as tape:
        return tape, x * 2, x


def watched_late():
    x = ad.ones(3)
    with ad.GradientTape() as tape:
        y = x * 2
        tape.watch(x)
    return tape, y, x


def watched_between_uses():
    x = ad.ones(3)
    with ad.GradientTape() as tape:
        y = (x * 2).block_until_ready()
        tape.watch(x)
        return tape, y * x, x


def watched_afterwards():
    tape, y, x = never_watched()
    tape.watch(x)
    return tape, y, x


def never_read():
    w = ad.Variable(1.0)
    with ad.GradientTape() as tape:
        return tape, w * 2, ad.Variable(np.ones(3), name="spare")


def frozen():
    w = ad.Variable(np.ones(3), trainable=False)
    with ad.GradientTape() as tape:
        return tape, w * 2, w


def not_watching_variables():
    w = ad.Variable(np.ones(3))
    with ad.GradientTape(watch_accessed_variables=False) as tape:
        return tape, w * 2, w


def finished_outside():
    w = ad.Variable(np.ones(3))
    with ad.GradientTape() as tape:
        y = w * 2
    return tape, ad.sum(y), w


def computed_before():
    w = ad.Variable(np.ones(3))
    y = w * 2
    with ad.GradientTape() as tape:
        y * w
    return tape, y, w


def not_recorded():
    w = ad.Variable(np.ones(3))
    with ad.GradientTape() as tape:
        y = w * 2
        with tape.stop_recording():
            return tape, y * 2, w


def through_numpy():
    w = ad.Variable(np.ones(3))
    with ad.GradientTape() as tape:
        return tape, ad.asarray((w * 2).numpy()), w


UNCONNECTED = {
    never_watched: r"source 0 \(float64\[3\]\).*never watched",
    watched_late: r"used before tape.watch",
    watched_between_uses: r"used before tape.watch",
    watched_afterwards: r"used before tape.watch",
    never_read: r"'spare'.*never read",
    frozen: r"not trainable",
    not_watching_variables: r"watch_accessed_variables",
    finished_outside: r"target 0.*outside the tape",
    computed_before: r"target 0.*outside the tape",
    not_recorded: r"stop_recording",
    through_numpy: r"NumPy",
}


@pytest.mark.parametrize("case", UNCONNECTED)
def test_an_unconnected_gradient_names_its_cause_and_can_be_asked_for_as_zeros(case):
    tape, y, x = case()
    with pytest.raises(ad.GradientError, match=UNCONNECTED[case]) as raised:
        tape.gradient(y, x)
    assert 'unconnected="zero"' in str(raised.value)
    if case is not watched_between_uses:
        assert tape.gradient(y, x, unconnected="zero").tolist() == [0, 0, 0]


def test_other_misuse_is_explained():
    w, counts = ad.Variable(1.0), ad.Variable([1, 2])
    with ad.GradientTape() as tape:
        y, z, flag = w * counts, w * 1j, w > 0
        with pytest.raises(ad.GradientError, match="already recording"), tape:
            pass
    for arguments, error, words in [
        ((y, counts), ad.GradientError, "integer"),
        ((y, counts, None, "zero"), ad.GradientError, "integer"),
        ((y, np.ones(2)), ad.GradientError, "ad.asarray"),
        ((z, w), ad.GradientError, "complex"),
        ((flag, w), ad.GradientError, "not a float"),
        ((y.numpy(), w), ad.GradientError, "NumPy"),
        ((None, w), (ad.GradientError, TypeError), "target"),
        ((y, w, None, "none"), ValueError, '"explain" or "zero"'),
    ]:
        with pytest.raises(error, match=words):
            tape.gradient(*arguments)
    assert tape.gradient(y, w).item() == 3
    with pytest.raises(ad.GradientError, match="persistent=True"):
        tape.gradient(y, w)


def test_an_op_with_no_gradient_function_is_named_only_if_it_is_in_the_way(registry):
    mystery = ad.define_op("Mystery", elementwise=True)(lambda xp, x: x + 1)
    w, other = ad.Variable(1.0), ad.Variable(2.0)
    with ad.GradientTape(persistent=True) as tape:
        y = mystery(w) * other
    assert tape.gradient(y, other).item() == 2
    with pytest.raises(ad.GradientError, match="Mystery"):
        tape.gradient(y, w)


def test_a_variable_updated_out_of_the_tapes_sight_is_followed_again():
    w = ad.Variable(2.0)
    optimiser, slopes = ad.optim.SGD([w], 0.25), []
    with ad.GradientTape(persistent=True) as tape:
        for _ in range(2):
            y = w * w
            with tape.stop_recording():
                slopes += tape.gradient(y, [w])
                optimiser.step(slopes[-1:])
    assert slopes == [4, 2]


def test_a_branch_that_returns_a_bare_zero_has_gradient_zero():
    assert ad.grad(lambda x: max(x, 0))(-1.0) == 0
