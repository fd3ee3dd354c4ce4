"""For every registered op, small programs that run it and its gradient: each a function and its NumPy inputs."""

import jax
import numpy as np

import autodiff as ad
from autodiff.scipy import integrate
from autodiff.testing.op_inputs import op_spaces, op_subject
from autodiff.testing.packing import inexact, pack, weights
from autodiff.testing.report import Report
from autodiff.testing.search import Search, isolated
from autodiff.testing.subject import Subject
from autodiff.testing.values import REGIMES
from tests.test_every_op import DRAWN, THROUGH, decayed


def written(x, y):
    x = ad.array(x)
    x[ad.argmax(x, 1)] = y
    return x


def printed(x, y):
    ad.debug_print("{}", y)
    return x * y


# The ops whose schemas do not say what they take, each with a function that records it.
RECORDED_BY = THROUGH | {
    "AnyExample": THROUGH["MaskedProduct"],
    "CheckIndex": lambda x, y: x[ad.argmax(x, 0)] * y,
    "Const": lambda x, y: x * ad.ones_like(y),
    "Converged": THROUGH["Root"],
    "HostSolve": lambda x, y: ad.implicit(lambda z, p: z**3 - p, lambda p: np.cbrt(p))(x * x + y * y),
    "Iota": lambda x, y: x * ad.eye(2, dtype=x.dtype) * y,
    "LastWrites": written,
    "NoJumps": lambda x, y: integrate.quad(lambda t: ad.where(t < y[0], t, y[0]) * x[0, 0], 0, 1)[0],
    "Print": printed,
    "HostQuadrature": THROUGH["IntegralMarker"],
    "RungeKuttaSteps": THROUGH["OdeFlow"],
    "StiffSolve": lambda x, y: decayed(x, y, "LSODA"),
    "Size": lambda x, y: ad.trace(lambda x: x / x.shape[0], ad.TensorSpec((None, 1), x.dtype))(x) * y,
    "Ties": lambda x, y: ad.linalg.eigh(x @ x.T + y)[1] ** 2,
}
NAMES = [*DRAWN, *RECORDED_BY]


def by_eigenvectors(a):
    w, v = ad.linalg.eig(a)
    return [ad.abs(v) ** 2 @ ad.abs(w)]


# Libraries differ in the signs and the order of the vectors that these give, so each is put where that cancels.
FACTORIZATIONS = {
    "Eig": by_eigenvectors,
    "Eigh": lambda a: [ad.abs(x) ** 2 for x in ad.linalg.eigh(a)],
    "Qr": lambda a: [ad.abs(x) ** 2 for x in ad.linalg.qr(a)],
    "Svd": lambda a: [ad.abs(x) ** 2 for x in ad.linalg.svd(a)],
}


def subjects(name, dtypes=None):
    """By default, one for each dtype that the checker tries."""
    if name in RECORDED_BY:
        inputs = [np.array([[0.7], [-1.2]]), np.array([0.4])]
        return [Subject(lambda *inputs: jax.tree.leaves(RECORDED_BY[name](*inputs)), inputs)]
    if name in FACTORIZATIONS:
        a = np.random.default_rng(0).normal(size=(3, 3))
        return [Subject(FACTORIZATIONS[name], [a.astype(dtype)]) for dtype in dtypes or ("f8", "f4", "c16")]
    schema = ad.op_schema(name)
    search = Search(lambda case: op_subject(schema, case), Report(name, 0), 1, [])
    with isolated():
        spaces = op_spaces(schema, search.accepts, dtypes=dtypes)
        cases = [space.draw(REGIMES[0], np.random.default_rng(0), 0) for space in spaces]
    return [op_subject(schema, case) for case in cases if case is not None]


def with_gradient(subject):
    """The subject, and its gradient if it has one."""
    outputs = subject.run()
    cotangent = weights(pack(outputs).size)
    differentiable = cotangent.size and any(map(inexact, subject.inputs))
    return [subject, subject.derivative(cotangent, outputs)] if differentiable else [subject]


def results_on(device, parts):
    tensors = [y for part in parts for y in part.function(*[ad.asarray(x, device=device) for x in part.inputs])]
    return [y.numpy() for y in tensors]


def assert_close(actual, expected, inputs):
    single = any(x.dtype in (np.float32, np.complex64) for x in inputs)
    for a, b in zip(actual, expected, strict=True):
        tolerance = 5e-4 if single or b.dtype in (np.float32, np.complex64) else 1e-9
        np.testing.assert_allclose(a, b, rtol=tolerance, atol=tolerance / 10, strict=True)
