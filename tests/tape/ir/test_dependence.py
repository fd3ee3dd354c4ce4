"""What a schema declares about dependence covers every nonzero of the op's Jacobian."""

import numpy as np
import pytest

import autodiff as ad
from tape.ir import dependence
from tape.ir.schema import SCHEMAS
from tape.recorder.record import apply

DECLARED = [
    schema
    for schema in SCHEMAS.values()
    if schema.kind == "other" and schema.differentiable and schema.sample and schema.depends is not dependence.dense
]


class Draw:
    def __init__(self, seed):
        self.rng = np.random.default_rng(seed)

    def size(self, minimum=0):
        return int(self.rng.integers(max(minimum, 2), 4))

    def shape(self, min_rank=0, min_size=0):
        return tuple(self.size(min_size) for _ in range(max(min_rank, 2)))

    def choice(self, options):
        return options[self.rng.integers(len(options))]

    def array(self, *shape, low=None, high=None):
        low = 0.1 if low is None else low
        return self.rng.uniform(low, low + 1 if high is None else high, shape)

    def indices(self, size, *shape):
        return self.rng.integers(size, size=shape)


@pytest.mark.parametrize("schema", DECLARED, ids=lambda schema: schema.name)
def test_a_sparse_jacobian_misses_nothing(schema):
    for seed in range(3):
        inputs, attrs = schema.sample(Draw(seed))
        floats = [x for x in inputs if x.dtype.kind == "f"]
        start, unravel = ad.ravel(floats)

        def f(vector):
            given = iter(unravel(vector))
            results = apply(schema, *[next(given) if x.dtype.kind == "f" else x for x in inputs], **attrs)
            return ad.real(ad.ravel(results)[0])

        with ad.execution("numpy"):
            np.testing.assert_allclose(ad.sparse_jacobian(f)(start).toarray(), ad.jacobian(f)(start), atol=1e-9)
