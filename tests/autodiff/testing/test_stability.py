import numpy as np
import pytest

import autodiff as ad
from autodiff.testing import Inconclusive, Unstable, check_stability

X, Y = np.array([0.3, -1.2, 0.7, 2.0]), np.array([1.1, 0.4, -0.6, 0.9])


def shifted_softmax(x):
    e = ad.exp(x - ad.max(x))
    return e / ad.sum(e)


def unstable(*args, **options):
    with pytest.raises(Unstable) as caught:
        check_stability(*args, **options)
    return caught.value


# An unstable formula, the op at fault, the advice, and stable forms.
FORMULAS = {
    "softplus": (
        lambda x, y: ad.log(1 + ad.exp(x)),
        "Exp",
        "softplus",
        [lambda x: ad.maximum(x, 0) + ad.log1p(ad.exp(-abs(x))), ad.nn.softplus],
    ),
    "softmax": (lambda x, y: ad.exp(x) / ad.sum(ad.exp(x)), "Exp", "softmax", [shifted_softmax, ad.nn.softmax]),
    "log_sigmoid": (lambda x, y: ad.log(ad.nn.sigmoid(x)), "Sigmoid", "log_sigmoid", [ad.nn.log_sigmoid]),
    "hypot": (lambda x, y: ad.sqrt(x * x + y * y), "Mul", "hypot", [lambda x: ad.hypot(x, x[::-1])]),
    "versine": (lambda x, y: 1 - ad.cos(x), "Sub", "sin(x / 2)", [lambda x: 2 * ad.sin(x / 2) ** 2]),
    "variance": (
        lambda x, y: ad.mean(x * x) - ad.mean(x) ** 2,
        "Sub",
        "ad.var",
        [lambda x: ad.mean((x - ad.mean(x)) ** 2), ad.var],
    ),
}


@pytest.mark.parametrize("name", FORMULAS)
def test_unstable_formula_is_flagged_with_its_op_and_its_stable_form(name):
    f, op, advice, _ = FORMULAS[name]
    error = unstable(f, X, Y)
    assert (error.op, error.inputs[0].dtype) == (op, np.float32)
    assert advice in str(error).split("Use ")[1]
    with np.errstate(all="ignore"):
        rough, exact = (f(*[ad.asarray(x, dtype) for x in error.inputs]).numpy() for dtype in ("float32", "float64"))
    assert np.isfinite(exact).all()
    assert not np.allclose(rough, exact, rtol=4e-3, atol=0)
    assert unstable(f, X.astype("float16"), Y.astype("float16")).inputs[0].dtype == np.float16


@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.parametrize("name", FORMULAS)
def test_stable_forms_pass(name, dtype):
    for f in FORMULAS[name][3][: 2 if dtype == "float32" else 1]:
        assert check_stability(f, X, dtype=dtype).checks["gradient"].cases > 50


def test_gradient_that_breaks_down_alone_is_flagged():
    @ad.custom_gradient
    def softplus(x):
        return ad.nn.softplus(x), lambda grad: grad * ad.exp(x) / (1 + ad.exp(x))

    error = unstable(softplus, X)
    assert (error.part, error.op) == ("gradient", "Exp")


def test_op_is_named_inside_a_model_with_variables_and_a_loop():
    w = ad.Variable(np.eye(4, dtype="float32"))

    def loss(batch):
        logits = ad.scan(lambda c, row: (c, ad.log(ad.nn.softmax(row @ w))), 0.0, batch["x"])[1]
        return -ad.mean(logits[ad.arange(2), batch["labels"]])

    error = unstable(loss, {"x": np.stack([X, Y]), "labels": np.array([1, 2])})
    assert error.op == "Softmax"
    assert "log_softmax" in str(error) and __file__ in str(error)
    assert error.inputs[0]["labels"].tolist() == [1, 2]
    assert w.tolist() == np.eye(4).tolist()


def test_ill_conditioned_and_out_of_range_answers_are_not_faults():
    for f in (lambda x: ad.sin(1000 * x), ad.exp, lambda x: ad.sum(x * 0.1), ad.log):
        assert check_stability(f, X).cases


def test_domain_bounds_the_search():
    check_stability(lambda x, y: ad.sqrt(x * x + y * y), abs(X), abs(Y), domain=(1e-9, 1e9))


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda: check_stability(X), TypeError, "function"),
        (lambda: check_stability(ad.sin, np.arange(3)), TypeError, "no float"),
        (lambda: check_stability(ad.sin, X, dtype="float64"), ValueError, "precision"),
        (lambda: check_stability(lambda x: x * np.nan, X), Inconclusive, "no value"),
    ],
)
def test_bad_arguments_are_explained(call, error, words):
    with pytest.raises(error, match=words):
        call()
