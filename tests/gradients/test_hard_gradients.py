"""Derivatives that are easy to get wrong, against their exact answers."""

import numpy as np
import pytest

import autodiff as ad
from tests.cases.hard_gradients import CASES

TRANSFORMS = {"grad": ad.grad, "hessian": ad.hessian, "forward": lambda f: ad.jacobian(f, mode="forward")}


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_the_derivative_is_exact(case, backend):
    result = TRANSFORMS[case.mode](lambda x: case.f(ad, x))(np.array(case.x, case.dtype))
    assert result.shape == np.shape(case.expected)
    np.testing.assert_allclose(result.numpy(), case.expected, case.rtol, case.atol, equal_nan=False)
