"""Rules that are wrong only on long axes, at kinks or in a narrow range, and their right twins."""

from tests.cases.gradient_rules import F32, at, broken, correct, normal, uniform


def blocks(size, block):
    return [slice(start, start + block) for start in range(0, size, block)]


def whole_blocks_only(ad, g, x):
    size = x.shape[0]
    return (ad.where(ad.arange(size) < (size // 64 * 64 or size), g * ad.cos(x), 0.0),)


def matvec_by_blocks(accumulate):
    def backward(ad, g, a, x):
        total = ad.zeros_like(x)
        for rows in blocks(a.shape[0], 32):
            total = accumulate * total + a[rows].T @ g[rows]
        return ad.outer(g, x), total

    return backward


def pairwise(ad, x, y):
    return ad.sum(ad.exp(-((x[:, None] - y) ** 2)), axis=1)


def pairwise_backward(ad, g, x, y):
    gaps = x[:, None] - y
    terms = -2 * g[:, None] * gaps * ad.exp(-gaps * gaps)
    return ad.sum(terms[:, :256], axis=1), -ad.sum(terms, axis=0)


def moving_average(ad, x):
    state = x[0]
    for step in range(1, x.shape[0]):
        state = 0.7 * state + x[step]
    return state


def history(limit):
    def backward(ad, g, x):
        age = x.shape[0] - 1 - ad.arange(x.shape[0])
        return (ad.where(age < limit, g * 0.7 ** (age * ad.ones_like(x)), 0.0),)

    return backward


def huber(ad, x):
    return ad.where(ad.abs(x) < 2.5, x * x / 2, 2.5 * ad.abs(x) - 3.125)


def clipped_norm(limit):
    def backward(ad, g, x):
        norm = ad.sqrt(ad.sum(x * x))
        return (ad.where(norm < limit, g * x / norm, 0.0),)

    return backward


def first_largest(ad, g, x):
    return (ad.where(ad.arange(x.shape[0]) == ad.argmax(x), g, 0.0),)


# fmt: off
RULES = [
    broken("last_block_dropped", "What is left after the blocks of 64 gets nothing.",
           lambda ad, x: ad.sin(x), whole_blocks_only, normal(5), normal(65)),
    broken("blocks_not_accumulated", "Each block of 32 rows overwrites the sum.",
           lambda ad, a, x: a @ x, matvec_by_blocks(0), normal((4, 3), 3), normal((33, 3), 3)),
    broken("first_tile_only", "Only 256 columns are summed.",
           pairwise, pairwise_backward, normal(4, 4), normal(4, 257)),
    broken("history_cut_off", "Only the last 50 steps count, where the rest have 2e-8 of the effect.",
           moving_average, history(50), normal(6), normal(51)),
    broken("max_gives_all_to_each_tie", "It doubles the gradient of max(x, x).",
           lambda ad, x: ad.max(x), lambda ad, g, x: (ad.where(x == ad.max(x), g, 0.0),), normal(5), at([1.0, 1.0])),
    broken("maximum_gives_ties_nothing", "Both comparisons are strict.",
           lambda ad, x, y: ad.maximum(x, y), lambda ad, g, x, y: (ad.where(x > y, g, 0.0), ad.where(y > x, g, 0.0)),
           normal(4, 4), at([1.0], [1.0])),
    broken("leaky_relu_at_zero", "Zero at the kink, below both slopes.",
           lambda ad, x: ad.where(x > 0, x, 0.2 * x),
           lambda ad, g, x: (ad.where(x > 0, g, ad.where(x < 0, 0.2 * g, 0.0)),), normal(4), at([0.0])),
    broken("both_pieces_at_a_knot", "Both slopes are added at 1.75.",
           lambda ad, x: ad.where(x < 1.75, x, 2 * x - 1.75),
           lambda ad, g, x: (ad.where(x <= 1.75, g, 0.0) + ad.where(x >= 1.75, 2 * g, 0.0),), normal(4), at([1.75])),
    broken("huber_2_49", "The threshold is 2.49 in the rule.",
           huber, lambda ad, g, x: (g * ad.where(ad.abs(x) < 2.49, x, 2.5 * ad.sign(x)),), normal(4), at([2.495])),
    broken("clip_2_49_float32", "The threshold is 2.49 in the rule.",
           lambda ad, x: ad.clip(x, -2.5, 2.5), lambda ad, g, x: (ad.where((x > -2.5) & (x < 2.49), g, 0.0),),
           normal(4, dtype=F32), at([2.495], dtype=F32)),
    broken("narrow_piece", "The rule ignores a piece from 41 to 41.5.",
           lambda ad, x: x + ad.clip(x, 41, 41.5), lambda ad, g, x: (g,), normal(4), at([41.2])),
    broken("narrow_bump", "The rule ignores a bump whose edges are those of a square.",
           lambda ad, x: x + ad.clip(0.1 - 1000 * (x - 6.3) ** 2, 0, 1), lambda ad, g, x: (g,), normal(4), at([6.305])),
    broken("norm_threshold", "The norm is capped at 0.05, and at 0.0499 in the rule.",
           lambda ad, x: ad.clip(ad.sqrt(ad.sum(x * x)), 0, 0.05), clipped_norm(0.0499),
           normal(4, scale=0.01), at([0.04995])),
    broken("residual_threshold", "The threshold on a difference is 2.49 in the rule.",
           lambda ad, x, y: ad.mean(huber(ad, x - y.reshape(x.shape))),
           lambda ad, g, x, y: tuple(s * g * ad.where(ad.abs(x - y) < 2.49, x - y, 2.5 * ad.sign(x - y)) / x.shape[0]
                                     for s in (1, -1)),
           normal(4, 4), at([3.495], [1.0])),

    correct("blocks_accumulated", "Blocks of 32 rows.", lambda ad, a, x: a @ x, matvec_by_blocks(1), normal((4, 3), 3)),
    correct("whole_history", "The first steps have almost no effect.", moving_average, history(10**6), normal(6)),
    correct("max_gives_all_to_the_first", "One choice at a tie.", lambda ad, x: ad.max(x), first_largest, normal(5)),
    correct("difference_of_maxima", "Neither convex nor concave at ties.",
            lambda ad, x, y: ad.max(x) - ad.max(y),
            lambda ad, g, x, y: (*first_largest(ad, g, x), ad.where(y == ad.max(y), -g, 0.0) / ad.sum(y == ad.max(y))),
            normal(3, 4)),
    correct("second_largest", "Among many ties, no one element has a slope.",
            lambda ad, x: ad.sort(x)[-2],
            lambda ad, g, x: (ad.where(ad.arange(x.shape[0]) == ad.argsort(x)[-2], g, 0.0),), normal(6)),
    correct("huber", "Two smooth joins.", huber, lambda ad, g, x: (g * ad.clip(x, -2.5, 2.5),), normal(4)),
    correct("threshold_spelled_twice_float32", "The two thresholds differ by rounding.",
            lambda ad, x: ad.clip(x * 10 - 0.3, 0, 0.7),
            lambda ad, g, x: (ad.where((x > 0.03) & (x < 0.1), 10 * g, 0.0),),
            normal(4, dtype=F32)),
    correct("threshold_spelled_twice", "The two thresholds differ by rounding.",
            lambda ad, x: ad.clip(x * 10 - 0.3, 0, 0.7),
            lambda ad, g, x: (ad.where((x > 0.03) & (x < 0.1), 10 * g, 0.0),),
            normal(4)),
    correct("hard_shrink", "Jumps at the thresholds.",
            lambda ad, x: ad.where(ad.abs(x) > 0.3, x, 0.0), lambda ad, g, x: (ad.where(ad.abs(x) > 0.3, g, 0.0),),
            uniform(4, -1, 1)),
]
# fmt: on
