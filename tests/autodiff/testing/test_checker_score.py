from importlib.util import find_spec

import pytest

from autodiff.testing import GradientMismatch, check_gradient
from autodiff.testing.search import CASES
from tests.cases import harder_gradient_rules
from tests.cases.rule_wrappers import RULES, as_function, as_jax, as_op, as_torch

# A kernel hides its rounding from the checker, where a function shows each op's.
AS_KERNELS = {"cancelled_offset", "naive_softplus", "naive_gelu", "cancels_near_zero", "offset_beside_smooth"}
AS_KERNELS |= {"noisy_and_wrong", "softplus_tail", "norm_epsilon", "straight_through", "exp_second_order"}
AS_KERNELS |= {"narrow_piece", "max_gives_all_to_each_tie"}
# One of each search, and a rule whose own rounding matters. `benchmarks.checker_scores` runs all of them.
AS_FOREIGN = {"exp_second_order", "last_block_dropped", "narrow_piece", "max_gives_all_to_each_tie", "tanh_from_output"}


def cases(correct):
    pairs = [(as_function, rule) for rule in RULES] + [(as_op, rule) for rule in RULES if rule.name in AS_KERNELS]
    pairs += [(wrap, rule) for rule in RULES if rule.name in AS_FOREIGN for wrap in (as_jax, as_torch)]
    needs_torch = pytest.mark.skipif(find_spec("torch") is None, reason="PyTorch is not installed")
    return [
        pytest.param(wrap, rule, id=f"{rule.name}-{wrap.__name__}", marks=[needs_torch] * (wrap is as_torch))
        for wrap, rule in pairs
        if rule.correct is correct
    ]


@pytest.mark.parametrize(("wrap", "rule"), cases(correct=False))
def test_broken_rule_is_caught_and_named(wrap, rule, registry):
    with pytest.raises(GradientMismatch) as caught:
        check_gradient(wrap(rule), *rule.example())
    assert caught.value.op == rule.name


@pytest.mark.parametrize(("wrap", "rule"), cases(correct=True))
def test_correct_rule_passes(wrap, rule, registry):
    # The searches for thresholds and long axes are left to the rules that were written for them.
    count = None if rule in harder_gradient_rules.RULES else CASES
    assert check_gradient(wrap(rule), *rule.example(), max_examples=count).checks["order 1"].cases > 10
