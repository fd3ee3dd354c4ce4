"""What to type instead of the names that PyTorch, JAX and TensorFlow use, and what tab completion offers.

A foreign name stays missing: reading it raises AttributeError, so `hasattr` and `dir` tell the truth.
"""

import re
import sys
from types import ModuleType
from typing import Any

from autodiff import boundary, nn, optim, random
from autodiff.dispatch.advice import explain_assignment
from autodiff.transforms.gradient_tape import GradientTape
from tape.recorder.tensor import Tensor

Hints = dict[str, str]  # names, separated by spaces, to advice

_TAPE = "Compute the loss inside `with ad.GradientTape() as tape:`, then call tape.gradient(loss, variables)"
_WATCH = "Tapes follow an ad.Variable(x), and any tensor after tape.watch(x). ad.grad(f)(x) needs neither"
_NO_GRAD = "Nothing is recorded outside a tape. Inside one, use `with tape.stop_recording():` or ad.stop_gradient(x)"
_RANDOM = "Make rng = ad.random.default_rng(seed), and call rng.normal(size=...), rng.uniform or rng.integers"
_LAYERS = "There are no layer objects. Keep ad.Variables in any object, and write a function such as x @ w + b"
_STATE = 'Use ad.save_state(path, {"model": model, "optimiser": optimiser}) and ad.load_state'
_CLIP = "Use gradients = ad.optim.clip_by_global_norm(gradients, max_norm)"
_SEGMENTS = "Use ad.segment_sum, ad.segment_max, np.add.at(x, indices, values) or x[indices] = values"
_NOT_STORED = "Gradients are returned, and never stored or accumulated"

_TENSOR: Hints = {
    "backward": f"{_TAPE}; or use ad.grad(f)(x)",
    "grad retain_grad": f"{_NOT_STORED}. {_TAPE}",
    "requires_grad requires_grad_ is_leaf": _WATCH,
    "grad_fn": "The tape holds the ops: look at tape.graph",
    "register_hook": "Use x = ad.hook(x, function), and compute on with that",
    "topk": "Use ad.top_k(x, k)",
    "scatter scatter_ scatter_add scatter_add_ scatter_reduce scatter_reduce_ index_add index_add_": _SEGMENTS,
    "narrow": "Use x[start : start + length], which works under ad.jit too",
    "detach detach_": "Use ad.stop_gradient(x)",
    "data": "Read with x.numpy() or ad.stop_gradient(x), and write with x[...] = value",
    "at": "Write x[i] = v or x[i] += v, which are differentiable. To keep the old x, start with y = x.copy()",
    "assign assign_add assign_sub": "Only an ad.Variable has it. `w = w - step` gives a plain Tensor: use w -= step",
    "clone": "Use x.copy()",
    "contiguous": "Tensors have no memory layout, so leave it out",
    "to": 'Use x.to_device("gpu") or x.astype(ad.float32)',
    "cpu cuda": 'Use x.to_device("cpu") or x.to_device("gpu"). x.numpy() works on any device',
    "float double half long int bool type_as": "Use x.astype(dtype), with a dtype such as ad.float32",
    "view view_as reshape_as": "Use x.reshape(shape)",
    "permute": "Use x.transpose(axes)",
    "t": "Use x.T",
    "unsqueeze": "Use ad.expand_dims(x, axis) or x[:, None]",
    "expand expand_as": "Use ad.broadcast_to(x, shape)",
    "dim": "Use x.ndim",
    "numel": "Use x.size",
    "get_shape": "Use x.shape",
    "gather": "Use ad.take_along_axis(x, indices, axis)",
    "masked_fill masked_fill_": "Use ad.where(mask, value, x)",
    "clamp clamp_": "Use x.clip(low, high)",
    "add_ sub_ mul_ div_": "Use +=, -=, *= or /=",
    "zero_ fill_ copy_": "Write x[...] = value",
    "mm bmm matmul": "Use x @ y",
    "pow": "Use x ** y",
    "abs exp log sqrt square sin cos tanh sign isnan split": "Use ad.{name}(x)",
    "relu sigmoid softmax log_softmax": "Use ad.nn.{name}(x)",
    "norm": "Use ad.linalg.norm(x)",
}
_OPTIMISER: Hints = {
    "zero_grad": f"{_NOT_STORED}, so leave it out",
    "apply_gradients minimize update init": "Use optimiser.step(tape.gradient(loss, variables))",
    "param_groups lr": "Read or set optimiser.learning_rate",
    "state_dict load_state_dict": _STATE,
}
_PACKAGE: Hints = {
    "tensor as_tensor from_numpy constant convert_to_tensor": "Use ad.asarray(x)",
    "Parameter": "Use ad.Variable(x)",
    "no_grad inference_mode enable_grad": _NO_GRAD,
    "autograd backward gradients": f"{_TAPE}; or use ad.grad(f)(x)",
    "numpy": "Write `import autodiff.numpy as np`",
    "lax func math ops": "Its functions are in ad itself, as in ad.sin, ad.scan and ad.vmap",
    "scipy": "Write `import autodiff.scipy`, or `from autodiff.scipy import stats`",
    "compile function": "Use ad.jit(f), or nothing: code that repeats is compiled anyway",
    "jacfwd jacrev": 'Use ad.jacobian(f, mode="forward") or mode="reverse"',
    "custom_vjp custom_jvp": "Use ad.custom_gradient, which gives both modes",
    "RegisterGradient": "Use ad.register_gradient",
    "gradcheck check_grads": "Use autodiff.testing.check_gradient",
    "remat recompute_grad": "Use ad.checkpoint",
    "make_jaxpr": "Use ad.trace(f, *args)",
    "fori_loop": "Use a Python loop, or ad.scan(body, init, length=n)",
    "vectorized_map": "Use ad.vmap",
    "tree tree_util nest": "Use ad.tree_map, ad.tree_leaves, ad.tree_flatten, ad.tree_unflatten and ad.ravel",
    "tree_structure": "Use ad.tree_flatten(tree)[1]",
    "parameters named_parameters trainable_variables": "Use ad.variables(model)",
    "save state_dict load_state_dict": _STATE,
    "topk approx_max_k": "Use ad.top_k(x, k)",
    "scatter scatter_add scatter_reduce index_add unsorted_segment_sum": _SEGMENTS,
    "dynamic_slice dynamic_update_slice dynamic_slice_in_dim narrow": (
        "Read or write x[start : start + length], which works under ad.jit too"
    ),
    "register_hook": "Use x = ad.hook(x, function)",
    "image": "Use ad.nn.resize and ad.nn.grid_sample",
    "device_put cuda": 'Use x.to_device("gpu"). ad.devices() lists the devices',
    "rand randn randint randperm randn_like manual_seed": _RANDOM,
    "distributions multinomial bernoulli poisson": f"{_RANDOM}, rng.gamma, rng.categorical and so on",
    "cat": "Use ad.concat",
    "clamp clip_by_value": "Use ad.clip",
    "cast": "Use ad.astype",
    "unsqueeze": "Use ad.expand_dims",
    "gather": "Use ad.take, ad.take_along_axis or x[indices]",
    "reduce_sum reduce_mean reduce_max reduce_min reduce_prod": "Use ad.sum, ad.mean, ad.max, ad.min or ad.prod",
    "keras": _LAYERS,
}
_NN: Hints = {
    "Module Sequential Linear Dense Conv2d Embedding linear": _LAYERS,
    "Parameter": "Use ad.Variable(x)",
    "functional": "Its functions are in ad.nn itself",
    "cross_entropy CrossEntropyLoss sparse_softmax_cross_entropy_with_logits": (
        'Use ad.nn.sparse_softmax_cross_entropy(logits, labels, reduction="mean")'
    ),
    "softmax_cross_entropy_with_logits": "Use ad.nn.softmax_cross_entropy(logits, labels)",
    "binary_cross_entropy_with_logits sigmoid_cross_entropy_with_logits": "Use ad.nn.sigmoid_cross_entropy",
    "mse_loss MSELoss": "Use ad.mean((x - y) ** 2)",
    "conv1d conv2d conv3d": "Use ad.nn.conv, with channels last",
    "max_pool2d avg_pool2d": "Use ad.nn.max_pool or ad.nn.avg_pool, with channels last",
    "scaled_dot_product_attention dot_product_attention": "Use ad.nn.attention",
    "MultiheadAttention": "Use ad.nn.attention on [..., heads, seq, dim]",
    "conv_transpose1d conv_transpose2d conv_transpose3d ConvTranspose2d": "Use ad.nn.conv_transpose, channels last",
    "BatchNorm BatchNorm1d BatchNorm2d": "Use ad.nn.batch_norm, with channels last",
    "GroupNorm InstanceNorm2d instance_norm": "Use ad.nn.group_norm. Instance norm has a group for each channel",
    "LayerNorm RMSNorm": "Use ad.nn.layer_norm or ad.nn.rms_norm",
    "interpolate upsample Upsample": "Use ad.nn.resize, with channels last",
    "adaptive_avg_pool2d AdaptiveAvgPool2d": "For one value per channel, use ad.mean(x, axis=(1, 2))",
    "embedding": "Use table[indices]",
    "utils clip_grad_norm_": _CLIP,
}
_OPTIM: Hints = {
    "lr_scheduler LambdaLR schedules": "Give a function of the step as the learning rate, such as ad.optim.CosineDecay",
    "CosineAnnealingLR cosine_decay_schedule warmup_cosine_decay_schedule": "Use ad.optim.CosineDecay",
    "StepLR ExponentialLR exponential_decay": "Use ad.optim.ExponentialDecay",
    "LinearLR linear_schedule": "Use ad.optim.LinearDecay",
    "clip_grad_norm clip_grad_norm_": _CLIP,
    "sgd adam adamw": "Use ad.optim.SGD, ad.optim.Adam or ad.optim.AdamW",
    "chain": "Use ad.optim.Optax(variables, optax.chain(...))",
} | {
    f"{name} {name.lower()}": f"Use ad.optim.Optax(variables, optax.{name.lower()}(...))"
    for name in ("Adadelta", "Adafactor", "Adagrad", "Adamax", "LBFGS", "Lamb", "Lion", "NAdam", "RAdam", "RMSprop")
}
_DRAWS: Hints = {
    "key PRNGKey split seed set_seed rand randn randint normal uniform permutation choice": _RANDOM,
    "gamma beta dirichlet chisquare standard_t binomial poisson categorical": (
        "Make rng = ad.random.default_rng(seed), and call rng.{name}"
    ),
    "t bernoulli": "Make rng = ad.random.default_rng(seed), and call rng.standard_t, or rng.random(size) < p",
}
_GENERATOR: Hints = {
    "bernoulli": "Use rng.random(size) < p",
    "multinomial": "For indices, use rng.categorical(logits). ad.bincount turns those into counts",
    "t": "Use rng.standard_t",
    "get_state set_state manual_seed": "Read or assign to the Variable rng.state, or use ad.save_state",
}
_KEYWORDS: Hints = {
    "requires_grad": _WATCH,
    "dim dims": "Use axis=",
    "keepdim": "Use keepdims=",
    "lr": "Use learning_rate=",
    "betas": "Use beta1= and beta2=",
    "in_dims out_dims": "Use in_axes= and out_axes=",
    "retain_graph": "Use ad.GradientTape(persistent=True)",
    "create_graph": "Nest one tape or ad.grad inside another",
    "allow_unused unconnected_gradients": 'Use tape.gradient(..., unconnected="zero")',
    "grad_outputs": "Use tape.gradient(..., output_gradients=...) or ad.vjp",
    "is_causal": "Use causal=",
    "attn_mask": "Use mask=",
    "enable_gqa": "Leave it out: keys and values may always have fewer heads",
    "past_key_values kv_cache": "Use cache=ad.nn.KeyValueCache(shape)",
    "weight": "Use weights=",
    "num_classes": "Use classes=",
    "output_padding output_shape scale_factor": "Give the spatial shape of the result, with size=",
    "padding_mode": "Use padding=",
    "kernel_size": "Use window=",
    "num_groups": "Use groups=",
    "largest": "For the smallest, use ad.top_k(-x, k)",
    "indices_are_sorted": "Leave it out",
}


def _by_name(hints: Hints) -> dict[str, str]:
    return {name: advice.replace("{name}", name) + "." for names, advice in hints.items() for name in names.split()}


class _Missing:
    """Stands in a class for one foreign name. A `__getattr__` would slow the reading of every real attribute."""

    def __init__(self, name: str, advice: str) -> None:
        self.name, self.advice = name, advice

    def _error(self, owner: type) -> AttributeError:
        return AttributeError(f"{owner.__name__!r} object has no attribute {self.name!r}. {self.advice}")

    @boundary.boundary
    def __get__(self, instance: Any, owner: type) -> Any:
        if instance is None or self.name not in getattr(instance, "__dict__", ()):
            raise self._error(owner)
        return vars(instance)[self.name]

    @boundary.boundary
    def __set__(self, instance: Any, value: Any) -> None:
        if not hasattr(instance, "__dict__"):
            raise self._error(type(instance))
        vars(instance)[self.name] = value  # a user's subclass may have its own use for the name

    def __delete__(self, instance: Any) -> None:
        self.__get__(instance, type(instance))
        del vars(instance)[self.name]


def _without_hints(self: Any) -> list[str]:
    hinted = {name for kind in type(self).__mro__ for name, item in vars(kind).items() if isinstance(item, _Missing)}
    return [name for name in object.__dir__(self) if name not in hinted or hasattr(self, name)]


def _hint_class(kind: type, hints: Hints) -> None:
    for name, advice in _by_name(hints).items():
        if not hasattr(kind, name):
            setattr(kind, name, _Missing(name, advice))
    kind.__dir__ = _without_hints  # type: ignore[method-assign, assignment]


def _hint_module(module: ModuleType, hints: dict[str, str]) -> None:
    @boundary.boundary
    def missing(name: str) -> Any:
        message = f"module {module.__name__!r} has no attribute {name!r}"
        raise AttributeError(f"{message}. {hints[name]}" if name in hints else message)

    def offered() -> list[str]:
        return [name for name in vars(module) if name in module.__all__ or name.startswith("__")]

    vars(module).update(__getattr__=missing, __dir__=offered)


def install(package_name: str) -> None:
    """Give hints to the package, its public submodules and its classes, once all their real names exist."""
    package = sys.modules[package_name]
    submodules = [item for name in package.__all__ if isinstance(item := getattr(package, name), ModuleType)]
    elsewhere = {
        name: f"Use ad.{module.__name__.rpartition('.')[2]}.{name}." for module in submodules for name in module.__all__
    }
    _hint_module(package, elsewhere | _by_name(_PACKAGE))
    at_the_top = {name: f"Use ad.{name}." for name in package.__all__}
    for module in submodules:
        _hint_module(
            module, at_the_top | elsewhere | _by_name({nn: _NN, optim: _OPTIM, random: _DRAWS}.get(module, {}))
        )
    _hint_class(Tensor, _TENSOR)
    _hint_class(optim.Optimizer, _OPTIMISER)
    _hint_class(random.Generator, _GENERATOR)
    _hint_class(GradientTape, {"batch_jacobian": "Use ad.vmap(ad.jacobian(f))", "reset": "Make a new tape"})


def advise(error: BaseException) -> None:
    """If the error is about another library's keyword argument, add ours to its message."""
    explain_assignment(error)
    found = type(error) is TypeError and re.search(r"unexpected keyword argument '(\w+)'", str(error))
    if found and (advice := _by_name(_KEYWORDS).get(found[1])):
        error.args = (f"{found.string[: found.end()]}. {advice}",)
