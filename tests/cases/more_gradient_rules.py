"""More rules of the kinds in `gradient_rules`. Each `forward` also works as a kernel, with NumPy in place of `ad`."""

import numpy as np

from tests.cases.gradient_rules import C128, F32, at, broken, correct, logsumexp, normal, sigmoid, uniform


def softmax(ad, x):
    e = ad.exp(x - ad.max(x, axis=-1, keepdims=True))
    return e / ad.sum(e, axis=-1, keepdims=True)


def norm(ad, x):
    return ad.sqrt(ad.sum(x * x))


def with_indices(*indices):
    return lambda: (*normal(4)(), np.array(indices))


def standardized(ad, x):
    return (x - ad.mean(x)) / ad.sqrt(ad.mean((x - ad.mean(x)) ** 2) + 1e-5)


def standardized_backward(ad, g, x):
    y = standardized(ad, x)
    return ((g - ad.mean(g) - y * ad.mean(g * y)) / ad.sqrt(ad.mean((x - ad.mean(x)) ** 2) + 1e-5),)


def gelu_backward(ad, g, x):
    u = 1.6 * (x + 0.044715 * x**3)
    return (g * sigmoid(ad, u) * (1 + x * sigmoid(ad, -u) * 1.6 * (1 + 3 * 0.044715 * x**2)),)


# fmt: off
RULES = [
    broken("atan_coefficient", "Off by at most 1e-5.",
           lambda ad, x: ad.atan(x), lambda ad, g, x: (g / (1 + 1.00001 * x * x),), normal(5)),
    broken("tanh_scale_float32", "0.1% off.",
           lambda ad, x: ad.tanh(x), lambda ad, g, x: (1.001 * g / ad.cosh(ad.clip(x, -40, 40)) ** 2,),
           normal(5, dtype=F32)),
    broken("divide_second_sign", "Only the second input is wrong.",
           lambda ad, x, y: x / y, lambda ad, g, x, y: (g / y, g * x / y / y), normal(3, 3)),
    broken("small_second_input", "The wrong input has 1e-9 of the effect.",
           lambda ad, x, y: ad.sum(x) + 1e-9 * ad.sum(y * y),
           lambda ad, g, x, y: (g * ad.ones_like(x), 1e-9 * g * y), normal(3, 3)),
    broken("softmax_sums_everything", "Right for one row.",
           softmax, lambda ad, g, x: (softmax(ad, x) * (g - ad.sum(g * softmax(ad, x))),), normal((1, 4))),
    broken("matmul_square", "The transposes are missing, at identity matrices.",
           lambda ad, a, b: a @ b, lambda ad, g, a, b: (g @ b, a @ g), lambda: (np.eye(3), np.eye(3))),
    broken("transpose_reshaped", "A reshape in place of a transpose, which one row hides.",
           lambda ad, x: x.T, lambda ad, g, x: (ad.reshape(g, x.shape),), normal((1, 5))),
    broken("roll_direction", "Two elements hide the direction.",
           lambda ad, x: ad.roll(x, 1), lambda ad, g, x: (ad.roll(g, 1),), normal(2)),
    broken("mean_fixed_size", "The size is written in.",
           lambda ad, x: ad.mean(x), lambda ad, g, x: (g * ad.ones_like(x) / 8,), normal(8)),
    broken("row_scale_not_summed", "Broadcasting is not undone.",
           lambda ad, x, y: ad.sum(x * y), lambda ad, g, x, y: (g * y, g * x), normal(4, 4)),
    broken("absolute_upstream", "Right for positive cotangents.",
           lambda ad, x: ad.sum(ad.sin(x)), lambda ad, g, x: (ad.abs(g) * ad.cos(x),), normal(4)),
    broken("clipped_upstream", "Right for cotangents up to 10.",
           lambda ad, x: 3 * x, lambda ad, g, x: (3 * ad.clip(g, -10, 10),), normal(4)),
    broken("one_of_three_thousand", "One element in the middle is dropped.",
           lambda ad, x: ad.sum(ad.sin(x)),
           lambda ad, g, x: (ad.where(ad.arange(x.shape[0]) == 1717, 0.0, g * ad.cos(x)),), normal(3000)),
    broken("one_of_many_float32", "One element of 1000 is halved.",
           lambda ad, x: x * x,
           lambda ad, g, x: (ad.where(ad.arange(x.shape[0]) == 512, 1, 2) * g * x,), normal(1000, dtype=F32)),
    broken("relu6_upper", "The cap is forgotten.",
           lambda ad, x: ad.clip(x, 0, 6), lambda ad, g, x: (ad.where(x > 0, g, 0.0),), normal(6)),
    broken("hard_sigmoid_band", "Wrong only for 2.5 < |x| < 3.",
           lambda ad, x: ad.clip(x / 6 + 0.5, 0, 1), lambda ad, g, x: (ad.where(ad.abs(x) < 2.5, g / 6, 0.0),),
           uniform(6, -1, 1)),
    broken("far_threshold", "Wrong beyond 1e6.",
           lambda ad, x: ad.asinh(x), lambda ad, g, x: (g / ad.hypot(1.0, ad.clip(x, -1e6, 1e6)),), normal(4)),
    broken("exp_tail_zero", "Flushed to zero below -50.",
           lambda ad, x: ad.exp(x), lambda ad, g, x: (ad.where(x < -50, 0.0, g * ad.exp(x)),), normal(4)),
    broken("log_epsilon", "A guard of 1e-14.",
           lambda ad, x: ad.log(x), lambda ad, g, x: (g / (x + 1e-14),), uniform(4, 0.5, 2)),
    broken("sqrt_epsilon_float32", "A guard of 1e-8.",
           lambda ad, x: ad.sqrt(x), lambda ad, g, x: (g / (2 * ad.sqrt(x) + 1e-8),), at([0.5, 2.0], dtype=F32)),
    broken("cube_at_zero", "3 y / x is NaN at zero, where the slope is zero.",
           lambda ad, x: x * x * x, lambda ad, g, x: (3 * g * (x * x * x) / x,), normal(4)),
    broken("cumprod_zero", "Divides by each element.",
           lambda ad, x: ad.cumprod(x),
           lambda ad, g, x: (ad.flip(ad.cumsum(ad.flip(g * ad.cumprod(x)))) / x,), normal(4)),
    broken("guard_near_zero", "Zero for |x| < 1e-8.",
           lambda ad, x: ad.exp(x), lambda ad, g, x: (ad.where(ad.abs(x) < 1e-8, 0.0, g * ad.exp(x)),), normal(4)),
    broken("elu_at_zero", "Neither branch covers zero.",
           lambda ad, x: ad.where(x > 0, x, ad.expm1(x)),
           lambda ad, g, x: (ad.where(x > 0, g, ad.where(x < 0, g * ad.exp(ad.minimum(x, 0.0)), 0.0)),), normal(4)),
    broken("logsumexp_tie", "The shift's gradient goes to every largest element.",
           logsumexp,
           lambda ad, g, x: (g * ad.where(x == ad.max(x), 1 - ad.sum(ad.where(x == ad.max(x), 0.0, softmax(ad, x))),
                                          softmax(ad, x)),), normal(5)),
    broken("softplus_overflow", "inf / inf beyond 709.",
           lambda ad, x: ad.logaddexp(x, 0.0), lambda ad, g, x: (g * ad.exp(x) / (1 + ad.exp(x)),), normal(4)),
    broken("logcosh_overflow_float32", "sinh / cosh overflows.",
           lambda ad, x: ad.logaddexp(x, -x), lambda ad, g, x: (g * ad.sinh(x) / ad.cosh(x),), normal(4, dtype=F32)),
    broken("take_repeats", "Repeated indices are counted once.",
           lambda ad, x, i: ad.sum(x[i]),
           lambda ad, g, x, i: (ad.where(ad.any(ad.arange(x.shape[0])[:, None] == i, axis=1), g, 0.0), None),
           with_indices(2, 0, 3)),
    broken("sort_forward_permutation", "The permutation is not inverted, which sorted input hides.",
           lambda ad, x: ad.sort(x), lambda ad, g, x: (g[ad.argsort(x)],), at([1.0, 2.0, 3.0, 4.0])),
    broken("complex_exp_at_real_points", "The conjugate is missing, which real values hide.",
           lambda ad, z: ad.exp(z), lambda ad, g, z: (g * ad.exp(z),), at([0.5, 1.0], dtype=C128)),
    broken("second_order_in_grad", "The cotangent is held constant.",
           lambda ad, x: ad.sin(x), lambda ad, g, x: (ad.stop_gradient(g) * ad.cos(x),), normal(4)),
    broken("second_order_norm", "The norm is held constant.",
           norm, lambda ad, g, x: (g * x / ad.stop_gradient(norm(ad, x)),), normal(4)),
    broken("huge_scale", "Half the slope, for a function of size 1e30.",
           lambda ad, x: 1e30 * x * x, lambda ad, g, x: (1e30 * g * x,), normal(4)),
    broken("noisy_and_wrong", "1% off, under rounding error of 1e-8.",
           lambda ad, x: (1e8 + ad.sin(x)) - 1e8, lambda ad, g, x: (1.01 * g * ad.cos(x),), normal(6)),
    broken("ripple_ignored", "A ripple of 1e-6 has a slope of 1e-2.",
           lambda ad, x: x + 1e-6 * ad.sin(1e4 * x), lambda ad, g, x: (g,), normal(4)),
    broken("straight_through", "Rounding has slope zero.",
           lambda ad, x: ad.round(x * 100) / 100, lambda ad, g, x: (g,), normal(4)),

    correct("naive_softplus", "Flat to the last bit below -37.",
            lambda ad, x: ad.log(1 + ad.exp(x)), lambda ad, g, x: (g * sigmoid(ad, x),), normal(6)),
    correct("naive_gelu", "A staircase times a smooth factor, in the tail.",
            lambda ad, x: x * (1 + ad.tanh(0.8 * (x + 0.044715 * x**3))) / 2, gelu_backward, uniform(8, -8, -5)),
    correct("cancels_near_zero", "Nothing is left of exp(x) - 1 - x.",
            lambda ad, x: ad.exp(x) - 1 - x, lambda ad, g, x: (g * ad.expm1(x),), normal(6, scale=1e-6)),
    correct("one_minus_cos_float32", "Zero in single precision for small x.",
            lambda ad, x: 1 - ad.cos(x), lambda ad, g, x: (g * ad.sin(x),), normal(6, dtype=F32, scale=0.01)),
    correct("offset_beside_smooth", "Fine steps show a clean slope, and it is the wrong one.",
            lambda ad, x: ((1e10 + ad.sin(x)) - 1e10) + x, lambda ad, g, x: (g * (ad.cos(x) + 1),), normal(6)),
    correct("offset_float32", "Rounding error of 1e-3.",
            lambda ad, x: (1e4 + x * x) - 1e4, lambda ad, g, x: (2 * g * x,), normal(6, dtype=F32)),
    correct("large_offset", "The output is 1e12.",
            lambda ad, x: 1e12 + ad.sin(x), lambda ad, g, x: (g * ad.cos(x),), normal(6)),
    correct("very_high_frequency", "A period of 6e-7.",
            lambda ad, x: ad.cos(1e7 * x), lambda ad, g, x: (-1e7 * g * ad.sin(1e7 * x),), normal(6)),
    correct("high_frequency_float32", "The phase is rounded.",
            lambda ad, x: ad.sin(300 * x), lambda ad, g, x: (300 * g * ad.cos(300 * x),), normal(6, dtype=F32)),
    correct("sin_of_reciprocal", "Ever faster near zero.",
            lambda ad, x: ad.sin(1 / x), lambda ad, g, x: (-g * ad.cos(1 / x) / x / x,), at([0.3, 1e-3, -2e-4])),
    correct("sharp_sigmoid", "Almost a step.",
            lambda ad, x: sigmoid(ad, 1e6 * x),
            lambda ad, g, x: (1e6 * g * sigmoid(ad, 1e6 * x) * sigmoid(ad, -1e6 * x),), normal(6, scale=1e-6)),
    correct("tanh_from_output", "The rule itself cancels in the tails.",
            lambda ad, x: ad.tanh(x), lambda ad, g, x: (g * (1 - ad.tanh(x) ** 2),), normal(6, dtype=F32)),
    correct("gaussian_tail", "Underflows.",
            lambda ad, x: ad.exp(-x * x), lambda ad, g, x: (-2 * g * x * ad.exp(-x * x),), at([1.0, 20.0, 27.0])),
    correct("tan_near_pole", "Ordinary steps cross the pole.",
            lambda ad, x: ad.tan(x), lambda ad, g, x: (g / ad.cos(x) ** 2,), at([1.5707963, 0.3])),
    correct("asin_near_one", "Ordinary steps leave the domain.",
            lambda ad, x: ad.asin(x), lambda ad, g, x: (g / ad.sqrt((1 - x) * (1 + x)),), at([1 - 1e-10, 0.2])),
    correct("sawtooth", "Jumps at the integers.",
            lambda ad, x: x - ad.floor(x), lambda ad, g, x: (g,), at([1 - 1e-9, 2.0, 0.5])),
    correct("floor_far_out", "A staircase, whose slope is 1 from afar.",
            lambda ad, x: ad.floor(x), lambda ad, g, x: (ad.zeros_like(x),), at([0.5, 5000.0, 1e9 + 0.5])),
    correct("narrow_clip", "Two kinks 1e-6 apart.",
            lambda ad, x: ad.clip(x, -1e-6, 1e-6), lambda ad, g, x: (ad.where(ad.abs(x) < 1e-6, g, 0.0),),
            normal(6, scale=1e-6)),
    correct("max_at_ties", "Ties share evenly.",
            lambda ad, x: ad.max(x), lambda ad, g, x: (ad.where(x == ad.max(x), g, 0.0) / ad.sum(x == ad.max(x)),),
            at([1.0, 1 + 1e-9, 0.0])),
    correct("median_at_ties", "Three equal values: each slope exists, and they do not add up.",
            lambda ad, x: ad.sort(x)[x.shape[0] // 2],
            lambda ad, g, x: (ad.where(ad.arange(x.shape[0]) == ad.argsort(x)[x.shape[0] // 2], g, 0.0),), normal(5)),
    correct("tiny_norm", "NaN at zero, where there is no slope.",
            norm, lambda ad, g, x: (g * x / norm(ad, x),), normal(4, scale=1e-20)),
    correct("geometric_mean", "0 * inf on the edge of the domain.",
            lambda ad, x, y: ad.sum(ad.sqrt(x * y)),
            lambda ad, g, x, y: tuple(ad.sum(t, keepdims=True) if v.shape != t.shape else t for v, t in
                                      [(x, g * y / ad.sqrt(x * y) / 2), (y, g * x / ad.sqrt(x * y) / 2)]),
            at([1.0, 2.0], [0.5, 3.0])),
    correct("atan2_branch_cut", "Jumps across the negative axis.",
            lambda ad, y, x: ad.atan2(y, x), lambda ad, g, y, x: (g * x / (x * x + y * y), -g * y / (x * x + y * y)),
            at([1e-9, -1e-9], [-1.0, -2.0])),
    correct("complex_log_near_cut", "Ordinary steps cross the cut.",
            lambda ad, z: ad.log(z), lambda ad, g, z: (g / ad.conj(z),), at([-1 + 1e-9j, 2j], dtype=C128)),
    correct("softmax_float32", "Saturates.",
            softmax, lambda ad, g, x: (softmax(ad, x) * (g - ad.sum(g * softmax(ad, x), axis=-1, keepdims=True)),),
            normal((2, 4), dtype=F32, scale=20)),
    correct("standardize_shifted", "The mean is 1e6 times the spread.",
            standardized, standardized_backward, lambda: (1e6 + normal(6)()[0],)),
    correct("variance_by_moments", "Cancels.",
            lambda ad, x: ad.mean(x * x) - ad.mean(x) ** 2,
            lambda ad, g, x: (2 * g * (x - ad.mean(x)) / x.shape[0],), lambda: (1e4 + normal(6)()[0],)),
    correct("inverse_near_singular", "The condition number is 4e8.",
            lambda ad, a: ad.linalg.inv(a), lambda ad, g, a: (-ad.linalg.inv(a).T @ g @ ad.linalg.inv(a).T,),
            at([[1.0, 1.0], [1.0, 1 + 1e-8]])),
    correct("long_cumsum_float32", "3000 outputs, each a long sum.",
            lambda ad, x: ad.cumsum(x), lambda ad, g, x: (ad.flip(ad.cumsum(ad.flip(g))),), normal(3000, dtype=F32)),
    correct("cube_float16", "Three digits.",
            lambda ad, x: x * x * x, lambda ad, g, x: (3 * g * (x * x),), normal(6, dtype=np.float16)),
    correct("tiny_function", "Of size 1e-200.",
            lambda ad, x: 1e-200 * ad.sin(x), lambda ad, g, x: (1e-200 * g * ad.cos(x),), normal(6)),
]
# fmt: on
