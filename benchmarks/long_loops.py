"""Time and peak memory of the gradient of a long simulation: `python -m benchmarks.long_loops [steps [size]]`."""

import resource
import sys
import time

import numpy as np

import autodiff as ad


def step(x: ad.Tensor, rate: ad.Tensor) -> ad.Tensor:
    return x + rate * x * (1 - x)


def main(steps: int = 200_000, size: int = 10_000) -> None:
    loops = {
        "scan": lambda x, rate: ad.scan(lambda x, _: (step(x, rate), None), x, length=steps)[0],
        "while_loop": lambda x, rate: ad.while_loop(
            lambda s: s[0] < steps, lambda s: (s[0] + 1, step(s[1], rate)), (0, x)
        )[1],
    }
    x = np.linspace(0.1, 0.9, size)
    grown = np.e / (1 + x * (np.e - 1)) ** 2  # the logistic equation's own derivative, which Euler's steps approach
    print(f"{steps} steps of {size} elements. Storing every step would take {steps * x.nbytes / 1e9:.1f} GB.")
    for name, loop in loops.items():
        start = time.perf_counter()
        gradient = ad.jit(ad.grad(lambda x, rate: ad.sum(loop(x, rate))))(x, 1 / steps).numpy()
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (1e6 if sys.platform == "darwin" else 1e3)
        error = np.abs(gradient - grown).max()
        print(f"{name:12}{time.perf_counter() - start:6.1f} s, peak so far {peak:.0f} MB, error {error:.1e}")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
