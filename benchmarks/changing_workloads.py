"""Workloads whose shapes change at every call, in each of the ways that they do in practice."""

import numpy as np

from benchmarks.workloads import Workload, dense, normal, rng


def filtered(ad, scale=1):
    """A boolean index, whose result's size depends on the data."""

    def loss(params, x, y):
        w1, b1, w2, b2 = params
        known = y > -0.5
        return ad.mean((ad.sum(ad.tanh(x[known] @ w1 + b1) @ w2 + b2, axis=1) - y[known]) ** 2)

    x = normal(4096 * scale, 16)
    return Workload(loss, dense(16, 32) + dense(32, 2), [(x, normal(len(x)) + shift) for shift in normal(400)])


def chamfer(ad, scale=1):
    """The distance between two clouds of points."""

    def loss(params, a, b):
        w, shift = params
        distances = ad.sum(((a @ w + shift)[:, None] - b) ** 2, axis=2)
        return ad.mean(ad.min(distances, axis=0)) + ad.mean(ad.min(distances, axis=1))

    sizes = rng.integers(30, 200, size=(1000, 2)) * scale
    return Workload(loss, dense(3, 3), [(normal(n, 3), normal(m, 3)) for n, m in sizes])


def ragged(ad, scale=1):
    """A loop over the sentences of a batch, whose number and lengths change."""

    def loss(params, *sentences):
        table, query, w, b = params
        pooled = []
        for words in sentences:
            vectors = table[words]
            pooled.append(ad.nn.softmax(vectors @ query, axis=0) @ vectors)
        return ad.mean(ad.tanh(ad.stack(pooled) @ w + b) ** 2)

    lengths = [rng.integers(1, 300, size=count * scale) for count in rng.integers(4, 12, size=1000)]
    batches = [tuple(rng.integers(500, size=n) for n in batch) for batch in lengths]
    return Workload(loss, [normal(500, 32), normal(32, std=0.2), *dense(32, 8)], batches)


def recurrent(ad, scale=1):
    """A recurrent network, on batches whose size and number of steps change."""

    def loss(params, xs):
        wx, b, wh = params
        inputs = xs @ wx + b
        h = ad.tanh(inputs[0])
        for t in range(1, len(xs)):
            h = ad.tanh(inputs[t] + h @ wh)
        return ad.mean(h * h)

    batches = [(normal(steps, size * scale, 16),) for steps, size in rng.integers([5, 2], [40, 64], size=(1000, 2))]
    return Workload(loss, [*dense(16, 32), normal(32, 32, std=0.15)], batches)


def images(ad, scale=1):
    """Convolutions of pictures of any size."""

    def loss(params, x):
        k1, k2 = params
        x = ad.nn.max_pool(ad.nn.relu(ad.nn.conv(x, k1)), 2)
        return ad.mean(ad.nn.conv(x, k2) ** 2)

    batches = [(normal(scale, height, width, 3),) for height, width in rng.integers(16, 80, size=(1000, 2))]
    return Workload(loss, [normal(3, 3, 3, 8, std=0.2), normal(3, 3, 8, 8, std=0.1)], batches)


def surrogate(ad, scale=1):
    """A Gaussian process on a varying number of points, as in Bayesian optimisation."""

    def loss(params, x, y, eye):
        kernel = ad.exp(params[0] - (x[:, None] - x) ** 2 * ad.exp(params[1])) + 0.1 * eye
        return 0.5 * (ad.linalg.slogdet(kernel)[1] + y @ ad.linalg.solve(kernel, y))

    sizes = rng.integers(5, 120, size=500) * scale
    batches = [(rng.uniform(size=n), normal(n, dtype="float64"), np.eye(n)) for n in sizes]
    return Workload(loss, [np.array(0.1), np.array(0.2)], batches)


def tokens(ad, scale=1):
    """A wide network on a varying number of tokens, whose arrays take megabytes."""

    def loss(params, x, labels):
        w1, b1, w2, b2 = params
        return ad.mean(ad.nn.sparse_softmax_cross_entropy(ad.nn.gelu(x @ w1 + b1) @ w2 + b2, labels))

    rows, labels = normal(2500 * scale, 64), rng.integers(100, size=2500 * scale)
    batches = [(rows[:n], labels[:n]) for n in (500 + rng.permutation(2000)[:500]) * scale]
    return Workload(loss, dense(64, 256) + dense(256, 100), batches)


GROUPS = {"changing": [filtered, chamfer, ragged, recurrent, images, surrogate, tokens]}
