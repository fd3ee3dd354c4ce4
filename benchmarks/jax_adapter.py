"""autodiff's names, each mapped to JAX's best built-in. Names that `jax.numpy` shares fall through to it."""

from types import SimpleNamespace

import jax
import jax.numpy as jnp
import jax.scipy.special as special  # noqa: F401
from jax import lax


def __getattr__(name):
    return getattr(jnp, name)


def _attention(q, k, v, causal=False):
    q, k, v = (jnp.swapaxes(x, -2, -3) for x in (q, k, v))  # JAX puts heads after positions
    return jnp.swapaxes(jax.nn.dot_product_attention(q, k, v, is_causal=causal), -2, -3)


def _conv(x, w, stride=1, padding="SAME", groups=1):
    layout = ("NHWC", "HWIO", "NHWC")
    return lax.conv_general_dilated(x, w, (stride, stride), padding, None, None, layout, groups)


def _max_pool(x, window):
    return lax.reduce_window(x, -jnp.inf, lax.max, (1, window, window, 1), (1, window, window, 1), "VALID")


def _cross_entropy(logits, labels):
    return jax.nn.logsumexp(logits, axis=-1) - jnp.take_along_axis(logits, labels[..., None], axis=-1)[..., 0]


nn = SimpleNamespace(
    attention=_attention,
    bias_add=jnp.add,
    conv=_conv,
    gelu=lambda x: jax.nn.gelu(x, approximate=False),
    layer_norm=lambda x, scale, bias: jax.nn.standardize(x, epsilon=1e-5) * scale + bias,
    log_sigmoid=jax.nn.log_sigmoid,
    log_softmax=jax.nn.log_softmax,
    max_pool=_max_pool,
    relu=jax.nn.relu,
    sigmoid=jax.nn.sigmoid,
    sigmoid_cross_entropy=lambda logits, labels: jax.nn.softplus(logits) - logits * labels,
    softmax=jax.nn.softmax,
    softplus=jax.nn.softplus,
    sparse_softmax_cross_entropy=_cross_entropy,
)
