"""`Optax`: any of optax's gradient transformations as an optimiser. optax itself is never imported."""

from collections.abc import Callable, Sequence
from typing import Any

import jax

from autodiff.guards import declare_constant
from autodiff.interop.jax_functions import from_jax
from autodiff.models.variables import Members
from autodiff.optim.optimizer import Optimizer, state_variable
from autodiff.parameters import widened
from tape import ops
from tape.recorder.tensor import Tensor


class Optax(Optimizer):
    """An optimiser from an optax transformation, such as `optax.lion(1e-4)` or any `optax.chain`.

    The transformation sees the Variables nested as `variables` has them, so masks and labels are written for that.
    Keyword arguments of `step`, such as `value=loss`, go to its `update`.

    Attributes:
        state: the transformation's state, nested as optax has it, with a Variable for each array.
    """

    def __init__(self, variables: Any, transformation: Any) -> None:
        if not all(callable(getattr(transformation, name, None)) for name in ("init", "update")):
            raise TypeError(
                f"Optax takes a transformation such as optax.adam(1e-3), not a {type(transformation).__name__}"
            )
        super().__init__(variables)
        order = range(len(self._leaves))
        nested = self._structure.unflatten(order)
        found = jax.tree.leaves(nested)
        if len(found) != len(order) or set(map(type, found)) != {int}:  # it has dataclasses or settings
            nested = dict(zip(self._names(), order, strict=True))
        self._program = _Program(transformation, nested)
        arrays = from_jax(self._program.init)(list(map(widened, self._leaves)))
        devices = {x.device for x in self._leaves}
        self._arrays = [state_variable(x, device=next(iter(devices)) if len(devices) == 1 else None) for x in arrays]
        self._update = from_jax(self._program.update)

    def __setattr__(self, name: str, value: Any) -> None:
        if name[0] != "_" and "_update" in vars(self) and type(self) is Optax:
            raise AttributeError(
                f"setting {name} would have no effect. Give optax a schedule, or use optax.inject_hyperparams and "
                "assign to the Variables in optimiser.state.hyperparams."
            )
        super().__setattr__(name, value)

    @property
    def state(self) -> Any:
        return self._program.state.unflatten(self._arrays)

    def _state(self) -> Members:
        paths = [path for path, _ in jax.tree.leaves_with_path(self._program.state.unflatten(self._arrays))]
        names = [jax.tree_util.keystr(path, simple=True, separator=".") for path in paths]
        return [(f"state.{name}", x) for name, x in zip(names, self._arrays, strict=True)]

    def _step(self, gradients: list[Tensor], extra: dict[str, Any]) -> None:
        values = list(map(widened, self._leaves))
        gradients = [ops.move(ops.cast(g, x.dtype), x.device) for g, x in zip(gradients, values, strict=True)]
        results = [self.steps + 1, *self._update(values, list(self._arrays), gradients, extra)]
        changing = [self.steps, *self._leaves, *self._arrays]
        results = [ops.move(ops.cast(new, x.dtype), x.device) for x, new in zip(changing, results, strict=True)]
        for x, new in zip(changing, results, strict=True):
            x._replace(new)


class _Program:
    """A transformation's two functions, for JAX to trace, on flat lists of arrays."""

    parameters: Any  # how the Variables are nested
    state: Any  # how the state is nested
    generators: list[Any]  # for each array of the state, the generator of the random key that it holds, or None

    def __init__(self, transformation: Any, nested: Any) -> None:
        self.functions: tuple[Callable[..., Any], ...] = transformation.init, transformation.update
        self.order, self.parameters = jax.tree.flatten(nested)  # JAX sorts the keys of dicts

    def _nested(self, arrays: Sequence[Any]) -> Any:
        return self.parameters.unflatten([arrays[index] for index in self.order])

    def init(self, values: Sequence[Any]) -> list[Any]:
        arrays, self.state = jax.tree.flatten(self.functions[0](self._nested(values)))
        arrays = list(map(jax.numpy.asarray, arrays))
        is_key = [jax.dtypes.issubdtype(x.dtype, jax.dtypes.prng_key) for x in arrays]
        self.generators = [jax.random.key_impl(x) if flag else None for x, flag in zip(arrays, is_key, strict=True)]
        return arrays

    def update(self, values: Sequence[Any], arrays: Sequence[Any], gradients: Sequence[Any], extra: Any) -> list[Any]:
        pairs = zip(arrays, self.generators, strict=True)
        state = self.state.unflatten(
            [x if kind is None else jax.random.wrap_key_data(x, impl=kind) for x, kind in pairs]
        )
        changes, state = self.functions[1](self._nested(gradients), state, self._nested(values), **extra)
        by_index = dict(zip(self.order, self.parameters.flatten_up_to(changes), strict=True))
        results = [x if by_index[index] is None else x + by_index[index] for index, x in enumerate(values)]
        return [*results, *self.state.flatten_up_to(state)]


declare_constant(_Program)  # a transformation is a pure function, as JAX requires
