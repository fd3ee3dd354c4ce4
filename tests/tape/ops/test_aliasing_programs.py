"""Generated programs of views, scalars and updates compute what they do in NumPy, and have its gradient."""

import operator
import os
import random

import numpy as np
import pytest

import autodiff as ad

PROGRAMS = int(os.environ.get("AUTODIFF_TEST_PROGRAMS", 300))


def basic_key(rng, shape):
    items = []
    for size in shape[: rng.randint(0, len(shape))]:
        start = rng.randrange(size) if size else 0
        slices = [
            slice(None),
            slice(start, None),
            slice(start, start + 2),
            slice(None, None, -1),
            slice(start, None, 2),
        ]
        items += [None] * (rng.random() < 0.1) + [rng.choice([*slices, *[start, start - size] * (size > 0)])]
    items += [...] * (rng.random() < 0.2)
    return items[0] if len(items) == 1 else tuple(items)


def any_key(rng, shape):
    if shape and shape[-1] and rng.random() < 0.2:
        return ..., rng.sample(range(shape[-1]), min(shape[-1], 2))
    return basic_key(rng, shape)


def other_shape(rng, size):
    first = rng.choice([n for n in range(1, 13) if size % n == 0])
    return rng.choice([(-1,), (first, -1), (1, -1), (-1, first, 1)]) if size else (0,)


def expression(rng, x):
    """A function of the namespace and one value."""
    key, shape, order = any_key(rng, x.shape), other_shape(rng, x.size), rng.sample(range(x.ndim), x.ndim)
    choices = [
        *[lambda xp, x: x[key]] * 5,
        *[lambda xp, x: x.reshape(shape)] * 2,
        lambda xp, x: x,
        lambda xp, x: x.T,
        lambda xp, x: x.transpose(order),
        lambda xp, x: x.ravel(),
        lambda xp, x: x.flatten(),
        lambda xp, x: x.copy(),
        lambda xp, x: x * 0.5,
        lambda xp, x: x.sum() * 0.1,
        lambda xp, x: x.squeeze(),
        lambda xp, x: xp.flip(x),
        lambda xp, x: xp.asarray(x),
        lambda xp, x: xp.zeros_like(x),
        lambda xp, x: xp.atleast_2d(x),
        lambda xp, x: xp.expand_dims(x, 0),
        lambda xp, x: xp.ascontiguousarray(x),
    ]
    if x.ndim == 2:
        choices += [lambda xp, x: xp.diagonal(x), lambda xp, x: xp.array_split(x, 2, 1)[0], lambda xp, x: xp.rot90(x)]
    return rng.choice(choices)


def statement(rng, names):
    """A function that changes a list of named values."""
    a, b = rng.randrange(len(names)), rng.randrange(len(names))
    x, kind = names[a], rng.random()
    if kind < 0.5:
        function = expression(rng, x)
        return lambda xp, names: names.append(function(xp, names[a]))
    if kind < 0.58 and len(names) > 2:
        return lambda xp, names: names.pop(a)
    update = rng.choice([operator.iadd, operator.imul, operator.isub])
    amount = lambda names: 0.5 + names[b].sum() / (4 + 4 * names[b].size)
    if kind < 0.75 or np.isscalar(x):
        return lambda xp, names: names.__setitem__(a, update(names[a], amount(names)))
    key = any_key(rng, x.shape)
    if kind < 0.87:
        return lambda xp, names: names[a].__setitem__(key, amount(names))
    if kind < 0.9:
        return lambda xp, names: np.add.at(names[a], key, amount(names)) if x.ndim else None
    return lambda xp, names: names[a].__setitem__(key, update(names[a][key], amount(names)))


def program(seed):
    rng, statements, names = random.Random(seed), [], start(np, np.ones(12))
    while len(statements) < 4 + seed % 20:
        chosen = statement(rng, names)
        if not any(not y.flags.writeable for y in names) or runs(statements + [chosen]):
            chosen(np, names)
            statements.append(chosen)

    def run(xp, x):
        names = start(xp, x)
        for each in statements:
            each(xp, names)
        weights = [np.cos(np.arange(y.size) + index).reshape(y.shape) for index, y in enumerate(names)]
        return sum((y * w).sum() for y, w in zip(names, weights))

    return run


def start(xp, x):
    return [x, (x * x).reshape(3, 4)]


def runs(statements):
    """Whether NumPy allows them, which it does not if one writes to a read-only view."""
    names = start(np, np.ones(12))
    for index, each in enumerate(statements):
        before = [y.copy() for y in names if not y.flags.writeable and not np.isscalar(y)]
        try:
            each(np, names)
        except ValueError:
            return False
        if index == len(statements) - 1 and before and "at" in each.__code__.co_names:
            return False  # ufunc.at does not check
    return True


@pytest.mark.parametrize("mode", ["eager", "jit", "forward"])
def test_value_and_gradient_are_numpys(mode):
    x, refused = np.linspace(0.2, 1.3, 12), 0
    for seed in range(PROGRAMS):
        run = program(seed)
        slopes = np.array([run(np, x + 1e-30j * unit).imag / 1e-30 for unit in np.eye(12)])  # the complex step
        f = lambda x: run(ad, x)
        try:
            with ad.execution("numpy"):
                if mode == "forward":
                    found, expected = ad.jvp(f, (x,), (x,)), slopes @ x
                else:
                    transform = ad.value_and_grad(f)
                    found, expected = (ad.jit(transform) if mode == "jit" else transform)(x), slopes
        except ValueError as error:
            assert "memory layout" in str(error), seed
            refused += 1
            continue
        np.testing.assert_allclose(found[0].item(), run(np, x.copy()), 1e-10, 1e-10, err_msg=f"seed {seed}")
        np.testing.assert_allclose(found[1].numpy(), expected, 1e-9, 1e-9, err_msg=f"seed {seed}")
    assert refused < 0.02 * PROGRAMS
