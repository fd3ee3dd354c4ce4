"""Checks a few lines of NumPy and SciPy, run once with those libraries' imports and once with ours.

The lines are a function of `x`, six numbers between 0 and 1. Their last line gives the result.
"""

import ast
import importlib
import warnings

import numpy as np

import autodiff as ad

X = np.array([0.31, 0.74, 0.52, 0.18, 0.93, 0.66])
DIRECTION = np.array([0.7, -0.4, 0.9, 0.5, -0.6, 0.3])
SUBMODULES = [
    "stats",
    "special",
    "spatial",
    "interpolate",
    "integrate",
    "sparse",
    "linalg",
    "optimize",
    "signal",
    "ndimage",
    "fft",
]
_rng = np.random.default_rng(0)
CONSTANTS = {
    "T": np.linspace(0.0, 1.0, 6),  # a grid
    "Q": np.array([0.05, 0.33, 0.5, 0.77, 0.95]),  # points between its knots
    "K": np.array([0, 1, 2, 3, 5, 8]),  # counts
    "M": _rng.normal(size=(6, 6)),
    "P": _rng.normal(size=(4, 3)),
}
HELPERS = {  # matrices made from x
    "A": "(M[:3, :3] + x.reshape(2, 3).T @ x[::-1].reshape(2, 3))",
    "S": "(x.reshape(2, 3).T @ x.reshape(2, 3) + np.diag([1.0, 2.0, 3.0]))",  # positive definite
    "G": "(M * x + x[:, None] ** 2)",
}


def function_of(source, prefix):
    """The lines as a function, with the imports of `prefix + "numpy"` and `prefix + "scipy"`."""
    tree = ast.parse(source)
    names = {node.id for node in ast.walk(tree) if isinstance(node, ast.Name)}
    scope = {name: importlib.import_module(f"{prefix}scipy.{name}") for name in SUBMODULES if name in names}
    scope |= CONSTANTS | {"np": importlib.import_module(prefix + "numpy")}
    module = ast.parse(
        "def f(x):\n pass\n" + "".join(f" {name} = {HELPERS[name]}\n" for name in HELPERS.keys() & names)
    )
    module.body[0].body += [*tree.body[:-1], ast.Return(tree.body[-1].value)]
    exec(compile(ast.fix_missing_locations(module), "<lines>", "exec"), scope)
    return scope["f"]


def leaves(result):
    return [leaf for part in result for leaf in leaves(part)] if isinstance(result, tuple | list) else [result]


def flat(result, xp):
    parts = [xp.reshape(xp.asarray(leaf), (-1,)) for leaf in leaves(result)]
    parts = [p for z in parts for p in ((xp.real(z), xp.imag(z)) if z.dtype.kind == "c" else (z,))]
    return xp.concat([part * 1.0 for part in parts])


def slope(f, x, direction, step):
    """By the central difference of fourth order."""
    near, far = (np.asarray(f(x + h * direction)) - np.asarray(f(x - h * direction)) for h in (step, 2 * step))
    return (8 * near - far) / (12 * step)


def close(actual, expected, tolerance, what):
    actual, expected = np.asarray(actual), np.asarray(expected)
    scale = np.max(np.abs(expected), initial=1e-3, where=np.isfinite(expected))
    np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance * scale, err_msg=what)


def check(source, modes=("reverse", "forward", "second", "jit", "vmap"), tolerance=1e-6, step=1e-4):
    """Compare values with the libraries' own, and derivatives with differences of those."""
    theirs, ours = function_of(source, ""), function_of(source, "autodiff.")
    with warnings.catch_warnings(), ad.execution("numpy"):
        warnings.simplefilter("ignore", RuntimeWarning)
        expected = theirs(X.copy())
        for a, b in zip(leaves(ours(ad.asarray(X))), leaves(expected), strict=True):
            assert (np.shape(a), np.asarray(a).dtype) == (np.shape(b), np.asarray(b).dtype), "shape and dtype"
        values = flat(expected, np)
        weights = np.cos(np.arange(values.size)) * np.isfinite(values)
        f = lambda x: flat(ours(x), ad)
        total = lambda x: ad.sum(ad.where(weights != 0, f(x), 0) * weights)
        tangent = np.where(weights != 0, slope(lambda x: flat(theirs(x), np), X, DIRECTION, step), 0)
        close(f(ad.asarray(X)), values, tolerance * 1e-3, "value")
        if "reverse" in modes:
            value, gradient = ad.value_and_grad(total)(X)
            close(value, np.nansum(values * weights), tolerance, "value under a tape")
            error = abs(gradient.numpy() @ DIRECTION - tangent @ weights)
            assert error <= tolerance * max(np.abs(tangent).sum(), 1e-3), "reverse mode"
        if "forward" in modes:
            close(ad.where(weights != 0, ad.jvp(f, (X,), (DIRECTION,))[1], 0), tangent, tolerance, "forward mode")
        if "second" in modes:
            curvature = ad.grad(lambda x: ad.grad(total)(x) @ DIRECTION)(X)
            change = (ad.grad(total)(X + step * DIRECTION) - ad.grad(total)(X - step * DIRECTION)) / (2 * step)
            close(curvature, change, 100 * tolerance, "second derivative")
        other = X + 0.01 * DIRECTION
        if "jit" in modes:
            compiled = ad.jit(ad.grad(total))
            compiled(X)
            close(compiled(other), ad.grad(total)(other), tolerance, "jit")
        if "vmap" in modes:
            close(ad.vmap(f)(np.stack([X, other])), [values, flat(theirs(other.copy()), np)], tolerance, "vmap")
