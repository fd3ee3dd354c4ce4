"""An op is tested by being registered: its schema says which inputs are valid, and the checker does the rest."""

import numpy as np
import pytest

import autodiff as ad
from autodiff.scipy import integrate, signal
from autodiff.testing import check_gradient, check_op
from autodiff.testing.op_inputs import op_spaces, op_subject
from autodiff.testing.packing import inexact, pack, read, weights
from autodiff.testing.report import Report
from autodiff.testing.search import Search, isolated
from autodiff.testing.values import REGIMES


@ad.custom_gradient
def cube(x):
    return x**3, lambda grad: 3 * grad * x**2


def scanned(x, y):
    return ad.scan(lambda carry, row: (ad.sin(carry) * row + y, carry * row), y, x)


def branched(x, y):
    return ad.cond(ad.sum(y) > 0, lambda x, y: ad.sin(x) * y, lambda x, y: x * x + y, x, y)


def looped(x, y):
    return ad.while_loop(lambda s: s[0] < 3, lambda s: (s[0] + 1, ad.sin(s[1]) * y), (0, x), max_steps=4)[1]


def decayed(x, y, method="DOP853", count=1):
    """With many rates, reverse mode solves the adjoint equation."""
    rates, options = ad.tanh(y * np.ones(count)), {"rtol": 1e-12, "atol": 1e-12}
    return integrate.solve_ivp(
        lambda t, z: ad.mean(rates) * t - z, (0, 0.1), ad.sin(x[:, 0]), method, [0.1], **options
    ).y


def cube_root(x, y):
    divided = lambda z, p, vector, transposed: vector / (3 * z**2)
    return ad.implicit(lambda z, p: z**3 - p, np.cbrt, linear_solver=divided)(1 + x * x + y * y)


def selected_rows(x, y):
    matrix = ad.cos(y * np.arange(81.0).reshape(9, 9))
    slopes = ad.grad(lambda v, chosen: ad.sum(ad.where(chosen, ad.sin(matrix @ v), 0)))
    return ad.vmap(slopes)(ad.sin(x[:2, :1] * np.arange(9)), np.arange(18).reshape(2, 9) % 2 == 0)[:, 0]


# An op that holds a graph, or whose inputs must agree, is checked through a function that records it.
THROUGH = {
    "Scan": scanned,
    "If": ad.jit(branched),
    "While": ad.jit(looped),
    "Root": lambda x, y: ad.fixed_point(lambda z, p: ad.tanh(z / 4 + p), 0.0, ad.sum(x * y), tol=1e-15),
    "HostRoot": cube_root,
    "HostLinearSolve": lambda x, y: signal.lfilter([1.0], [1.0, y[0]], x, axis=0),
    "OdeFlow": decayed,
    "OdeAdjointFlow": lambda x, y: decayed(x, y, count=30),
    "IntegralMarker": lambda x, y: integrate.quad(lambda t: ad.exp(t * ad.sin(y[0])), *ad.sin(x[:, 0]))[0],
    "Checkpoint": ad.checkpoint(lambda x, y: ad.tanh(x * y) * y),
    "CustomGradient": lambda x, y: cube(x * y),
    "MaskedProduct": selected_rows,
}


def first_case(schema):
    search = Search(lambda case: op_subject(schema, case), Report(schema.name, 0), 1, [])
    with isolated():
        return next(op_spaces(schema, search.accepts)).draw(REGIMES[0], np.random.default_rng(0), 0)


def can_be_drawn(schema):
    """An op with a gradient must be. One without is checked if its schema says what it takes."""
    return (
        schema.differentiable or schema.sample or (schema.kind in ("elementwise", "reduction") and first_case(schema))
    )


COSTLY = {"Cofactors": 6, "Eig": 6, "Expm": 3, "KrylovSolve": 1, "Root": 0}
COSTLY |= dict.fromkeys(["HostRoot", "HostLinearSolve", "OdeFlow", "OdeAdjointFlow", "IntegralMarker"], 0)
SCHEMAS = [ad.op_schema(name) for name in ad.list_ops() if name not in THROUGH]
DRAWN = [schema.name for schema in SCHEMAS if not schema.user_defined and can_be_drawn(schema)]


@pytest.mark.parametrize("name", DRAWN)
def test_op_is_right_in_every_mode_and_order(name):
    report = check_op(name, max_examples=COSTLY.get(name, 12))
    wanted = ["order 1", "order 2", "forward", "batching"] if ad.op_schema(name).differentiable else ["batching"]
    assert all(report.tally(check).cases for check in wanted), report


@pytest.mark.parametrize("name", THROUGH)
def test_op_that_holds_a_graph_is_right_in_every_mode_and_order(name):
    rng = np.random.default_rng(0)
    report = check_gradient(
        THROUGH[name], rng.normal(size=(2, 1)), rng.normal(size=1), max_examples=COSTLY.get(name, 4)
    )
    assert all(report.tally(check).cases for check in ["order 1", "order 2", "forward", "batching"]), report


def values_and_gradients(subject, cotangent, outputs):
    results = list(subject.function(*subject.tensors()))
    if cotangent.size and any(map(inexact, subject.inputs)):
        gradient = subject.derivative(cotangent, outputs)
        results += gradient.function(*gradient.tensors())
    return read(results)


@pytest.mark.parametrize("name", DRAWN)
def test_op_and_its_gradient_are_the_same_on_xla_as_on_numpy(name):
    schema = ad.op_schema(name)
    with ad.execution("numpy"):
        subject = op_subject(schema, first_case(schema))
        outputs = subject.run()
        cotangent = weights(pack(outputs).size)
        expected = values_and_gradients(subject, cotangent, outputs)
    with ad.execution("xla"):
        actual = values_and_gradients(subject, cotangent, outputs)
    for a, b in zip(actual, expected, strict=True):
        np.testing.assert_allclose(a, b, rtol=1e-9, atol=1e-12, strict=True)
