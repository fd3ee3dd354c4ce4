"""Time the layers, reductions, samplers and optimiser steps of models beside PyTorch eager, small and large.

    python -m benchmarks.models [--cpu-time] [NAME ...]

A differentiable case is timed forward and backward, in float32. Each figure is PyTorch's best time over ours.
"""

import argparse
import statistics
import time

import numpy as np
import torch
import torch.nn.functional as F

import autodiff as ad
from autodiff import nn
from benchmarks.timing import best_time

SECONDS = 0.08  # for the timing of each contender
PATIENCE, SETTLED = 0.6, 1100  # the most seconds and calls for which eager code is warmed up
rng = np.random.default_rng(0)
draws = ad.random.default_rng(0)
CASES = {}


def normal(*shape):
    return rng.normal(size=shape).astype("float32")


def case(small, large):
    """A case takes a size, and gives our function, PyTorch's, and their arguments. Floats get gradients."""
    return lambda make: CASES.setdefault(make.__name__, (make, small, large))


class Image(np.ndarray):
    """Marks an argument that PyTorch gets with channels first."""


def image(batch, side, channels):
    return normal(batch, side, side, channels).view(Image)


IMAGES = (2, 8, 8), (16, 32, 64)
ROWS = (16, 32), (2048, 512)
EDGES = (100, 20, 8), (100_000, 10_000, 32)


@case((2, 4, 8), (16, 16, 64))
def conv_transpose(batch, side, c):
    theirs = lambda x, w: F.conv_transpose2d(x, w.permute(3, 2, 0, 1), stride=2, padding=1)
    return lambda x, w: nn.conv_transpose(x, w, 2), theirs, image(batch, side, c), normal(4, 4, c // 2, c)


@case(*ROWS)
def rms_norm(rows, width):
    return nn.rms_norm, lambda x, s: F.rms_norm(x, (width,), s, 1e-6), normal(rows, width), normal(width)


@case(*IMAGES)
def group_norm(batch, side, c):
    theirs = lambda x, *affine: F.group_norm(x, 4, *affine)
    return lambda *a: nn.group_norm(*a, 4), theirs, image(batch, side, c), normal(c), normal(c)


@case(*IMAGES)
def batch_norm(batch, side, c):
    ours, theirs = [ad.Variable(np.ones(c), "float32", trainable=False) for _ in "mv"], (torch.ones(c), torch.ones(c))
    functions = lambda *a: nn.batch_norm(*a, *ours, True), lambda x, *affine: F.batch_norm(x, *theirs, *affine, True)
    return *functions, image(batch, side, c), normal(c), normal(c)


@case((2, 8, 8), (8, 32, 32))
def resize(batch, side, c):
    theirs = lambda x: F.interpolate(x, 2 * side, mode="bilinear")
    return lambda x: nn.resize(x, 2 * side), theirs, image(batch, side, c)


@case((2, 8, 8), (8, 64, 16))
def grid_sample(batch, side, c):
    theirs = lambda x, grid: F.grid_sample(x, grid, align_corners=False)
    return nn.grid_sample, theirs, image(batch, side, c), normal(batch, side, side, 2) / 2


@case(*IMAGES)
def max_pool(*shape):
    return lambda x: nn.max_pool(x, 3, 2, 1, 2, True), lambda x: F.max_pool2d(x, 3, 2, 1, 2, True), image(*shape)


@case(*ROWS)
def one_hot(rows, classes):
    return lambda y: nn.one_hot(y, classes), lambda y: F.one_hot(y, classes).float(), rng.integers(classes, size=rows)


@case(*ROWS)
def cross_entropy(rows, classes):
    weights, options = np.abs(normal(classes)), {"ignore_index": 0, "label_smoothing": 0.1, "reduction": "mean"}
    mine, theirs = ad.asarray(weights), torch.tensor(weights)
    ours = lambda x, y: nn.sparse_softmax_cross_entropy(x, y, mine, **options)
    arguments = normal(rows, classes), rng.integers(classes, size=rows)
    return ours, lambda x, y: F.cross_entropy(x, y, theirs, **options), *arguments


@case((2, 4, 2, 16, 16), (4, 8, 2, 256, 64))
def attention(batch, heads, shared, length, width):
    theirs = lambda *a: F.scaled_dot_product_attention(*a, is_causal=True, enable_gqa=True)
    arguments = [normal(batch, count, length, width) for count in (heads, shared, shared)]
    return lambda *a: nn.attention(*a, causal=True), theirs, *arguments


@case((1536,), (4096,))
def long_attention(length):
    theirs = lambda *a: F.scaled_dot_product_attention(*a, is_causal=True)
    return lambda *a: nn.attention(*a, causal=True), theirs, *[normal(1, 1, length, 64) for _ in "qkv"]


def _segments(ours, reduce, edges, nodes, width):
    def theirs(x, ids):
        if reduce == "sum":
            return x.new_zeros(nodes, width).index_add(0, ids, x)
        return x.new_zeros(nodes, width).scatter_reduce(0, ids[:, None].expand_as(x), x, reduce, include_self=False)

    return lambda x, ids: ours(x, ids, nodes), theirs, normal(edges, width), rng.integers(nodes, size=edges)


@case(*EDGES)
def segment_sum(*sizes):
    return _segments(ad.segment_sum, "sum", *sizes)


@case(*EDGES)
def segment_max(*sizes):
    return _segments(ad.segment_max, "amax", *sizes)


@case(*EDGES)
def segment_mean(*sizes):
    return _segments(ad.segment_mean, "mean", *sizes)


@case((16, 32), (128, 8192))
def top_k(*shape):
    return lambda x: ad.top_k(x, 8)[0], lambda x: x.topk(8)[0], normal(*shape)


@case((16, 8), (1024, 256))
def associative_scan(length, width):
    def theirs(a, b):
        for shift in 2 ** np.arange((length - 1).bit_length()):  # PyTorch's own needs torch.compile
            b = torch.cat([b[:shift], b[:-shift] * a[shift:] + b[shift:]])
            a = torch.cat([a[:shift], a[:-shift] * a[shift:]])
        return b

    ours = lambda a, b: ad.associative_scan(lambda p, q: (p[0] * q[0], p[1] * q[0] + q[1]), (a, b))[1]
    return ours, theirs, 1 + normal(length, width) / 100, normal(length, width)


COUNTS = (64,), (100_000,)


def _shapes(*shape):
    return rng.uniform(0.5, 5, shape).astype("float32")


@case(*COUNTS)
def gamma(count):
    return draws.gamma, lambda a: torch.distributions.Gamma(a, 1.0).rsample(), _shapes(count)


@case(*COUNTS)
def beta(count):
    return draws.beta, lambda a, b: torch.distributions.Beta(a, b).rsample(), _shapes(count), _shapes(count)


@case(*COUNTS)
def dirichlet(count):
    return draws.dirichlet, lambda a: torch.distributions.Dirichlet(a).rsample(), _shapes(count // 8, 8)


@case(*COUNTS)
def standard_t(count):
    return draws.standard_t, lambda df: torch.distributions.StudentT(df).rsample(), 2 * _shapes(count)


@case(*COUNTS)
def poisson(count):
    return draws.poisson, torch.poisson, _shapes(count) * 5


@case(*COUNTS)
def binomial(count):
    n = torch.full((count,), 50.0)
    return lambda p: draws.binomial(50, p), lambda p: torch.binomial(n, p), _shapes(count) / 6


@case(*ROWS)
def categorical(*shape):
    return draws.categorical, lambda x: torch.distributions.Categorical(logits=x).sample(), normal(*shape)


def _is_float(x):
    return x.dtype.kind == "f"


def contenders(ours, theirs, *arrays):
    """Our function, which `jit` can wrap, and its arguments; and PyTorch's call."""
    mine = [ad.asarray(np.asarray(x)) for x in arrays]
    others = [torch.tensor(np.moveaxis(x, -1, 1).copy() if isinstance(x, Image) else x) for x in arrays]
    result, count = ours(*mine), sum(map(_is_float, arrays))
    if not count or not _is_float(result):
        return lambda *a: [ours(*a)], mine, lambda: theirs(*others)
    sources = [x.requires_grad_() for x in others[:count]]
    cotangent = torch.randn_like(theirs(*others))

    def both(weights, *arguments):
        with ad.GradientTape() as tape:
            tape.watch(arguments[:count])
            y = ours(*arguments)
        return [y, *tape.gradient(y, arguments[:count], weights)]

    arguments = [ad.asarray(normal(*result.shape)), *mine]
    return both, arguments, lambda: torch.autograd.grad(theirs(*others), sources, cotangent)


def clipped_adamw(layers, width):
    arrays = [normal(*shape) for _ in range(layers) for shape in [(width, width), (width,)]]
    variables, parameters = list(map(ad.Variable, arrays)), [torch.tensor(x, requires_grad=True) for x in arrays]
    mine, theirs = ad.optim.AdamW(variables, ad.optim.CosineDecay(1e-3, 10**6)), torch.optim.AdamW(parameters)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(theirs, 10**6)
    for x in parameters:
        x.grad = torch.randn_like(x)

    def ours(*gradients):
        mine.step(ad.optim.clip_by_global_norm(list(gradients), 1.0))
        return variables[:1]

    def step():
        torch.nn.utils.clip_grad_norm_(parameters, 1.0)
        theirs.step()
        schedule.step()

    return ours, list(map(ad.asarray, arrays)), step


def seconds(call, clock, patience=0.0):
    """The best time of a call, after waiting for it to leave NumPy. Eager code takes up to 1,000 calls to do so."""
    start = clock()
    for _ in range(SETTLED):
        before = ad.counters().numpy_runs
        call()
        if ad.counters().numpy_runs == before or clock() - start > patience:
            break
    return best_time(call, SECONDS, clock)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*")
    parser.add_argument("--cpu-time", action="store_true", help="for a busy machine: one thread, and the CPU's clock")
    options = parser.parse_args()
    clock = time.process_time if options.cpu_time else time.perf_counter
    if options.cpu_time:
        torch.set_num_threads(1)
    makers = {
        name: (lambda *size, make=make: contenders(*make(*size)), *sizes) for name, (make, *sizes) in CASES.items()
    }
    makers["clipped_adamw"] = clipped_adamw, (3, 16), (6, 512)
    print("| Case | Size | PyTorch | Eager | `jit` |\n|---|---|---|---|---|")
    rows = []
    for name in options.names or makers:
        make, *sizes = makers[name]
        for label, size in zip(("small", "large"), sizes):
            ours, arguments, theirs = make(*size)
            baseline = seconds(theirs, clock)
            calls = [lambda f=f: [y.block_until_ready() for y in f(*arguments)] for f in (ours, ad.jit(ours))]
            rows.append([baseline / seconds(call, clock, patience) for call, patience in zip(calls, (PATIENCE, 0))])
            print(
                f"| {name} | {label} | {baseline * 1e3:.3g} ms | {rows[-1][0]:.2f}x | {rows[-1][1]:.2f}x |", flush=True
            )
    print("| geometric mean | | |", *[f"{statistics.geometric_mean(column):.2f}x |" for column in zip(*rows)])


if __name__ == "__main__":
    main()
