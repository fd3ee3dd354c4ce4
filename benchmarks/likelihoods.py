"""Time the value and gradient of likelihoods from `stats` on 2,000 points, beside HIPS autograd.

Install the peer with `pip install autograd`. If it is missing, it is left out. Times are the process's CPU time.
"""

import importlib
import importlib.util
import time

import numpy as np

import autodiff as ad

rng = np.random.default_rng(0)
X, Y, POSITIVE, COUNTS = rng.normal(size=2000), rng.normal(size=2000), rng.gamma(2.0, size=2000), rng.poisson(3, 2000)
START = np.array([0.3, 0.8, 1.2, 4.0])
LIKELIHOODS = {
    "normal regression": lambda np, stats, p: np.sum(stats.norm.logpdf(Y, p[0] + p[1] * X, p[2])),
    "Student regression": lambda np, stats, p: np.sum(stats.t.logpdf(Y, p[3], p[0] + p[1] * X, p[2])),
    "gamma": lambda np, stats, p: np.sum(stats.gamma.logpdf(POSITIVE, p[3])),
    "Poisson regression": lambda np, stats, p: np.sum(stats.poisson.logpmf(COUNTS, np.exp(p[0] + p[1] * X))),
}


def contenders(likelihood):
    def in_package(package):
        modules = [importlib.import_module(f"{package}.{name}") for name in ("numpy", "scipy.stats")]
        return lambda p: likelihood(*modules, p)

    found = {"autodiff": ad.value_and_grad(in_package("autodiff"))}
    found["autodiff jit"] = ad.jit(found["autodiff"])
    if importlib.util.find_spec("autograd"):
        found["autograd"] = importlib.import_module("autograd").value_and_grad(in_package("autograd"))
    return found


def microseconds(function, calls=200, rounds=5):
    """The best of several rounds."""
    times = []
    for _ in range(rounds):
        start = time.process_time()
        for _ in range(calls):
            np.asarray(function(START)[1])
        times.append(time.process_time() - start)
    return min(times) / calls * 1e6


def main():
    for name, likelihood in LIKELIHOODS.items():
        functions = contenders(likelihood)
        for function in functions.values():
            np.testing.assert_allclose(function(START)[1], functions["autodiff"](START)[1], rtol=1e-9)
        print(f"{name:20}", *[f"{who}: {microseconds(function):5.0f} us  " for who, function in functions.items()])


if __name__ == "__main__":
    main()
