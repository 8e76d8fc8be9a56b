"""Digests of a user's own code: of all that a factory can reach, and of nothing else.

It reads what is loaded and not the files, so it serves a notebook too. Comments, line numbers and
the rest of a script make no difference.
"""

import ast
import dis
import hashlib
import inspect
import random
import sys
from collections import deque
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from functools import cache, cached_property, partial, partialmethod
from importlib.machinery import PathFinder
from importlib.util import resolve_name
from pathlib import Path
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np

from heedful.limits import is_users_file

PLAIN = (type(None), bool, int, float, complex, str, bytes, range, type(...))
#: Their state is randomness, and says nothing about the code.
GENERATORS = (random.Random, np.random.Generator, np.random.RandomState)
#: Wrappers of functions, and the attributes that hold what they wrap.
WRAPPERS: dict[Any, tuple[str, ...]] = {
    (partial, partialmethod): ("func", "args", "keywords"),
    (staticmethod, classmethod): ("__func__",),
    MethodType: ("__func__", "__self__"),
    property: ("fget", "fset"),
    cached_property: ("func",),
}
#: Digests can be compared only if this is the same. Raise its number when they change.
READING = f"1, Python {sys.version_info.major}.{sys.version_info.minor}"
ARGUMENTS, DEEPEST = "its arguments", 40
_is_users_file = cache(is_users_file)


class OwnCode:
    """Digests all of a user's code that a factory reaches, so that an edit can be named.

    That is the factory's arguments, and the user's functions, classes and variables.

    Attributes:
        digests: One for each of those, by its name.
        modules: The user's modules that they lie in.
        packages: The installed packages that the factory itself, or an argument, comes from.
    """

    def __init__(self, factory: Any):
        self.digests: dict[str, str] = {}
        self.modules: set[ModuleType] = set()
        self._names: dict[int, tuple[str, Any]] = {}  # which also keeps each id in use
        self._waiting: deque[tuple[str, Any]] = deque()
        self._read: set[tuple[int, str]] = set()
        self._path: list[int] = []
        self._packages: set[str] = set()
        self._add(ARGUMENTS, self._describe(factory))
        self.packages = self._packages - sys.stdlib_module_names
        while self._waiting:
            name, code = self._waiting.popleft()
            self._add(name, self._class(code) if isinstance(code, type) else self._function(code))

    def _add(self, name: str, description: Any) -> None:
        self.digests[name] = digest(self.digests.get(name), description)

    def _describe(self, value: Any) -> Any:
        """Describe a value by something whose `repr` is the same in every process."""
        if type(value) in PLAIN:
            return value
        if id(value) in self._path or len(self._path) > DEEPEST:
            return "..."
        self._path.append(id(value))
        try:
            return self._describe_by_type(value)
        except Exception:  # such as an open file, which has no value to compare
            return type(value).__name__
        finally:
            self._path.pop()

    def _describe_by_type(self, value: Any) -> Any:
        kind = type(value)
        if kind in (list, tuple):
            return kind.__name__, [self._describe(item) for item in value]
        if kind in (set, frozenset):  # whose order changes from process to process
            return sorted(repr(self._describe(item)) for item in value)
        if kind is dict:
            return sorted(repr(self._describe(item)) for item in value.items())
        if isinstance(value, ModuleType):
            return self._source(value.__name__) if is_own(value) else value.__name__
        if isinstance(value, (type, FunctionType)):
            return self._named(value) if is_own(value) else self._installed(value)
        for wrappers, attributes in WRAPPERS.items():
            if isinstance(value, wrappers):
                return [self._describe(getattr(value, name)) for name in attributes]
        if isinstance(value, GENERATORS):
            return kind.__name__
        if hasattr(kind, "__array__") and not (array := np.asarray(value)).dtype.hasobject:
            return array.dtype.str, array.shape, hashlib.sha256(array.tobytes()).hexdigest()
        if callable(value) and hasattr(value, "__wrapped__"):  # by `jax.jit`, for one
            return self._describe(value.__wrapped__)
        try:
            reduced = value.__reduce_ex__(4)
        except TypeError:
            return self._describe(kind)
        return [self._describe([*p] if isinstance(p, Iterator) else p) for p in reduced]

    def _named(self, code: Any) -> str:
        """Name a function or a class, and queue it for a digest of its own."""
        if id(code) not in self._names:
            name = code.__qualname__.rpartition("<locals>.")[2]
            namesakes = sum(other.partition("#")[0] == name for other, _ in self._names.values())
            self._names[id(code)] = f"{name}#{namesakes}", code
            self._waiting.append((name, code))
            if (module := sys.modules.get(code.__module__)) and is_own(module):
                self.modules.add(module)
        return self._names[id(code)][0]

    def _installed(self, code: Any) -> Any:
        """Describe a package's function or class by its name, and any user's code that it wraps."""
        # A decorator gives its function the `__module__` of the one that it wraps.
        home = code.__module__ if isinstance(code, type) else code.__globals__.get("__name__")
        self._packages.add(package := str(home).partition(".")[0])
        inner = [each for each in _closed_over(code) if isinstance(each, (type, FunctionType))]
        before = len(self._names)
        described = [self._describe(each) for each in inner]
        # The rest is the package's own affair, and may differ in its next version.
        holds_own = len(self._names) > before or any(map(is_own, inner))
        return package, code.__name__, described if holds_own else None

    def _class(self, kind: type) -> Any:
        # Python and libraries keep their own notes in a class, under names such as `__doc__`.
        file = getattr(sys.modules.get(kind.__module__), "__file__", None)
        members = {
            name: _in_fixed_order(member, file)
            for name, member in vars(kind).items()
            if not name.startswith(("__", "_abc_"))
            or (isinstance(member, FunctionType) and not name.startswith("__annotate"))
        }
        fields = getattr(kind, "__dataclass_fields__", {}).values()
        defaults = [(field.name, field.default, field.default_factory) for field in fields]
        return self._describe([kind.__bases__, members, defaults])

    def _function(self, function: FunctionType) -> Any:
        codes = [*codes_in(function.__code__)]
        names = sorted({name for code in codes for name in code.co_names})
        package = function.__globals__.get("__package__")
        for code in codes:
            steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
            for index, step in enumerate(steps):
                if step.opname in ("LOAD_GLOBAL", "LOAD_NAME"):
                    self._variable(function.__globals__, step.argval, names)
                elif step.opname == "IMPORT_NAME":
                    level, parts = (before.argval for before in steps[index - 2 : index])
                    for module in _imported(step.argval, level, parts or (), package):
                        self._source(module)
        bound = [function.__defaults__, function.__kwdefaults__, _closed_over(function)]
        return [self._instructions(code) for code in codes], self._describe(bound)

    def _instructions(self, code: CodeType) -> Any:
        """Describe bytecode by the values that it uses, which leaves a docstring out."""
        return code.co_varnames, [
            (
                step.opname,
                None if isinstance(step.argval, CodeType) else self._describe(step.argval),
            )
            for step in dis.get_instructions(code)
        ]

    def _variable(self, scope: Mapping[str, Any], name: str, used: Collection[str]) -> None:
        """Digest a global variable. Of a module, only the attributes that are `used` count."""
        if name not in scope or name.startswith("__"):
            return
        value = scope[name]
        if isinstance(value, ModuleType):
            if is_own(value) and id(value) not in self._path:
                self.modules.add(value)
                self._path.append(id(value))
                named = [each for each in used if each in vars(value)]
                for inner in named if named and "getattr" not in used else sorted(vars(value)):
                    self._variable(vars(value), inner, used)
                self._path.pop()
        elif (id(scope), name) not in self._read:
            self._read.add((id(scope), name))
            self._add(name, self._describe(_in_fixed_order(value, scope.get("__file__"))))

    def _source(self, module: str) -> str:
        """Digest a module by its text, since it may not have been imported yet."""
        file = _file_of(module)
        if file and _is_users_file(str(file)) and (0, module) not in self._read:
            self._read.add((0, module))
            self._add(file.name, digest_of_source(file))
            package = module if file.stem == "__init__" else module.rpartition(".")[0]
            for node in ast.walk(_parsed(file)):
                for inner in _imported_by(node, package):
                    self._source(inner)
        return module


def digest(*described: Any) -> str:
    """Hash the `repr` of some values into 16 hexadecimal digits."""
    return hashlib.sha256(repr(described).encode(errors="replace")).hexdigest()[:16]


def digest_of_source(file: Path) -> str:
    """Hash a Python file's syntax tree, so that its comments and layout make no difference."""
    return digest(ast.dump(_parsed(file)))


def is_own(code: Any) -> bool:
    """Say whether a module, a class or a function is the user's, and not an installed package's."""
    if isinstance(code, FunctionType) and not code.__code__.co_filename.startswith("<"):
        return _is_users_file(code.__code__.co_filename)
    module = code if isinstance(code, ModuleType) else sys.modules.get(code.__module__)
    if module is None or module.__name__ == "__main__":
        return True
    place = getattr(module, "__file__", None) or next(iter(getattr(module, "__path__", ())), None)
    return place is not None and _is_users_file(place)


def codes_in(code: CodeType) -> Iterator[CodeType]:
    """Yield a function's code, and that of the functions and classes that it defines."""
    yield code
    for constant in code.co_consts:
        if inspect.iscode(constant):
            yield from codes_in(constant)


def _in_fixed_order(value: Any, file: str | None) -> Any:
    """Names that may have come from a set are sorted, since each process has its own order."""
    if not file or type(value) not in (list, tuple) or {*map(type, value)} != {str}:
        return value
    nodes = [*ast.walk(_parsed(Path(file)))]
    has_sets = any(
        isinstance(node, (ast.Set, ast.SetComp)) or getattr(node, "id", "") in ("set", "frozenset")
        for node in nodes
    )
    lists = (node.elts for node in nodes if isinstance(node, (ast.List, ast.Tuple)))
    written = [[getattr(item, "value", None) for item in items] for items in lists]
    # Where they are written out, a new order is an edit.
    orders = [order for order in written if sorted(map(str, order)) == sorted(value)]
    return (sorted(value), orders) if has_sets else value


def _closed_over(function: Any) -> list[Any]:
    values = []
    for cell in function.__closure__ or () if isinstance(function, FunctionType) else ():
        with suppress(ValueError):  # it is not assigned yet
            values.append(cell.cell_contents)
    return values


def _parsed(file: Path) -> ast.AST:
    try:
        return ast.parse(file.read_bytes())
    except OSError, SyntaxError, ValueError:
        return ast.Constant(None)


def _imported_by(node: ast.AST, package: str) -> Iterator[str]:
    if isinstance(node, ast.Import):
        for alias in node.names:
            yield from _imported(alias.name, 0, (), package)
    elif isinstance(node, ast.ImportFrom):
        yield from _imported(node.module or "", node.level, [a.name for a in node.names], package)


def _imported(module: str, level: int, parts: Collection[str], package: str | None) -> list[str]:
    """List the modules that an import may load."""
    try:
        module = resolve_name("." * level + module, package)
    except ImportError:
        return []
    return [module, *(f"{module}.{part}" for part in parts)]


def _file_of(module: str) -> Path | None:
    """Find a module's source file without importing anything."""
    places, spec = None, None
    for part in module.split("."):
        if (spec := PathFinder.find_spec(part, places)) is None:
            return None
        places = [*(spec.submodule_search_locations or ())]
    return Path(spec.origin) if spec and spec.origin and spec.origin.endswith(".py") else None
