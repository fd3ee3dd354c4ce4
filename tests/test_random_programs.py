"""Whole programs give the same values and gradients however and wherever they run."""

import itertools

import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import autodiff as ad
from tests.programs import AUTODIFF, JAX, NUMPY, Autodiff, arguments, assert_same, loss, programs, reference

seeds = st.integers(0, 1000)


def evaluated(program, inputs, mode, dialect=AUTODIFF):
    with ad.execution(mode):
        return ad.value_and_grad(loss(program, dialect), has_aux=True)(inputs)


@settings(max_examples=15)
@given(programs(max_steps=14), seeds)
def test_numpy_xla_and_jax_agree(program, seed):
    inputs = arguments(seed)
    expected = reference(jax.value_and_grad(loss(program, JAX), has_aux=True))(inputs)
    for mode in ("numpy", "xla"):
        assert_same(evaluated(program, inputs, mode), expected)


@settings(max_examples=150)
@given(programs(max_steps=30), seeds)
def test_values_match_numpy_and_gradients_match_differences_cold_and_cached(program, seed):
    plain = loss(program, NUMPY)
    for inputs in map(arguments, (seed, seed + 1, seed + 2)):
        value, gradients = evaluated(program, inputs, "numpy")
        assert_same(value, plain(inputs))
        direction = arguments(seed + 3)
        above, below = (plain([x + h * v for x, v in zip(inputs, direction)])[0] for h in (1e-6, -1e-6))
        slope = sum(np.vdot(gradient.numpy(), v) for gradient, v in zip(gradients, direction))
        np.testing.assert_allclose(slope, (above - below) / 2e-6, rtol=1e-5, atol=1e-6)


@settings(max_examples=100)
@given(programs(max_steps=30), seeds)
def test_a_program_is_the_same_op_by_op_and_optimised_and_generated(program, seed):
    inputs = arguments(seed)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("backends.costs.OPTIMISE_RUNS", 2)
        patch.setattr("backends.costs.SHARED_RUNS", 2)
        patch.setattr("backends.costs.CODEGEN_RUNS", 4)
        first, *later = (evaluated(program, inputs, "numpy") for _ in range(7))
    assert_same(later, [first] * 6)


class Restless(Autodiff):
    """Also reads before and after each write."""

    def set(self, x, key, values):
        x.block_until_ready()
        return super().set(x, key, values).block_until_ready()

    def update(self, x, function, values):
        return super().update(x, function, values.block_until_ready()).block_until_ready()


@settings(max_examples=100)
@given(programs(max_steps=30), seeds)
def test_a_tape_over_variables_with_extra_reads_gives_what_grad_gives(program, seed):
    inputs = arguments(seed)
    variables = [ad.Variable(x) for x in inputs]
    with ad.GradientTape(persistent=True) as tape:
        value = loss(program, Restless())(variables)
    expected, gradients = evaluated(program, inputs, "numpy")
    for _ in range(2):
        assert_same((value, tape.gradient(value[0], variables)), (expected, gradients), 1e-12)
    assert_same(variables, inputs, 0)


class Alternating(Autodiff):
    """Runs each write on the other backend than the last, so that each gets the other's buffers."""

    def __init__(self):
        self.modes = itertools.cycle(["xla", "numpy"])

    def set(self, x, key, values):
        with ad.execution(next(self.modes)):
            return super().set(x, key, values)


@settings(max_examples=15)
@given(programs(max_steps=14), seeds)
def test_the_backends_can_take_turns(program, seed):
    inputs = arguments(seed)
    assert_same(evaluated(program, inputs, "numpy", Alternating()), evaluated(program, inputs, "numpy"))


@settings(max_examples=40)
@given(programs(max_steps=12, reads=False), seeds, st.sampled_from([np.nan, np.inf, -np.inf]))
def test_nans_and_infinities_that_are_not_selected_leave_the_derivatives_of_the_clean_program(program, seed, planted):
    # The program runs on a batch in which one example is spoiled, and the other arguments are shared.
    first, *shared = arguments(seed)
    clean = lambda inputs: loss(program, AUTODIFF)(inputs)[0]

    def dirty(inputs):
        batch = ad.stack([inputs[0] + planted, inputs[0], ad.log(0 * inputs[0])])
        each = ad.vmap(lambda x: clean([x, *inputs[1:]]), chunk_size=[None, 2][seed % 2])(batch)
        return each[1] if seed % 3 else ad.sum(ad.where(np.arange(3) == 1, each, 0))

    inputs, direction = [first, *shared], arguments(seed + 1)
    with ad.execution("xla" if seed % 20 == 1 else "numpy"):
        assert_same(ad.grad(dirty)(inputs), ad.grad(clean)(inputs))
    with ad.execution("numpy"):
        assert_same(ad.jvp(dirty, (inputs,), (direction,)), ad.jvp(clean, (inputs,), (direction,)))
        if seed % 4 == 0:
            assert_same(ad.hvp(dirty)(inputs, direction), ad.hvp(clean)(inputs, direction))
