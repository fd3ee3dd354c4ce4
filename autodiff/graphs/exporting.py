"""`ad.export`: a graph as StableHLO, which runs without this library."""

from collections.abc import Sequence
from itertools import chain
from typing import Any

import jax
import jax.numpy as jnp

from autodiff.graphs.contents import Contents
from autodiff.graphs.formulas import assume_positive, renewed, requirements, sizes_of
from autodiff.graphs.graph import Graph
from autodiff.graphs.guarding import guarded
from autodiff.graphs.rewriting import portable, specialised
from backends.devices import runtime
from backends.passes.simplify import simplified
from backends.registry import calls_back
from backends.xla.lowering import lower, pinned_settings, with_flag
from tape.errors import TraceError
from tape.ir import graph as graphs
from tape.ir.symbolic_sizes import PositivePart, Size, Symbol, evaluate

PLATFORMS = ("cpu", "cuda", "rocm", "tpu")


def export(graph: Graph, platforms: Sequence[str] = ("cpu", "cuda", "tpu"), *, return_ok: bool = False) -> Any:
    """The graph as a `jax.export.Exported`: `.call(*args)` runs it, and `.serialize()` gives bytes for JAX alone.

    Unknown sizes stay unknown, but must be at least 1. Variables become constants. An exported program cannot
    raise, so if a check fails, such as that on an index, every float result is NaN.

    Args:
        return_ok: return `(result, ok)`, where `ok` says whether every check held. A graph that has checks and
            an integer or boolean result needs it.
    """
    if not isinstance(graph, Graph):
        raise TypeError(f"ad.export takes a Graph, not a {type(graph).__name__}. Write ad.export(ad.trace(f, *specs)).")
    platforms = [platforms] if isinstance(platforms, str) else list(platforms)
    if not platforms or not set(platforms) <= set(PLATFORMS):
        raise ValueError(f"the platforms must be among {', '.join(PLATFORMS)}, not {platforms}")
    contents = graph._contents
    if contents.updated:
        name = contents.names[len(graph.inputs) + contents.updated[0]]
        raise ValueError(
            f"the graph updates {name}, a Variable or random generator, and an exported program has no state. "
            "Pass the state in and return it."
        )
    program = simplified(portable(contents.graph))
    for signature in program.signatures():
        if calls_back(signature):
            raise ValueError(f"the op {signature.schema.name} runs Python code, so it cannot be exported")
    runtime.started = True
    least = {symbol: max(symbol.least, 1) for symbol in contents.symbols}
    # Where JAX cannot prove that a slice such as x[2:] fits for every size, the program takes larger ones only.
    for bound in (least, _large_enough(program, least)):
        try:
            return _exported(contents, program, bound, platforms, return_ok)
        except (jax.errors.InconclusiveDimensionOperation, TypeError, NotImplementedError) as error:
            if not least and isinstance(error, NotImplementedError):
                raise ValueError(f"JAX cannot lower this graph ({error}). Name fewer platforms.") from None
            if not least:
                raise
            problem = str(error).splitlines()[0]
    raise TraceError(
        f"JAX cannot lower this graph for {', '.join(platforms)} with unknown sizes ({problem}). "
        "Give the size in the TensorSpec, or name fewer platforms."
    )


def _large_enough(program: graphs.Graph, least: dict[Symbol, int]) -> dict[Symbol, int]:
    """Sizes from which no slice is cut short."""
    twins = renewed(list(least), least)
    for size in {n for s in program.signatures() for t in s.outputs for n in t.shape if type(n) is Size}:
        twin = evaluate(size, sizes_of(twins))
        for factor in chain.from_iterable(getattr(twin, "terms", ())):
            assume_positive(factor, 1)
    return {symbol: twin.least for symbol, twin in twins.items()}


def _exported(
    contents: Contents, program: graphs.Graph, least: dict[Symbol, int], platforms: Sequence[str], return_ok: bool
) -> Any:
    twins = renewed(contents.symbols, least)
    program = specialised(program, sizes_of(twins))
    program = program if contents.trusted else guarded(program)

    symbols = list(twins.values())
    constraints = [f"{_spelt(formula)} >= {bound}" for formula, bound in requirements(symbols)]
    dimensions = jax.export.symbolic_shape(", ".join(map(str, symbols)), constraints=constraints) if symbols else ()
    values = dict(zip(symbols, dimensions, strict=True))
    program = specialised(program, values, maximum=jax.core.max_dim)
    constants = [x._array() for x in contents.constants]

    def exported(*arguments: Any) -> Any:
        leaves = contents.arguments.flatten_up_to(arguments)  # JAX would sort the dicts
        ok, results = with_flag(lower, None, program, [*leaves, *map(jnp.asarray, constants)])
        if ok is not None:
            inexact = [type_.inexact for type_ in program.output_types]
            if not return_ok and not all(inexact):
                raise ValueError(
                    "the graph has a check that can fail, such as on an index, and an integer or boolean result, "
                    "which has no NaN to show that. Pass return_ok=True to get (result, ok)."
                )
            results = [jnp.where(ok, x, jnp.nan) if flag else x for x, flag in zip(results, inexact, strict=True)]
        result = contents.result.unflatten(results)
        return (result, jnp.array(True) if ok is None else ok) if return_ok else result

    specs = [jax.ShapeDtypeStruct(t.shape, t.dtype) for t in program.input_types[: contents.arguments.num_leaves]]
    with pinned_settings():
        return jax.export.export(jax.jit(exported), platforms=platforms)(*contents.arguments.unflatten(specs))


def _spelt(size: Any) -> str:
    """A formula as JAX parses it."""
    if type(size) is not Size:
        return str(size)

    def factor(atom: Any) -> str:
        if type(atom) is Symbol:
            return atom.name
        return (
            f"max({_spelt(atom[0])}, 0)" if type(atom) is PositivePart else f"floordiv({', '.join(map(_spelt, atom))})"
        )

    terms = ["*".join([f"{count:+}", *map(factor, factors)]) for factors, count in size.terms.items()]
    return "0" + "".join(terms)
