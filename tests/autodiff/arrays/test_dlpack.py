import jax
import jax.numpy as jnp
import numpy as np
import pytest

import autodiff as ad

LAYOUTS = {
    "whole": lambda x: x,
    "transposed": lambda x: x.T,
    "gaps": lambda x: x[1:, ::3],
    "size one": lambda x: x[1:2, 2:3],
    "column": lambda x: x[:, 1:2],
    "empty": lambda x: x[:0, ::2],
    "scalar": lambda x: x[1, 2, ...],
}
DTYPES = ["bool", "uint8", "int64", "float16", "bfloat16", "float32", "float64", "complex128"]


def sample(dtype):
    return (np.arange(12).reshape(3, 4) % 5).astype(getattr(ad, dtype))


@pytest.mark.parametrize("dtype", DTYPES)
def test_numpy_and_jax_exchange_every_layout(dtype):
    for layout in [*LAYOUTS.values(), lambda x: x[::-1]]:
        expected, x = layout(sample(dtype)), layout(ad.asarray(sample(dtype)))
        with jax.enable_x64(True):
            exported = jnp.from_dlpack(x)
        results = [exported, ad.from_dlpack(exported), ad.from_dlpack(expected), ad.from_dlpack(x)]
        for result in results + ([] if dtype == "bfloat16" else [np.from_dlpack(x)]):
            np.testing.assert_array_equal(np.asarray(result), expected, strict=True)


@pytest.mark.parametrize("dtype", DTYPES)
def test_pytorch_exchanges_every_layout_and_its_writes_change_no_tensor(dtype):
    torch = pytest.importorskip("torch")
    for layout in LAYOUTS.values():
        x = ad.asarray(sample(dtype))
        part, theirs = layout(x), layout(torch.from_dlpack(x))
        back = ad.from_dlpack(theirs)
        assert theirs.dtype == getattr(torch, dtype) and torch.equal(torch.from_dlpack(part), theirs)
        theirs.fill_(1)
        torch.from_dlpack(part).fill_(1)
        for result in part, back, layout(x):
            np.testing.assert_array_equal(result.numpy(), layout(sample(dtype)), strict=True)
    assert ad.from_dlpack(torch.ones(1, dtype=getattr(torch, dtype)).expand(2, 3)).tolist() == [[1] * 3] * 2


def test_memory_is_never_shared(backend):
    source = np.arange(3.0)
    x = ad.from_dlpack(source)
    y = ad.broadcast_to(x + 1, (2, 3))[:, ::-1]
    source[:] = 9
    for tensor in x, y:
        exported = np.from_dlpack(tensor)
        if exported.flags.writeable:
            exported[...] = 7
    assert x.tolist() == [0, 1, 2] and y.tolist() == [[3, 2, 1]] * 2
    for share in lambda: ad.from_dlpack(source, copy=False), lambda: np.from_dlpack(x, copy=False):
        with pytest.raises(BufferError, match="copy=False"):
            share()


def test_exporting_a_followed_tensor_raises():
    with pytest.raises(ad.GradientError, match="DLPack"):
        ad.grad(lambda x: np.from_dlpack(x).sum())(np.ones(2))
