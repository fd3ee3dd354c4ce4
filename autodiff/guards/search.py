"""Finding all the state that some functions can reach.

Data is followed whole: every item of a container, and every attribute of an object and of its classes. A function is
followed to the variables that its code uses once it is known to run. A module is followed to the attributes that code
takes from it, or whole if code passes it around.
"""

import builtins
import importlib.util
import sys
import types
from collections import ChainMap, defaultdict, deque
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from autodiff.guards import bytecode, objects
from autodiff.guards import declarations as declared
from autodiff.guards.layouts import Layout, is_compiled
from autodiff.guards.snapshot import MISSING, Binding, Check, Part, equal, read

_NUMBERS = (int, float, complex, np.number)
_LONGEST_NAME = 80
_BYTES_PER_ITEM = 32
_ITEMS_PER_FUNCTION = 50  # so that the limit on items also bounds the code that is read


class Scope(NamedTuple):
    """How far a search goes.

    Attributes:
        items, nbytes: the most references, and bytes of arrays, that it takes copies of.
        assumes_calls: every function that it finds is taken to run, since nothing will say which do.
        named_attributes: of an object, it takes only the attributes that code names, unless code uses reflection.
        tensor_values: what tensors hold counts too, since nothing will read them again.
        ignored: classes whose instances it leaves out.
    """

    items: float = 100_000
    nbytes: float = 64 << 20
    assumes_calls: bool = False
    named_attributes: bool = False
    tensor_values: bool = False
    ignored: tuple[type, ...] = ()


def too_large(name: str) -> str:
    return f"can reach more state than is cheap to compare on each call, such as `{name}`"


def _cell(cell: types.CellType) -> tuple[Any, Callable[[], Any]]:
    """A key for a closure's variable, and its getter."""
    return (id(cell), "cell_contents"), partial(getattr, cell, "cell_contents")


def _is_code(item: Any) -> bool:
    kinds = types.ModuleType, types.FunctionType, types.BuiltinFunctionType, np.ufunc, type(np.concatenate), type
    return item is MISSING or issubclass(type(item), kinds) or _is_trusted(item)


def _is_trusted(item: Any) -> bool:
    if type(item) is types.FunctionType:
        return declared.is_trusted(item.__globals__.get("__name__"))
    return callable(item) and declared.is_trusted(type(item).__module__)


def _impurities(uses: bytecode.Uses, namespace: dict[str, Any]) -> Iterator[Any]:
    """The random generators, compiled functions and other packages' classes that a pure package's code names."""
    for use in uses.variables:
        if use.scope != "cell":
            value = (sys.modules if use.scope == "import" else ChainMap(namespace, vars(builtins))).get(use.name)
            for attribute in use.attributes:
                value = vars(value).get(attribute) if _is_module(value) else value
            is_foreign_class = issubclass(type(value), type) and not declared.is_pure(value.__module__)
            owner = value.__self__ if type(value) is types.MethodType else value
            if is_foreign_class or issubclass(type(owner), (types.BuiltinFunctionType, *declared.GENERATORS)):
                if not any(value is routine for routine in declared.BOOKKEEPING):
                    yield value


def _is_module(item: Any) -> bool:
    return issubclass(type(item), types.ModuleType)  # `isinstance` would run a proxy's `__class__`


class Search:
    """A search that grows as it is told of more objects and of more code that runs.

    Attributes:
        parts: the state found, as it was when found.
        obstacle: why `parts` is not all that the code may depend on, as the end of a sentence about the function.
        exhausted: it ran out of room for items, and so may have missed code.
        size: roughly how many bytes the objects that it met keep alive.
        numbers: the Python and NumPy numbers in that state, apart from libraries' constants.
        logs: the lists that code only appends to, and the integers that it only adds to, by their variables.
        data: the functions through whose variables it found something other than code; None stands for containers.
    """

    def __init__(self, scope: Scope) -> None:
        self.scope = scope
        self.parts: list[Part] = []
        self.obstacle: str | None = None
        self.exhausted = False
        self.size = 0
        self.numbers: list[Any] = []
        self.arrays: list[np.ndarray] = []
        self.logs: dict[Any, Part] = {}
        self.data: set[Any] = set()
        self.running: dict[int, tuple[types.CodeType, dict[str, Any]]] = {}  # with its globals, by the code's id
        self.waiting: dict[int, list[types.FunctionType]] = defaultdict(list)  # found, and not yet known to run
        self.seen: dict[Any, Any] = {}
        self._pending: deque[tuple[Any, str]] = deque()
        self._names: set[str] = set()
        self._unnamed: dict[str, list[tuple[Callable[..., None], Any, str]]] = defaultdict(list)
        self.layouts: dict[type, Layout] = {}
        self._items = self._nbytes = 0

    def reach(self, item: Any, name: str) -> None:
        """Add an object, and all that it leads to."""
        self.follow([item], name)
        self._drain()

    def runs(self, code: types.CodeType, namespace: dict[str, Any]) -> None:
        """Add what some code uses. It has not yet had the chance to change anything."""
        if id(code) not in self.running:
            if id(code) not in self.waiting:
                self._enter(code, namespace, None)
            self._start(code, namespace)
            self._drain()

    def refuse(self, reason: str) -> None:
        self.obstacle = self.obstacle or reason

    # The queue

    def follow(self, items: Iterable[Any], name: str, numbers: bool = True) -> None:
        """Put objects in the queue."""
        for item in items:
            if issubclass(type(item), _NUMBERS) and numbers:
                self.numbers.append(item)
            if type(item) not in declared.ATOMS and item is not MISSING:
                self._pending.append((item, name))

    def _drain(self) -> None:
        while self._pending:
            item, name = self._pending.popleft()
            if self.is_new(id(item), item):
                try:
                    self._visit(item, name if len(name) < _LONGEST_NAME else name[:_LONGEST_NAME] + "...")
                except Exception as error:  # such as a closed buffer, or a dict that another thread is changing
                    self.refuse(f"can reach `{name}`, whose state cannot be read ({error!r})")

    def is_new(self, key: Any, keep: Any) -> bool:
        if key in self.seen:
            return False
        self.seen[key] = keep  # so that no other object gets its id
        return True

    def has_room(self, name: str, items: int = 0, nbytes: int = 0) -> bool:
        """Whether the scope allows this much more. If not, that is an obstacle."""
        self.size += nbytes + items * _BYTES_PER_ITEM
        if self._items + items > self.scope.items or self._nbytes + nbytes > self.scope.nbytes:
            self.exhausted |= items > 0
            self.refuse(too_large(name))
            return False
        self._items, self._nbytes = self._items + items, self._nbytes + nbytes
        return True

    def bind(self, key: Any, getter: Callable[[], Any], name: str) -> Any:
        """Guard a variable or attribute, and return what it holds."""
        value = read(getter)
        if self.is_new(key, getter):
            part = self.logs.pop(key, None) or Binding(name, getter, value)  # as it was before the code counted
            self.parts.append(part if value is not MISSING else Binding(name, _lenient(getter), value))
        return value

    def entry(self, table: dict[str, Any], key: str, name: str) -> Any:
        """Guard one entry of a namespace, and return what it holds."""
        return self.bind((id(table), key), partial(dict.get, table, key, MISSING), name)

    def when_named(self, attribute: str, action: Callable[..., None], owner: Any, name: str) -> None:
        """Do `action(search, owner, attribute, name)` once any running code names the attribute."""
        if attribute in self._names or (action is objects.add_attribute and self._reflects):
            action(self, owner, attribute, name)
        else:
            self._unnamed[attribute].append((action, owner, name))

    @property
    def _reflects(self) -> bool:
        return not declared.REFLECTION.isdisjoint(self._names)

    def _learn(self, names: frozenset[str]) -> None:
        new, reflected = names - self._names, self._reflects
        self._names |= new
        again = list(self._unnamed) if self._reflects and not reflected else new.intersection(self._unnamed)
        for attribute in again:
            for action, owner, name in self._unnamed.pop(attribute, ()):
                self.when_named(attribute, action, owner, name)

    # Code

    def _function(self, function: types.FunctionType, name: str) -> None:
        objects.add_mapping(
            self, vars(function), dict, name, ".", is_data=not all(map(_is_code, vars(function).values()))
        )
        code = function.__code__
        if _is_trusted(function) or declared.is_pure(function.__globals__.get("__name__")):
            # It never rebinds its cells, but they may hold the user's objects.
            self.follow([read(_cell(cell)[1]) for cell in function.__closure__ or ()], name, numbers=False)
        if _is_trusted(function):
            return
        if id(code) in self.running:
            self._enter(code, function.__globals__, function)
        else:
            self.waiting[id(code)].append(function)
            if self.scope.assumes_calls and not declared.is_library_function(function):
                self._start(code, function.__globals__)

    def _start(self, code: types.CodeType, namespace: dict[str, Any]) -> None:
        for part in bytecode.nested(code):
            self.running[id(part)] = part, namespace
            for function in self.waiting.pop(id(part), ()):
                self._enter(part, function.__globals__, function)

    def _enter(self, code: types.CodeType, namespace: dict[str, Any], function: types.FunctionType | None) -> None:
        """Add the variables that code uses. Its function is unknown if compiled code was all that held it."""
        if not self.has_room(code.co_qualname, items=_ITEMS_PER_FUNCTION):
            return
        uses = bytecode.uses(code)
        self._learn(uses.names)
        if declared.is_pure(namespace.get("__name__")):
            self.follow(_impurities(uses, namespace), code.co_qualname)
            return
        if hidden := declared.INTROSPECTION & uses.names:
            self.refuse(f"runs `{code.co_qualname}`, which can read any state through `{min(hidden)}`")
        cells = dict(zip(code.co_freevars, function.__closure__ or (), strict=True)) if function else {}
        if function is not None:
            self._defaults(function)
        for use in uses.variables:
            if use.scope == "import":
                value = self._imported(use, namespace)
            elif use.scope == "global":
                key, getter = (id(namespace), use.name), partial(dict.get, namespace, use.name, MISSING)
                value = self._variable(key, getter, use)
                if value is MISSING and use.name not in namespace:
                    value = self.entry(vars(builtins), use.name, use.name)
            elif use.name in cells:
                value = self._variable(*_cell(cells[use.name]), use)
            else:
                continue
            if not _is_code(value):
                self.data.add(function)
            self._take(value, use.attributes, use.name)

    def _defaults(self, function: types.FunctionType) -> None:
        name, code = function.__qualname__, function.__code__
        self.bind((id(function), "__code__"), partial(getattr, function, "__code__"), name)
        name = f"{name}'s defaults"
        if function.__defaults__:  # without any, every call that worked gave all the arguments
            defaults = self.bind((id(function), "__defaults__"), partial(getattr, function, "__defaults__"), name)
            self.follow(defaults, name)
        if code.co_kwonlyargcount and (table := function.__kwdefaults__):
            self.bind((id(function), "__kwdefaults__"), partial(getattr, function, "__kwdefaults__"), name)
            self.follow([self.entry(table, key, name) for key in table], name)

    def _variable(self, key: Any, getter: Callable[[], Any], use: bytecode.Use) -> Any:
        """Guard a variable, and return what must be searched. For a log that is nothing, until other code reads it."""
        value = read(getter)
        if use.counts and type(value) is int and key not in self.seen:
            if key not in self.logs:
                self.logs[key] = Binding(use.name, getter, value)
                self.parts.append(equal(use.name, lambda: type(read(getter))))
            return MISSING
        self.bind(key, getter, use.name)
        if use.attributes == ("append",) and type(value) is list and id(value) not in self.seen:
            length = len(value)
            self.logs.setdefault(id(value), Check(use.name, lambda: len(value) == length))
            return MISSING
        return value

    def _imported(self, use: bytecode.Use, namespace: dict[str, Any]) -> Any:
        try:
            name = importlib.util.resolve_name(use.name, namespace.get("__package__"))
        except ImportError:  # as the statement itself will raise
            return MISSING
        return self.entry(sys.modules, name, f"sys.modules[{name!r}]")

    # Modules

    def _take(self, value: Any, attributes: tuple[str, ...], name: str) -> None:
        """Follow `value.a.b`, through as many modules as it passes."""
        numbers = True
        for attribute in attributes:
            if not _is_module(value):
                break
            module, name = vars(value), f"{name}.{attribute}"
            self.follow([type(value)] if type(value) is not types.ModuleType else [], name)
            value = self.entry(module, attribute, name)
            if declared.is_trusted(module.get("__name__")):
                if _is_trusted(value):
                    return
                numbers = False
            elif value is MISSING:
                self.follow([self.entry(module, "__getattr__", name)], name)
            elif declared.is_pure(module.get("__name__")):
                if type(value) is types.FunctionType and declared.is_pure(value.__globals__.get("__name__")):
                    return  # its caller shows if it runs
                numbers = False
            elif not _is_code(value):
                self.data.add(None)
        self.follow([value], name, numbers)

    def _member(self, module: types.ModuleType, attribute: str, name: str) -> None:
        self._take(module, (attribute,), name)

    def _module(self, module: types.ModuleType, name: str) -> None:
        """A module that code passes around, and so may take anything from."""
        table = vars(module)
        title = table.get("__name__")
        is_library = declared.is_trusted(title) or (declared.is_pure(title) and not declared.is_random(title))
        if not is_library:
            objects.add_contents(self, table, (dict.keys(table),), name)
        for attribute, value in list(table.items()):
            if attribute == "__getattr__":
                self._member(module, attribute, name)
            elif attribute in ("__builtins__", "__loader__", "__spec__"):
                continue
            elif is_library or _is_module(value) or attribute.startswith("__"):
                self.when_named(attribute, Search._member, module, name)
            else:
                self._member(module, attribute, name)

    # Anything

    def _visit(self, item: Any, name: str) -> None:
        kind = type(item)
        if kind is types.FunctionType:
            self._function(item, name)
        elif _is_module(item):
            self._module(item, name)
        elif issubclass(kind, type):
            objects.add_class(self, item, name)
            for part in filter(is_compiled, item.__mro__):
                self._routine(part.__module__, part.__name__)
        elif kind is types.BuiltinFunctionType or kind.__name__ in declared.COMPILED_FUNCTION_NAMES:
            owner = getattr(item, "__self__", None)
            if item.__module__ is not None or owner is None or _is_module(owner):
                self._routine(item.__module__ or getattr(owner, "__name__", None), item.__name__)
            else:
                self.follow([owner], name)
        elif kind is types.CellType:
            self.follow([self.bind(*_cell(item), name)], name)
        elif item is sys.modules:
            self.refuse("can reach every module, through `sys.modules`")
        elif item is not sys.stdout and item is not sys.stderr and not issubclass(kind, self.scope.ignored):
            if self.has_room(name, items=1):
                objects.add_instance(self, item, name)

    def _routine(self, module: Any, name: str) -> None:
        if not declared.is_pure_routine(module, name):
            self.refuse(f"can call `{module}.{name}`, whose result may depend on more than its arguments")


def _lenient(getter: Callable[[], Any]) -> Callable[[], Any]:
    """A getter that gives MISSING where this one raises."""
    try:
        getter()
    except (AttributeError, ValueError):
        return partial(read, getter)
    return getter
