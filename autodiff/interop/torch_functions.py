"""`from_torch`: a function of PyTorch's as one of our ops, whose derivatives and batches are more such ops.

The function runs at the call, and PyTorch's graph of that run is kept for the backward pass. The op's first input is
the number of the run. Inside a trace there is no run to keep, and the kernels call the function again.
"""

import importlib
import itertools
import sys
import weakref
from collections.abc import Callable, Hashable, Sequence
from itertools import compress
from typing import Any, NamedTuple

import numpy as np

from autodiff.containers.structure import flatten_any
from autodiff.interop.static import static_key
from autodiff.transforms.calls import wraps
from gradients.flags import spread
from tape import ops
from tape.cache import Cache
from tape.errors import GradientError, TraceError
from tape.ir.types import Type, as_dtype, bfloat16, int64, type_of
from tape.ops.foreign import FROM_TORCH, Foreign
from tape.recorder.log import separate_log, thread
from tape.recorder.record import apply, as_tensor
from tape.recorder.tensor import Tensor, from_numpy

# From PyTorch tensors, and whether the results will be differentiated, to PyTorch tensors.
Flat = Callable[[Sequence[Any], bool], Sequence[Any]]


class NoSuchDerivative(GradientError):
    """PyTorch says that it does not have this derivative."""


class _Run(NamedTuple):
    arrays: Sequence[np.ndarray]
    inputs: Sequence[Any]
    outputs: Sequence[Any]


_runs: dict[int, _Run] = {}  # each lives as long as the array that holds its number
_numbers = itertools.count(1)


def _torch() -> Any:
    return importlib.import_module("torch")  # not a dependency: only those who call `from_torch` have it


def is_torch_tensor(x: Any) -> bool:
    return "torch" in sys.modules and sys.modules["torch"].is_tensor(x)


def to_array(x: Any) -> np.ndarray:
    """The values of a PyTorch tensor, in memory of their own."""
    if x.dtype == _torch().bfloat16:
        return x.float().numpy(force=True).astype(bfloat16)
    return x.numpy(force=True).copy()


def from_array(x: np.ndarray) -> Any:
    if x.dtype == bfloat16:
        return _torch().from_numpy(np.array(x, np.float32)).bfloat16()
    return _torch().from_numpy(np.array(x, order="C"))


def from_torch(f: Callable[..., Any]) -> Callable[..., Any]:
    """A PyTorch function as a function of Tensors, for tapes and every transform. PyTorch's rules differentiate it.

    `f` may be a module, or the `apply` of a `torch.autograd.Function`. Arrays among its arguments, nested in any way,
    reach it as PyTorch tensors on the CPU, and other arguments as they are. Its own parameters count as constants.
    """
    torch, functions = _torch(), Cache[TorchFunction](128)
    owner = getattr(f, "__self__", f)
    if isinstance(owner, type) and issubclass(owner, torch.autograd.Function):
        name, f = owner.__name__, getattr(f, "apply", f)  # the class itself cannot be called
    else:
        name = getattr(f, "__name__", type(f).__name__)

    def converted(*args: Any, **kwargs: Any) -> Any:
        leaves, structure = flatten_any((args, kwargs))
        leaves = [to_array(x) if torch.is_tensor(x) else x for x in leaves]
        flags = [isinstance(x, Tensor | np.ndarray | np.generic) for x in leaves]
        inputs = [as_tensor(x) for x in compress(leaves, flags)]
        others = [None if flag else x for x, flag in zip(leaves, flags, strict=True)]

        def call(tensors: Sequence[Any], differentiated: bool) -> tuple[list[Any], Any]:
            with separate_log(), torch.set_grad_enabled(differentiated):
                args, kwargs = structure.unflatten(spread([x.clone() for x in tensors], flags, others))
                results, nesting = flatten_any(_plain_tuple(f(*args, **kwargs)))
            return list(map(torch.as_tensor, results)), nesting

        number, outputs, nesting = (_probed if thread.log.tracing else _kept)(call, inputs, name)
        types = tuple(type_of(tuple(y.shape), as_dtype(to_array(y.new_empty(0)).dtype)) for y in outputs)
        key = (structure, types, *flags, *map(static_key, others), *[x.type for x in inputs])
        function = functions.get(key) or functions.put(key, TorchFunction(_reusing(call), types, name))
        return nesting.unflatten(function(number, *inputs))

    return wraps(f, "from_torch", converted)


def _plain_tuple(result: Any) -> Any:
    """`torch.max` and its like return a tuple of a kind that is not a container to us."""
    return tuple(result) if type(result) in _torch().return_types.all_return_types else result


def _kept(call: Callable[..., Any], inputs: Sequence[Tensor], name: str) -> tuple[Tensor, list[Any], Any]:
    """Run the function now: the number under which the run is kept, its results and their nesting."""
    arrays = [x._array() for x in inputs]
    followed = [x.type.inexact and thread.log.follows(x._value) for x in inputs]
    tensors = [from_array(x).requires_grad_(flag) for x, flag in zip(arrays, followed, strict=True)]
    outputs, nesting = call(tensors, any(followed))
    number = from_numpy(key := next(_numbers))
    _runs[key] = _Run(arrays, tensors, [y if any(followed) else y.clone() for y in outputs])
    weakref.finalize(number._value.data, _runs.pop, key)
    return number, outputs, nesting


def _probed(call: Callable[..., Any], inputs: Sequence[Tensor], name: str) -> tuple[Tensor, list[Any], Any]:
    """As `_kept`, on made-up values, which tell only the types of the results."""
    if any(type(x.type.size) is not int for x in inputs):
        raise TraceError("a function from ad.from_torch needs every size. Give them all in the TensorSpec.")
    rng, state = np.random.default_rng(0), _torch().get_rng_state()
    arrays = [
        rng.uniform(0.25, 0.75, x.shape) + (np.eye(x.shape[-2], x.shape[-1]) if x.ndim > 1 else 0) for x in inputs
    ]
    tensors = [from_array(np.asarray(a * x.type.inexact).astype(x.dtype)) for a, x in zip(arrays, inputs, strict=True)]
    try:
        outputs, nesting = call(tensors, False)
    except Exception as error:
        raise TraceError(
            f"inside jit, vmap or another trace, {name} is run on made-up values to find the types of its results, "
            f"and it raised {error!r}"
        ) from error
    if not _torch().equal(state, _torch().get_rng_state()):
        raise TraceError(f"{name} draws PyTorch's random numbers, which a trace cannot repeat. Pass them in.")
    return ops.constant(0, int64), outputs, nesting


def _reusing(call: Callable[..., Any]) -> Flat:
    def flat(tensors: Sequence[Any], differentiated: bool) -> Sequence[Any]:
        run = _runs.get(tensors[0].item())
        if run is not None and all(a is b for a, b in zip(run.inputs, tensors[1:], strict=True)):
            return run.outputs
        return call(tensors[1:], differentiated)[0]

    return flat


class TorchFunction(Foreign):
    """A PyTorch function of a flat list of tensors, at fixed types. It is the op's attr."""

    def __init__(self, flat: Flat, outputs: Sequence[Type], name: str) -> None:
        self.flat, self.name = flat, name
        self.outputs = tuple(type_of(type_.shape, type_.dtype) for type_ in outputs)
        self.derived: Cache[TorchFunction] = Cache(64)

    def __call__(self, *inputs: Tensor) -> Sequence[Tensor]:
        return apply(FROM_TORCH, *inputs, function=self) if self.outputs else ()

    def __repr__(self) -> str:
        return self.name

    def kernel(self, xp: Any) -> Callable[..., tuple[Any, ...]]:
        return self.compute

    def compute(self, number: np.ndarray, *arrays: np.ndarray) -> tuple[np.ndarray, ...]:
        """The results. Where the inputs are those of the numbered run, its graph is used."""
        tensors = [from_array(np.asarray(x)) for x in (number, *arrays)]
        run = None if np.ndim(number) else _runs.get(int(number))
        for index, (kept, x) in enumerate(zip(run.arrays, arrays, strict=False)) if run else ():
            if run and kept.shape == np.shape(x) and kept.tobytes() == np.asarray(x).tobytes():
                tensors[1 + index] = run.inputs[index]
        state = _torch().get_rng_state()
        results = tuple(map(to_array, self.flat(tensors, False)))
        if not _torch().equal(state, _torch().get_rng_state()):
            raise GradientError(f"{self.name} draws PyTorch's random numbers, so it cannot be run again. Pass them in.")
        if (found := [type_of(y.shape, y.dtype) for y in results]) != list(self.outputs):
            raise ValueError(
                f"{self.name} returned {found}, and earlier {list(self.outputs)} for the same input types. Inside a "
                "trace, the types of its results may not depend on values."
            )
        return results

    def _derive(self, key: Hashable, flat: Flat, outputs: Sequence[Type]) -> "TorchFunction":
        return self.derived.get(key) or self.derived.put(key, TorchFunction(flat, outputs, self.name))

    def vjp(self, inputs: Sequence[Tensor], needs: Sequence[bool], grads: Sequence[Any]) -> list[Any]:
        count, arrived = len(inputs), [grad is not None for grad in grads]

        def backward(tensors: Sequence[Any], differentiated: bool) -> list[Any]:
            primals = _followed(tensors[:count], needs)
            cotangents = _followed(tensors[count:], [differentiated] * sum(arrived))
            outputs = list(compress(self.flat(primals, True), arrived))
            return _gradients(outputs, list(compress(primals, needs)), cotangents, differentiated, self.name)

        function = self._derive(("vjp", *needs, *arrived), backward, [x.type for x in compress(inputs, needs)])
        return spread(function(*inputs, *compress(grads, arrived)), needs)

    def jvp(self, inputs: Sequence[Tensor], tangents: Sequence[Any]) -> list[Any]:
        count, present = len(inputs), [tangent is not None for tangent in tangents]
        inexact = [type_.inexact for type_ in self.outputs]

        def forward(tensors: Sequence[Any], differentiated: bool) -> list[Any]:
            """The transpose of the backward pass, which most custom functions have, where few have a forward mode."""
            primals = _followed(tensors[:count], present)
            outputs = list(compress(self.flat(primals, True), inexact))
            cotangents = [_varied(y).requires_grad_() for y in outputs]
            gradients = _gradients(outputs, list(compress(primals, present)), cotangents, True, self.name)
            results = _gradients(gradients, cotangents, tensors[count:], differentiated, self.name)
            if not _is_transpose(
                [*zip(results, cotangents, strict=True)], [*zip(gradients, tensors[count:], strict=True)]
            ):
                raise GradientError(
                    f"forward mode needs a backward pass that is linear in its gradient and is made of PyTorch's ops, "
                    f"and that of {self.name} is not. Use reverse mode."
                )
            return results

        function = self._derive(("jvp", *present), forward, list(compress(self.outputs, inexact)))
        return spread(function(*inputs, *compress(tangents, present)), inexact)

    def batch(self, inputs: Sequence[Tensor], flags: Sequence[bool]) -> Sequence[Tensor]:
        size = next(compress(inputs, flags)).shape[0]
        outputs = [type_.with_shape((size, *type_.shape)) for type_ in self.outputs]

        def loop(tensors: Sequence[Any], differentiated: bool) -> list[Any]:
            if not size:
                return [from_array(np.zeros(type_.shape, type_.dtype)) for type_ in outputs]
            with _torch().set_grad_enabled(differentiated):
                columns = [x.unbind() if flag else [x] * size for x, flag in zip(tensors, flags, strict=True)]
                rows = [self.flat(row, differentiated) for row in zip(*columns, strict=True)]
                return list(map(_torch().stack, zip(*rows, strict=True)))

        return self._derive(("batch", size, *flags), loop, outputs)(*inputs)


def _followed(tensors: Sequence[Any], flags: Sequence[bool]) -> list[Any]:
    pairs = zip(tensors, flags, strict=True)
    return [x.detach().requires_grad_() if flag and not x.requires_grad else x for x, flag in pairs]


def _varied(like: Any) -> Any:
    return _torch().linspace(0.6, 1.7, like.numel()).reshape(like.shape).to(like.dtype)


def _is_transpose(first: Sequence[tuple[Any, Any]], second: Sequence[tuple[Any, Any]]) -> bool:
    """Whether two inner products, each of several pairs of tensors, are equal as far as rounding allows."""
    terms = [[(a.detach().conj() * b.detach()).real.double() for a, b in pairs] for pairs in (first, second)]
    gap = sum(x.sum() for x in terms[0]) - sum(x.sum() for x in terms[1])
    return not abs(gap) > 0.1 * sum(x.abs().sum() for x in terms[0] + terms[1])


def _gradients(
    outputs: Sequence[Any], inputs: Sequence[Any], cotangents: Sequence[Any], differentiated: bool, name: str
) -> list[Any]:
    torch, reached = _torch(), [y.requires_grad for y in outputs]
    if not any(reached):
        return list(map(torch.zeros_like, inputs))
    try:
        gradients = torch.autograd.grad(
            list(compress(outputs, reached)),
            inputs,
            list(compress(cotangents, reached)),
            retain_graph=True,
            create_graph=differentiated,
            allow_unused=True,
        )
    except NotImplementedError as error:
        raise NoSuchDerivative(f"PyTorch cannot differentiate {name}: {error}") from error
    if differentiated and _is_cut_off(gradients):
        raise NoSuchDerivative(f"the backward pass of {name} is marked once_differentiable")
    return [torch.zeros_like(x) if grad is None else grad for x, grad in zip(inputs, gradients, strict=True)]


def _is_cut_off(gradients: Sequence[Any]) -> bool:
    """Whether `once_differentiable` has put its error node in their graph. `autograd.grad` would skip it in silence."""
    seen, pending = set(), [grad.grad_fn for grad in gradients if grad is not None]
    while pending:
        if (node := pending.pop()) is not None and node not in seen:
            seen.add(node)
            pending += [following for following, _ in node.next_functions]
    return any(node.name() == "torch::autograd::Error" for node in seen)
