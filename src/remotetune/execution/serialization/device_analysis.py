"""Reads a script for the names whose values come from the devices of the machine that runs it."""

import ast
import functools
import inspect
import linecache
import logging
import sys
import types
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

FRAMEWORKS = ("torch", "jax", "tensorflow", "keras")
# The frameworks' functions that query this machine's devices.
_QUERIES = {
    *("is_available", "is_bf16_supported", "device_count", "current_accelerator"),
    *("get_device_name", "get_device_capability", "get_device_properties", "mem_get_info"),
    *("devices", "local_devices", "local_device_count", "default_backend", "process_count"),
    *("make_mesh", "create_device_mesh", "list_physical_devices", "list_devices"),
    "DataParallel",
}
# These set a device for the whole process. What they were given goes by this name.
_SETTERS = ("set_default_device", "set_default_tensor_type", "set_mesh", "set_distribution")
PROCESS = "The process's default device"
# What can be called again with no other effect than its value.
_PURE = (_QUERIES - {"DataParallel"}) | {
    *("len", "min", "max", "sum", "any", "all", "int", "float", "bool", "str", "round", "print"),
    *("tuple", "list", "dict", "range", "hasattr", "getattr", "ceil", "floor", "sqrt", "isqrt"),
    *("device", "array", "asarray", "reshape", "lower", "startswith", "is_built", "info"),
    *("Mesh", "NamedSharding", "PartitionSpec", "P", "DeviceMesh"),
}
_PLAIN = (ast.Assign, ast.AnnAssign, ast.AugAssign, ast.If, ast.Expr, ast.Pass, ast.Return)
_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)


@dataclass(frozen=True)
class Line:
    # Such as "train.py, line 7".
    place: str
    order: int
    statement: ast.stmt

    def __str__(self) -> str:
        return f"{self.place}: {ast.unparse(self.statement).splitlines()[0][:200]}"


@dataclass(frozen=True)
class Origin:
    """The lines that lead from a device query to a name's value, in order."""

    lines: tuple[Line, ...]
    # The one with the query.
    query: Line
    # The first that cannot be run again without side effects, if there is one.
    obstacle: Line | None


def is_users(namespace: Mapping[str, Any]) -> bool:
    file = namespace.get("__file__")
    is_ours = namespace.get("__name__", "").partition(".")[0] == "remotetune"
    if not file:
        return "In" in namespace
    return not (is_ours or "-packages/" in file or file.startswith(f"{sys.base_prefix}/lib/"))


def of_globals(namespace: Mapping[str, Any], seen: tuple[str, ...] = ()) -> dict[str, Origin]:
    """For a module or a notebook, as far as it has run. `seen` are the modules that import it."""
    reader = _Reader(namespace, seen)
    if file := namespace.get("__file__"):
        text = "".join(linecache.getlines(file))
        reader.read(_parsed(text).body, file, until=_line_reached(namespace))
    else:
        *earlier, running = namespace["In"] or [""]
        for number, cell in enumerate(earlier):
            reader.read(_cell(cell), f"cell {number}")
        reader.read(_cell(running), f"cell {len(earlier)}", until=_line_reached(namespace))
    return reader.origins


def of_locals(
    code: types.CodeType, namespace: Mapping[str, Any], known: Mapping[str, Origin], line: int
) -> dict[str, Origin]:
    """For the functions around a line of this code, beside the globals that are `known`."""
    reader = _Reader(namespace, ())
    reader.origins = dict(known)
    for node in ast.walk(tree_of(code, namespace)):
        if isinstance(node, _FUNCTIONS) and node.lineno < line <= (node.end_lineno or 0):
            reader.enter(node, code.co_filename, until=line + 1)
    return reader.origins


def is_query(node: ast.AST, namespace: Mapping[str, Any]) -> bool:
    """Whether this expression is itself no more than a device query."""
    reader = _Reader(namespace, ())
    return reader.depends([node]) and reader.is_pure(node)


def tree_of(code: types.CodeType, namespace: Mapping[str, Any]) -> ast.Module:
    """Of the file or the cell that holds this code."""
    return _parsed("".join(linecache.getlines(code.co_filename, dict(namespace))))


def names(nodes: Iterable[ast.AST], context: type = ast.Load) -> set[str]:
    found = (each for node in nodes for each in ast.walk(node) if isinstance(each, ast.Name))
    return {each.id for each in found if isinstance(each.ctx, context)}


@functools.lru_cache(maxsize=1024)
def _parsed(text: str) -> ast.Module:
    try:
        return ast.parse(text)
    except (SyntaxError, ValueError):  # A notebook keeps the cells that failed too.
        return ast.Module([], [])


def _cell(text: str) -> list[ast.stmt]:
    """IPython keeps a cell under `%%time` or `%%capture` as a call, with the code as text."""
    match body := _parsed(text).body:
        case [ast.Expr(ast.Call(ast.Attribute(attr="run_cell_magic"), [_, _, ast.Constant(code)]))]:
            return _parsed(str(code)).body
    return body


def _line_reached(namespace: Mapping[str, Any]) -> int:
    frame = inspect.currentframe()
    while frame and not (frame.f_globals is namespace and frame.f_code.co_name == "<module>"):
        frame = frame.f_back
    return frame.f_lineno if frame else sys.maxsize


class _Reader:
    def __init__(self, namespace: Mapping[str, Any], seen: tuple[str, ...]) -> None:
        self._namespace = namespace
        self._seen = (*seen, namespace.get("__name__", ""))
        self._count = 0
        self.origins: dict[str, Origin] = {}
        # For the other names, the lines that have assigned them, for a later one to build on.
        self._assigned: dict[str, list[Line]] = {}

    def read(
        self, body: list[ast.stmt], file: str, until: int = sys.maxsize, surely: bool = True
    ) -> None:
        """Without `surely`, the statements may not have run."""
        for statement in body:
            if statement.lineno > until:
                return
            self._count += 1
            line = Line(f"{file}, line {statement.lineno}", self._count, statement)
            blocks, is_over = _blocks(statement), (statement.end_lineno or 0) < until
            if isinstance(statement, ast.ImportFrom):
                self._import(line, statement)
            elif not blocks or (is_over and self.is_pure(statement)):
                if is_over:
                    self._record(line, [statement], surely=surely)
            elif isinstance(statement, ast.If) and "__name__" in names([statement.test]):
                self.read(statement.body, file, until, surely)
            else:
                if isinstance(statement, ast.For) and not self.depends([statement.iter]):
                    for name in names([statement.target], ast.Store):
                        self.origins.pop(name, None)
                for block in blocks:
                    self.read(block, file, until, surely=False)
                if isinstance(statement, ast.If) and self.depends([statement.test]):
                    self._record(line, [statement.test], surely=False)

    def enter(
        self, function: ast.FunctionDef | ast.AsyncFunctionDef, file: str, until: int = sys.maxsize
    ) -> None:
        for argument in ast.walk(function.args):
            self.origins.pop(getattr(argument, "arg", ""), None)
        self.read(function.body, file, until)

    def _record(self, line: Line, parts: list[ast.AST], *, surely: bool) -> None:
        statement = line.statement
        if isinstance(statement, _FUNCTIONS):
            parts = [statement.args]
        elif isinstance(statement, ast.ClassDef):
            parts = [each for each in statement.body if not isinstance(each, _FUNCTIONS)]
        made, changed = self._targets(statement)
        # One that may leave a name as it is also depends on that name's value from before.
        replaced = made if surely and not isinstance(statement, ast.If | ast.AugAssign) else set()
        before = names(parts) | (made - replaced) | changed
        sources = [self.origins[name] for name in before & self.origins.keys()]
        if not self.depends(parts):
            for name in made:
                earlier = [] if name in replaced else self._assigned.get(name, [])
                self._assigned[name] = [*earlier, line]
            for name in replaced:
                self.origins.pop(name, None)
            if not (made := (made - replaced) & self.origins.keys()):
                return
            changed = set()
        kept = (made - replaced) - self.origins.keys()
        starts = [each for name in kept for each in self._assigned.get(name, [])]
        lines = {line, *starts, *(x for each in sources for x in each.lines)}
        is_plain = surely and not changed and self.is_pure(statement)
        obstacles = [*(each.obstacle for each in sources), None if is_plain else line]
        obstacles += [each for each in starts if not self.is_pure(each.statement)]
        origin = Origin(
            tuple(sorted(lines, key=lambda each: each.order)),
            min((line, *(each.query for each in sources)), key=lambda each: each.order),
            next(filter(None, obstacles), None),
        )
        self.origins |= dict.fromkeys(made | changed, origin)

    def _import(self, line: Line, statement: ast.ImportFrom) -> None:
        package = self._namespace.get("__package__") or ""
        base = package.rsplit(".", statement.level - 1)[0] if statement.level else ""
        theirs = self._of_module(sys.modules.get(".".join(filter(None, [base, statement.module]))))
        for alias in statement.names:
            self.origins.pop(alias.asname or alias.name, None)
            for name in theirs.keys() & {alias.name} if alias.name != "*" else theirs:
                self.origins[alias.asname or name] = Origin((line,), line, None)

    def _of_module(self, module: object) -> dict[str, Origin]:
        if not isinstance(module, types.ModuleType) or module.__name__ in self._seen:
            return {}
        return of_globals(vars(module), self._seen) if is_users(vars(module)) else {}

    def _targets(self, statement: ast.stmt) -> tuple[set[str], set[str]]:
        """The names that it binds, and those of the objects that it may change."""
        if isinstance(statement, (*_FUNCTIONS, ast.ClassDef)):
            return {statement.name}, set()
        changed = set()
        for node in ast.walk(statement):
            if isinstance(node, ast.Expr) and isinstance(node.value, ast.Call):
                if isinstance(node.value.func, ast.Attribute):
                    changed.add(_root(node.value.func))
            elif isinstance(node, ast.Attribute | ast.Subscript) and type(node.ctx) is ast.Store:
                changed.add(_root(node))
        kept = (types.ModuleType, logging.Logger)  # Those are not pickled by value.
        calls = (each for each in ast.walk(statement) if isinstance(each, ast.Call))
        changed |= {PROCESS for each in calls if _last(each.func) in _SETTERS}
        changed = {x for x in changed if x and not isinstance(self._namespace.get(x), kept)}
        inner = (each for each in ast.walk(statement) if isinstance(each, ast.comprehension))
        return names([statement], ast.Store) - names(inner, ast.Store), changed

    def depends(self, parts: list[ast.AST]) -> bool:
        if names(parts) & self.origins.keys():
            return True
        return any(self._is_query(node) for part in parts for node in ast.walk(part))

    def _is_query(self, node: ast.AST) -> bool:
        if isinstance(node, ast.Attribute) and isinstance(node.value, ast.Name):
            return node.attr in self._of_module(self._namespace.get(node.value.id))
        if not isinstance(node, ast.Call):
            return False
        root = self._namespace.get(_root(node.func))
        home: object = root.__name__ if isinstance(root, types.ModuleType) else None
        home = home or (root is None and _root(node.func))  # A function may import it itself.
        package = str(home or (callable(root) and getattr(root, "__module__", ""))).split(".")[0]
        if package in FRAMEWORKS:
            name = self._name_of(node.func)
            return name in _QUERIES and (name != "DataParallel" or package == "keras")
        if not (found := self._within(node)):
            return False
        within, definition = found
        within.enter(definition, "")
        returns = [each for each in ast.walk(definition) if isinstance(each, ast.Return)]
        branches = (each for each in ast.walk(definition) if isinstance(each, ast.If))
        tests = [x.test for x in branches if any(each in ast.walk(x) for each in returns)]
        return within.depends([*returns, *tests])

    def _within(self, call: ast.Call) -> "tuple[_Reader, ast.FunctionDef] | None":
        """If it calls a function of the user's: a reader for that, and its text."""
        function = self._called(call.func)
        if not (isinstance(function, types.FunctionType) and is_users(function.__globals__)):
            return None
        code, key = function.__code__, f"{function.__module__}.{function.__qualname__}"
        within = _Reader(function.__globals__, (*self._seen, key))
        within.origins = dict(self.origins) if function.__globals__ is self._namespace else {}
        for node in () if key in self._seen else tree_of(code, function.__globals__).body:
            if isinstance(node, ast.FunctionDef) and node.lineno == code.co_firstlineno:
                return within, node
        return None

    def _called(self, function: ast.expr) -> object:
        if isinstance(function, ast.Name):
            return self._namespace.get(function.id)
        owner = self._called(function.value) if isinstance(function, ast.Attribute) else None
        return vars(owner).get(_last(function)) if isinstance(owner, types.ModuleType) else None

    def _name_of(self, function: ast.expr) -> str:
        """Its own, also if it was imported under another."""
        found = self._called(function) if isinstance(function, ast.Name) else None
        own = getattr(found, "__name__", "") if inspect.isroutine(found) else ""
        return own or _last(function)

    def is_pure(self, statement: ast.AST) -> bool:
        for node in ast.walk(statement):
            if isinstance(node, ast.stmt) and not isinstance(node, _PLAIN):
                return False
            if isinstance(node, ast.Await) or (isinstance(node, ast.Call) and self._impure(node)):
                return False
        return True

    def _impure(self, call: ast.Call) -> bool:
        if found := self._within(call):
            return not all(map(found[0].is_pure, found[1].body))
        return self._name_of(call.func) not in _PURE


def _blocks(statement: ast.stmt) -> list[list[ast.stmt]]:
    if isinstance(statement, (*_FUNCTIONS, ast.ClassDef)):
        return []
    inner = (*getattr(statement, "handlers", ()), *getattr(statement, "cases", ()))
    own = (getattr(statement, name, []) for name in ("body", "orelse", "finalbody"))
    return [block for block in (*own, *(each.body for each in inner)) if block]


def _root(node: ast.AST) -> str:
    while isinstance(node, ast.Attribute | ast.Subscript):
        node = node.value
    return node.id if isinstance(node, ast.Name) else ""


def _last(function: ast.expr) -> str:
    return str(getattr(function, "attr", None) or getattr(function, "id", ""))
