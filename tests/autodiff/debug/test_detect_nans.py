import inspect

import numpy as np
import pytest

import autodiff as ad

X = np.array([4.0, 0.0, -1.0])


def caught(f):
    with pytest.raises(ad.NonFiniteError) as info, ad.detect_nans():
        _ = f()
    return info.value


def test_the_forward_op_is_named_with_its_line_and_inputs(backend):
    line = inspect.currentframe().f_lineno + 1
    error = caught(lambda: ad.grad(lambda x: ad.sum(ad.exp(ad.sqrt(x + 0.5))))(X))
    assert (error.op, error.backward, error.inputs[0].tolist()) == ("Sqrt", False, [4.5, 0.5, -0.5])
    assert f"test_detect_nans.py:{line}" in str(error)
    assert "-0.5 there" in str(error)


def test_the_backward_op_is_named_with_the_line_that_recorded_it():
    line = inspect.currentframe().f_lineno + 1
    error = caught(lambda: ad.jit(ad.grad(lambda x: ad.sum(ad.sqrt(ad.abs(x)))))(X))
    assert (error.op, error.backward) == ("Sqrt", True)
    assert f"test_detect_nans.py:{line}" in str(error)


def test_only_what_reaches_the_result_is_blamed():
    x = ad.asarray(X)
    assert caught(lambda: ad.sum((ad.sqrt(x) + 1 / x)[:2]).item()).op == "Div"
    assert caught(lambda: ad.where(x < 0, 0, ad.sqrt(x)) * ad.exp(1000 * x)).op == "Exp"


def test_a_users_attr_named_count_does_not_shift_the_blame(registry):
    copies = ad.define_op("Copies")(lambda xp, x, *, count: (x,) * count)
    assert caught(lambda: copies(ad.sqrt(X), count=2)[1].numpy()).op == "Sqrt"


def test_masked_nans_and_infinities_given_on_purpose_pass():
    with ad.detect_nans():
        gradient = ad.grad(lambda x: ad.sum(ad.where(x > 0, ad.log(x), 0)))(X)
        weights = ad.nn.softmax(ad.asarray(X) + np.array([0, -np.inf, -np.inf]))
    assert (gradient.tolist(), weights.tolist()) == ([0.25, 0, 0], [1, 0, 0])


@pytest.mark.parametrize(
    "derivative",
    [
        ad.jacobian(ad.sqrt, mode="forward"),
        ad.jacobian(ad.sqrt, mode="reverse"),
        ad.vmap(ad.grad(ad.sqrt)),
        ad.elementwise_grad(ad.checkpoint(ad.sqrt)),
        ad.grad(lambda x: ad.scan(lambda total, v: (total + ad.sqrt(v), v), 0.0, x)[0]),
    ],
)
def test_the_op_is_named_through_any_transform(derivative):
    error = caught(lambda: derivative(X[:2]))
    assert (error.op, error.backward) == ("Sqrt", True)
