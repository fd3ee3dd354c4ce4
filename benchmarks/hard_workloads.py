"""Workloads at the edges of the design: loops that are hard to roll, large factorizations, and shapes seen once."""

import numpy as np

from benchmarks.workloads import Workload, dense, normal, rng


def lstm(ad, scale=1):
    """Gates cut from one product, and a loss over every step's state."""
    size = 48

    def loss(params, xs, h):
        w, b = params
        cell, states = h, []
        for t in range(xs.shape[0]):
            z = ad.concat([xs[t], h], axis=1) @ w + b
            enter, keep, new, leave = (z[:, k * size : (k + 1) * size] for k in range(4))
            cell = ad.nn.sigmoid(keep) * cell + ad.nn.sigmoid(enter) * ad.tanh(new)
            states.append(h := ad.nn.sigmoid(leave) * ad.tanh(cell))
        return ad.mean(ad.stack(states) ** 2)

    return Workload(loss, dense(24 + size, 4 * size), [(normal(24, 8 * scale, 24), normal(8 * scale, size))])


def hmm(ad, scale=1):
    """The forward algorithm, indexed by Python integers that differ from call to call."""

    def loss(params, symbols):
        moves, emissions = ad.nn.log_softmax(params[0], axis=1), ad.nn.log_softmax(params[1], axis=0)
        scores = emissions[symbols[0]]
        for symbol in symbols[1:]:
            scores = ad.special.logsumexp(scores[:, None] + moves, axis=0) + emissions[symbol]
        return -ad.special.logsumexp(scores, axis=0)

    batches = [(rng.integers(20, size=50 * scale).tolist(),) for _ in range(32)]
    return Workload(loss, [normal(8, 8), normal(20, 8)], batches)


def wave(ad, scale=1):
    """Leapfrog steps on a ring, each of which looks two steps back."""

    def loss(params):
        u, speed = params
        old = u
        for _ in range(60):
            u, old = 2 * u - old + 0.1 * speed * speed * (ad.roll(u, 1, 0) + ad.roll(u, -1, 0) - 2 * u), u
        return ad.sum(u**2)

    return Workload(loss, [normal(512 * scale, dtype="float64"), normal(512 * scale, std=0.3, dtype="float64")])


def factored(ad, scale=1):
    """A Cholesky factor and a solve, which are nearly all LAPACK."""

    def loss(params, distances, y, eye):
        kernel = ad.exp(params[0] - distances * ad.exp(params[1])) + 0.1 * eye
        return ad.sum(ad.log(ad.diagonal(ad.linalg.cholesky(kernel)))) + 0.5 * y @ ad.linalg.solve(kernel, y)

    x = rng.uniform(size=round(250 * scale**0.5))
    data = ((x[:, None] - x) ** 2, normal(len(x), dtype="float64"), np.eye(len(x)))
    return Workload(loss, [np.array(0.1), np.array(0.2)], [data])


def resized(ad, scale=1):
    """A tiny network whose batch has a new size on each of 3,000 calls."""

    def loss(params, x):
        w1, b1, w2, b2 = params
        return ad.mean(ad.tanh(ad.tanh(x @ w1 + b1) @ w2 + b2) ** 2)

    rows = normal(3005 * scale, 16)
    return Workload(loss, dense(16, 32) + dense(32, 4), [(rows[: (5 + n) * scale],) for n in rng.permutation(3000)])


GROUPS = {"hard": [lstm, hmm, wave, factored, resized]}
