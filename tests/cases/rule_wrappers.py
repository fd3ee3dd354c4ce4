"""A scoring rule as a function to check: ours, a kernel, a `jax.custom_vjp` or a `torch.autograd.Function`."""

import functools
from types import SimpleNamespace

import jax
import jax.numpy as jnp

import autodiff as ad
from tests.cases import gradient_rules, harder_gradient_rules, more_gradient_rules

RULES = gradient_rules.RULES + more_gradient_rules.RULES + harder_gradient_rules.RULES


def as_function(rule):
    def function(*xs):
        return rule.forward(ad, *xs), lambda grad: rule.backward(ad, grad, *xs)

    function.__name__ = rule.name
    return ad.custom_gradient(function)


def as_op(rule):
    op = ad.define_op(rule.name)(lambda xp, *xs: rule.forward(xp, *xs))
    ad.register_gradient(rule.name)(lambda op, grad: rule.backward(ad, grad, *op.inputs))
    return op


def unbroadcast(gradient, x):
    """Our own rules need not undo the broadcasting of an elementwise function."""
    if gradient is None or gradient.shape == x.shape or gradient.ndim != x.ndim:
        return gradient
    return gradient.sum(axis=[axis for axis, size in enumerate(x.shape) if size == 1], keepdims=True)


JNP = SimpleNamespace(**vars(jnp) | {"linalg": jnp.linalg, "stop_gradient": jax.lax.stop_gradient})


def as_jax(rule):
    def backward(xs, grad):
        pairs = zip(rule.backward(JNP, jnp.conj(grad), *xs), xs)  # JAX's complex gradients are the conjugates of ours
        return tuple(None if g is None else jnp.conj(unbroadcast(g, x)).astype(x.dtype) for g, x in pairs)

    def function(*xs):
        return rule.forward(JNP, *xs)

    function.__name__ = rule.name
    custom = jax.custom_vjp(function)
    custom.defvjp(lambda *xs: (function(*xs), xs), backward)
    return ad.from_jax(custom)


@functools.cache
def torch_with_numpys_names():
    import torch

    def lifted(function):
        return lambda *xs: function(*[torch.as_tensor(x, dtype=next(filter(torch.is_tensor, xs)).dtype) for x in xs])

    return SimpleNamespace(
        **vars(torch)
        | {name: lifted(getattr(torch, name)) for name in ("hypot", "logaddexp", "maximum", "minimum")}
        | {
            "cumprod": lambda x: x.cumprod(0),
            "cumsum": lambda x: x.cumsum(0),
            "flip": lambda x: x.flip(0),
            "max": lambda x, axis=(), keepdims=False: x.amax(axis, keepdims),
            "sort": lambda x: x.sort().values,
            "stop_gradient": torch.detach,
            "sum": lambda x, axis=None, keepdims=False: x.sum(axis, keepdims),
        }
    )


def as_torch(rule):
    xp = torch_with_numpys_names()

    def forward(ctx, *xs):
        ctx.save_for_backward(*xs)
        return rule.forward(xp, *xs)

    def backward(ctx, grad):
        return tuple(map(unbroadcast, rule.backward(xp, grad, *ctx.saved_tensors), ctx.saved_tensors))

    methods = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
    return ad.from_torch(type(rule.name, (xp.autograd.Function,), methods).apply)
