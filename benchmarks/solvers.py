"""Gradients through SciPy's solvers: `python -m benchmarks.solvers`.

The ODEs are timed beside diffrax if that is installed, and the sparse solve beside its adjoint written by hand.
"""

import importlib.util
import time

import numpy as np
import scipy.sparse
import scipy.sparse.linalg

import autodiff as ad
from autodiff.scipy import integrate, sparse
from autodiff.scipy.sparse.linalg import spsolve


def lotka_volterra(t, y, p):
    return [p[0] * y[0] - p[1] * y[0] * y[1], p[3] * y[0] * y[1] - p[2] * y[1]]


def robertson(t, y, k):
    slow, fast, medium = k[0] * y[0], k[1] * y[1] ** 2, k[2] * y[1] * y[2]
    return [medium - slow, slow - medium - fast, fast]


# The equation, its parameters, the start, the times, SciPy's method and diffrax's.
ODES = {
    "Lotka-Volterra": (lotka_volterra, [1.5, 1, 3, 1], [1.0, 1], np.linspace(0, 10, 21), "RK45", "Dopri5"),
    "Robertson, Radau": (robertson, [0.04, 3e7, 1e4], [1.0, 0, 0], np.geomspace(1e-2, 1e4, 7), "Radau", "Kvaerno5"),
    "Robertson, BDF": (robertson, [0.04, 3e7, 1e4], [1.0, 0, 0], np.geomspace(1e-2, 1e4, 7), "BDF", None),
    "Robertson, LSODA": (robertson, [0.04, 3e7, 1e4], [1.0, 0, 0], np.geomspace(1e-2, 1e4, 7), "LSODA", None),
}
TOLERANCES = {"rtol": 1e-8, "atol": 1e-10}


def timed(f, *inputs, clock=time.perf_counter):
    """The first result, the time that it took, and the best time of the later calls. Each gets its own input."""
    times, results = [], []
    for x in inputs:
        start = clock()
        results.append(np.asarray(f(x)))
        times.append(clock() - start)
    return results[0], times[0], min(times[1:])


def nearby(x, count):
    return [np.multiply(x, 1 + 1e-4 * k) for k in range(count)]


def by_diffrax(slope, y0, times, method):
    import diffrax
    import jax
    import jax.numpy as jnp

    def loss(p):
        term, control = diffrax.ODETerm(lambda *given: jnp.stack(slope(*given))), diffrax.PIDController(**TOLERANCES)
        solver, saved = getattr(diffrax, method)(), diffrax.SaveAt(ts=times)
        found = diffrax.diffeqsolve(
            term, solver, 0, times[-1], None, jnp.array(y0), p, saveat=saved, stepsize_controller=control
        )
        return jnp.sum(found.ys**2)

    jax.config.update("jax_enable_x64", True)
    return jax.jit(jax.grad(loss))


def odes(clock):
    print(f"{'gradient of':18}{'first, no jit':>15}{'first, jit':>12}{'jit':>10}{'diffrax':>10}")
    for name, (slope, p, y0, times, method, peer) in ODES.items():

        def loss(p):
            return ad.sum(integrate.solve_ivp(slope, (0, times[-1]), y0, method, times, args=(p,), **TOLERANCES).y ** 2)

        expected, eager, _ = timed(ad.grad(loss), *nearby(p, 2), clock=clock)
        gradient, first, best = timed(ad.jit(ad.grad(loss)), *nearby(p, 8), clock=clock)
        np.testing.assert_allclose(gradient, expected, rtol=1e-5)
        row = f"{name:18}{eager:13.2f} s{first:10.2f} s{1e3 * best:7.1f} ms"
        if peer and importlib.util.find_spec("diffrax"):
            theirs, _, best = timed(by_diffrax(slope, y0, times, peer), *nearby(p, 8), clock=clock)
            np.testing.assert_allclose(gradient, theirs, rtol=1e-3)
            row += f"{1e3 * best:7.1f} ms"
        print(row)


def poisson(clock, side=150):
    """A membrane on springs, by the stiffness of each spring."""
    line = scipy.sparse.diags([-1.0, 2.0, -1.0], [-1, 0, 1], (side, side))
    laplacian, load = scipy.sparse.kronsum(line, line, "csc"), np.ones(side**2)

    def by_hand(k):
        factors = scipy.sparse.linalg.splu((laplacian + scipy.sparse.diags(k)).tocsc())
        u = factors.solve(load)
        return -factors.solve(2 * u, "T") * u

    ours = ad.grad(lambda k: ad.sum(spsolve(laplacian + sparse.diags(k), load) ** 2))
    stiffnesses = nearby(np.linspace(0.1, 1, side**2), 24)  # all different, so that no factors are remembered
    expected, _, peer = timed(by_hand, *stiffnesses[:12], clock=clock)
    gradient, _, eager = timed(ours, *stiffnesses[:12], clock=clock)
    jitted = timed(ad.jit(ours), *stiffnesses[12:], clock=clock)[2]
    np.testing.assert_allclose(gradient, expected, rtol=1e-8)
    print(f"\nspsolve, {side**2:,} unknowns: by hand {1e3 * peer:.0f} ms")
    print(f"ours {1e3 * eager:.0f} ms ({peer / eager:.2f}x), under jit {1e3 * jitted:.0f} ms ({peer / jitted:.2f}x)")


def main(clock=time.perf_counter):
    odes(clock)
    poisson(clock)


if __name__ == "__main__":
    main()
