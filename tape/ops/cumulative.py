"""Running sums and products along an axis, and the product of all elements."""

from collections.abc import Sequence
from typing import Any

from tape.ir import dependence
from tape.ir.attrs import AXIS, FALSE, Attr
from tape.ir.dependence import Prefix, Reads
from tape.ir.schema import Draw, Schema, Signature
from tape.ir.types import Axes, as_dtype, type_of
from tape.ir.validation import need_alike
from tape.ops.arithmetic import cast
from tape.ops.kinds import reduction
from tape.ops.reductions import accumulating, reduce
from tape.ops.shapes import Flags, batch_size, reshaped, with_batch
from tape.ops.sorting import lines
from tape.recorder.record import apply, as_tensor
from tape.recorder.tensor import Tensor

__all__ = ["cumprod", "cumsum", "prod", "prod_of_others", "recurrence"]

PROD = reduction("Prod", accumulating)


def prod(x: Any, /, axis: Axes = None, dtype: Any = None, *, keepdims: bool = False) -> Tensor:
    """The product over the given axes; by default, over all. Its derivatives are exact where there are zeros."""
    return reduce(PROD, x, axis, keepdims, dtype)


def _scan(name: str, arity: int = 1, **traits: Any) -> Schema:
    """An op that runs along the attr `axis`, from the end if `reverse`. Its inputs have one type."""

    def batch(inputs: Sequence[Tensor], batched: Flags, axis: int, reverse: bool) -> Tensor:
        size = batch_size(inputs, batched)
        inputs = [with_batch(x, flag, size) for x, flag in zip(inputs, batched, strict=True)]
        return apply(schema, *inputs, axis=axis + 1, reverse=reverse)

    def sample(draw: Draw) -> tuple[list[Any], dict[str, Any]]:
        shape = draw.shape(min_rank=1)
        attrs = {"axis": draw.choice(range(len(shape))), "reverse": draw.choice([False, True])}
        return [draw.array(*shape) for _ in range(arity)], attrs

    def depends(op: Signature) -> list[Reads]:
        axis = op.attrs["axis"]
        return [tuple(Prefix(a, op.attrs["reverse"]) if a == axis else a for a in range(op.type.ndim))] * arity

    schema = Schema(
        name,
        lambda x, *others, axis, reverse: type_of(x.shape, accumulating(x)),
        arity=arity,
        operands=lambda x, *others: [accumulating(x)] * arity,
        keeps_layout=True,
        depends=depends,
        batch=batch,
        attrs={"axis": Attr("axis", 0), "reverse": FALSE},
        validate=lambda inputs, *_: need_alike(inputs[1:], inputs[:1] * (arity - 1), "the terms"),
        sample=sample,
        **traits,
    )
    return schema


CUMSUM, CUMPROD = _scan("Cumsum", linear=True), _scan("Cumprod")
RECURRENCE = _scan("LinearRecurrence", 2, linear=[(1,)])


def _running(schema: Schema, x: Any, axis: int | None, dtype: Any, reverse: bool) -> Tensor:
    x = as_tensor(x) if dtype is None else cast(as_tensor(x), as_dtype(dtype))
    x, axis = lines(reshaped(x, x.shape or (1,)), axis)
    result = apply(schema, x, axis=axis, reverse=reverse)
    return result if dtype is None else cast(result, x.dtype)


def cumsum(x: Any, /, axis: int | None = None, dtype: Any = None, *, reverse: bool = False) -> Tensor:
    """The running sum along an axis, from its end if `reverse`; by default, of the flattened tensor."""
    return _running(CUMSUM, x, axis, dtype, reverse)


def cumprod(x: Any, /, axis: int | None = None, dtype: Any = None, *, reverse: bool = False) -> Tensor:
    """The running product along an axis, from its end if `reverse`; by default, of the flattened tensor."""
    return _running(CUMPROD, x, axis, dtype, reverse)


def recurrence(factors: Tensor, terms: Tensor, axis: int, reverse: bool) -> Tensor:
    """`y[i] = factors[i] * y[i - 1] + terms[i]`, along an axis. The first factor must be finite."""
    return apply(RECURRENCE, factors, terms, axis=axis, reverse=reverse)


PROD_OF_OTHERS = Schema(
    "ProdOfOthers",
    lambda x, *, axis: x,
    arity=1,
    depends=lambda op: [dependence.mixing(op.type.ndim, [op.attrs["axis"]])],
    batch=lambda inputs, batched, axis: prod_of_others(inputs[0], axis + 1),
    attrs={"axis": AXIS},
    sample=lambda draw: ([draw.array(draw.size(), draw.size())], {"axis": draw.choice([0, 1])}),
)


def prod_of_others(x: Tensor, axis: int) -> Tensor:
    """For each element, the product of the other elements along an axis."""
    return apply(PROD_OF_OTHERS, x, axis=axis)
