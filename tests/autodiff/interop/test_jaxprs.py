"""The checker runs JAX's functions as our ops. JAX itself gives the answers here."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.scipy import special

import autodiff as ad
from autodiff.interop.jaxprs import record_jaxpr
from autodiff.testing import check_gradient

A = np.random.default_rng(0).uniform(0.2, 0.9, (3, 4)) * [1, -1, 1, 1]
INDICES = np.array([2, 0, 2, 7, -1])


def elementwise(a):
    p = abs(a)
    smooth = [jnp.tan, jnp.arctanh, jnp.cbrt, jnp.exp2, jnp.sinc, jax.nn.gelu, jax.nn.softplus, special.i0e, special.i1]
    return [
        *[f(a) for f in (*smooth, special.erfinv, special.digamma, jax.nn.sigmoid, jnp.tanh, jax.nn.hard_tanh)],
        *[p**a, lax.rsqrt(p), a**-3, jnp.arctan2(a, p), a % 0.3, lax.round(jnp.round(a * 5) / 2) * a],
        *[special.polygamma(2, p), lax.clamp(0.3, a, 0.6), abs((a + 1j) ** 2), a[:, 0] * (jnp.arange(-4, -1) // 3)],
    ]


def movement(a):
    return [
        *[a[::-1, 1::2], a.T.reshape(2, 6), jnp.tile(a, 2), jnp.stack([a, a], 1), *jnp.split(a, [1], 1), *a],
        *[lax.pad(a, 1.0, [(1, -1, 1), (-1, 2, 0)]), lax.dynamic_slice(a, (5, 1), (2, 2))],
        *[lax.dynamic_update_slice(a, a[:2, :2], (2, 1)), a[INDICES], a.at[:, INDICES].get(mode="fill", fill_value=3)],
        *[
            a.at[INDICES, 1:].add(a[0, 1:]),
            a.at[INDICES[1:4], 0].set(a[:, 1]),
            jnp.sort(a),
            jnp.sort(a, 0),
            jnp.diag(a),
        ],
        *[lax.top_k(a, 2)[0], jnp.take_along_axis(a, a.argmax(1, keepdims=True), 1)],
    ]


def sums(a):
    square = a[:, :3]
    running = [f(a, 1, reverse) for f in (lax.cumsum, lax.cumprod, lax.cummax, lax.cumlogsumexp) for reverse in (0, 1)]
    return [
        *[*running, a.prod(0), a.min(), jnp.einsum("ij,ik->kij", a, a), a @ a[0], jnp.linalg.solve(square, a)],
        *[jnp.linalg.cholesky(a @ a.T), jnp.linalg.slogdet(square)[1]],
    ]


def control(a):
    steps = lax.while_loop(lambda n: n * n < 10, lambda n: n + 1, 0)
    return [
        *lax.scan(lambda c, row: (jnp.sin(c) * row + a[0], c), a[1], a, reverse=True),
        lax.switch(steps - 3, [jnp.sin, jnp.cos, jnp.exp], a),
        jax.checkpoint(jnp.sin)(a),
    ]


@pytest.mark.parametrize("f", [elementwise, movement, sums, control])
def test_jaxpr_of_a_function_and_its_gradient_gives_jaxs_values(f):
    def with_gradient(a):
        results, pullback = jax.vjp(f, a)
        return [*results, *pullback(results)]

    with jax.enable_x64(True), ad.execution("numpy"):
        ours, theirs = record_jaxpr(jax.make_jaxpr(with_gradient)(A), A), jax.jit(with_gradient)(A)
        for a, b in zip(ours, theirs, strict=True):
            np.testing.assert_allclose(a.numpy(), np.asarray(b), rtol=1e-9, atol=1e-12, strict=True)


def test_search_compiles_nothing_and_an_unknown_primitive_is_compiled():
    compiled = []

    def listener(event, seconds, **details):
        compiled.extend([event] * event.endswith("backend_compile_duration"))

    jax.monitoring.register_event_duration_secs_listener(listener)
    try:
        assert check_gradient(ad.from_jax(lambda x: jax.nn.softmax(x) @ x), A[0], order=1).cases > 50
        assert not compiled
        check_gradient(ad.from_jax(lambda x: abs(jnp.fft.fft(x))), A[0], order=1, search=False, forward=False)
        assert compiled
    finally:
        jax.monitoring.unregister_event_duration_listener(listener)
