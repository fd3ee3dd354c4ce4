"""One check for every call: SciPy's value, and slopes by differences of SciPy's values, in each mode and transform."""

import importlib

import numpy as np
from numpy.testing import assert_allclose

import autodiff as ad


def modules(name):
    """Ours, then SciPy's."""
    return importlib.import_module(f"autodiff.scipy.{name}"), importlib.import_module(f"scipy.{name}")


def vector(result):
    parts = result if isinstance(result, tuple | list) else [result]
    return np.concatenate(
        [np.ravel(part) for x in parts for part in (np.real(x), np.imag(x))[: 1 + np.iscomplexobj(x)]]
    )


def check(call, name, x, tolerance=1e-6, step=1e-4, traced=True, second=True, values=1e-9):
    """`call(module, x)`, for a real array `x`."""
    ours, theirs = modules(name)
    x, rng = np.asarray(x, float), np.random.default_rng(0)
    reference = lambda x: vector(call(theirs, x))
    f = lambda x: ad.concat([vector_of(part) for part in as_list(call(ours, x))])
    expected, direction = reference(x), rng.normal(size=x.shape)
    weights, scale = rng.normal(size=expected.shape), np.abs(expected).max()
    loss = lambda x: ad.sum(f(x) * weights)
    near = [reference(x + k * step * direction) for k in (-2, -1, 1, 2)]
    slope = np.dot([1, -8, 8, -1], near) / (12 * step)
    close = lambda a, b, tol=tolerance: assert_allclose(np.asarray(a), b, rtol=tol, atol=tol * max(scale, abs(b).max()))

    close(f(ad.asarray(x)), expected, values)
    value, tangent = ad.jvp(f, (x,), (direction,))
    close(value, expected, values)
    close(tangent, slope)
    gradient = ad.grad(loss)(x).numpy()
    close(np.sum(gradient * direction), weights @ slope)
    if second:
        ahead, behind = (ad.grad(loss)(x + k * step * direction).numpy() for k in (1, -1))
        close(ad.hvp(loss)(x, direction), (ahead - behind) / (2 * step), max(100 * tolerance, 1e-5))
    if traced:
        with ad.execution("numpy"):
            both = ad.jit(ad.vmap(ad.value_and_grad(loss)))(np.stack([x, x + step * direction]))
            close(both[0], np.array([weights @ expected, weights @ near[2]]), 10 * values)
            close(both[1][0], gradient)


def as_list(result):
    return result if isinstance(result, tuple | list) else [result]


def vector_of(x):
    x = ad.reshape(ad.asarray(x), -1)
    return ad.concat([ad.real(x), ad.imag(x)]) if x.dtype.kind == "c" else ad.astype(x, float)
