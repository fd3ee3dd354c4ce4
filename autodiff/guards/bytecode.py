"""Which globals, closure cells and modules a function's code uses, and how."""

import dis
import functools
from collections.abc import Iterator, Sequence
from itertools import takewhile
from types import CodeType
from typing import Literal, NamedTuple

_GLOBAL = {"LOAD_GLOBAL", "LOAD_NAME", "LOAD_FROM_DICT_OR_GLOBALS", "STORE_GLOBAL", "DELETE_GLOBAL"}
_CELL = {"LOAD_DEREF", "LOAD_CLASSDEREF", "LOAD_FROM_DICT_OR_DEREF", "STORE_DEREF", "DELETE_DEREF"}
_ATTRIBUTE = {"LOAD_ATTR", "LOAD_METHOD"}
_PADDING = {"EXTENDED_ARG", "NOP"}


class Use(NamedTuple):
    """One way in which code uses a variable from outside it."""

    scope: Literal["global", "cell", "import"]
    name: str  # a relative import keeps its leading dots
    attributes: tuple[str, ...] = ()  # those taken from it at once, as in `np.linalg.norm`
    counts: bool = False  # the whole use is `name += 1`, or another integer


class Uses(NamedTuple):
    variables: tuple[Use, ...]
    names: frozenset[str]  # every name and string in the code, any of which may be an attribute's


def nested(code: CodeType) -> Iterator[CodeType]:
    """The code, and that of the functions, classes and comprehensions written inside it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from nested(constant)


@functools.lru_cache(2048)
def uses(code: CodeType) -> Uses:
    """What the code uses on any branch, with the code inside it."""
    variables: list[Use] = []
    names: set[str] = set()
    for part in nested(code):
        instructions = [entry for entry in dis.get_instructions(part) if entry.opname not in _PADDING]
        variables += [use for use in _variables(instructions) if use.scope != "cell" or use.name in code.co_freevars]
        constants = [item for entry in part.co_consts for item in (entry if type(entry) is tuple else [entry])]
        names.update(part.co_names, [text for text in constants if type(text) is str and text.isidentifier()])
    return Uses(tuple(dict.fromkeys(variables)), frozenset(names))


def _variables(instructions: Sequence[dis.Instruction]) -> Iterator[Use]:
    counted = -1  # the position of the store that ends a count
    for position, instruction in enumerate(instructions):
        opname, name = instruction.opname, instruction.argval
        if opname == "IMPORT_NAME":
            level, members = (earlier.argval for earlier in instructions[position - 2 : position])
            yield from [Use("import", "." * level + name, (member,)) for member in members or ()]
            yield from [] if members else [Use("import", name), Use("import", name.partition(".")[0])]
        elif (opname in _GLOBAL or opname in _CELL) and position != counted:
            scope: Literal["global", "cell"] = "global" if opname in _GLOBAL else "cell"
            if _is_count(instructions[position : position + 4]):
                counted = position + 3
                yield Use(scope, name, counts=True)
            else:
                later = map(instructions.__getitem__, range(position + 1, len(instructions)))
                chain = takewhile(lambda entry: entry.opname in _ATTRIBUTE, later)
                yield Use(scope, name, tuple(entry.argval for entry in chain))


def _is_count(instructions: Sequence[dis.Instruction]) -> bool:
    if len(instructions) < 4:
        return False
    load, amount, operation, store = instructions
    return (
        (load.opname, store.opname) in (("LOAD_GLOBAL", "STORE_GLOBAL"), ("LOAD_DEREF", "STORE_DEREF"))
        and load.argval == store.argval
        and amount.opname in ("LOAD_CONST", "LOAD_SMALL_INT")
        and type(amount.argval) is int
        and operation.opname == "BINARY_OP"
        and operation.argrepr in ("+=", "+")
    )
