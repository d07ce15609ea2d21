"""Finds how an object is reached from a call, to name it as the user would write it."""

import ast
import collections
import contextlib
import dis
import functools
import inspect
import sys
import types
import typing
from collections.abc import Iterator, Mapping

_GLOBAL_READS = ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_FROM_DICT_OR_GLOBALS")


def path_to(wanted: object, roots: Mapping[str, object]) -> str | None:
    """The shortest expression, such as `cfg.db.lock`, that leads from a root to `wanted`."""
    queue = collections.deque(roots.items())
    seen: dict[int, object] = {}
    while queue:
        path, value = queue.popleft()
        if value is wanted:
            return path
        if id(value) not in seen and not isinstance(value, str | bytes | int | float):
            seen[id(value)] = value
            queue.extend(_parts(path, value))
    return None


def globals_used_by(function: types.FunctionType) -> dict[str, object]:
    available = function.__globals__
    return {name: available[name] for name in _names_in(function.__code__) if name in available}


def _parts(path: str, value: object) -> Iterator[tuple[str, object]]:
    if isinstance(value, types.ModuleType) or is_importable(value):
        return
    if isinstance(value, types.FunctionType):
        yield from names_used_by(value)
    elif isinstance(value, types.MethodType):
        yield from (("self", value.__self__), (path, value.__func__))
    elif isinstance(value, functools.partial):
        yield from ((f"{path}.{x}", getattr(value, x)) for x in ("func", "args", "keywords"))
    elif isinstance(value, dict):
        yield from ((f"{path}[{key!r}]", item) for key, item in value.items())
    elif isinstance(value, list | tuple | set | frozenset | collections.deque):
        yield from ((f"{path}[{index}]", item) for index, item in enumerate(value))
    for name in (*getattr(value, "__dict__", ()), *getattr(type(value), "__slots__", ())):
        with contextlib.suppress(AttributeError):
            yield f"{path}.{name}", getattr(value, name)
    if not isinstance(value, type):
        yield path, type(value)


def is_importable(value: object) -> bool:
    """Whether the host can import this function or class."""
    module = getattr(value, "__module__", None)
    name = getattr(value, "__qualname__", None) or getattr(value, "__name__", None)
    if not isinstance(module, str) or not isinstance(name, str) or module == "__main__":
        return False
    found: object = sys.modules.get(module)
    for part in name.split("."):
        found = getattr(found, part, None)
    return found is value


def names_in_annotation(annotation: object) -> Iterator[str]:
    """The names in those parts of it that are text, and are looked up only when someone asks."""
    if isinstance(annotation, typing.ForwardRef):
        annotation = annotation.__forward_arg__
    if isinstance(annotation, str):
        with contextlib.suppress(SyntaxError):
            yield from _names_below(ast.parse(annotation.strip(), mode="eval"))
    elif (origin := typing.get_origin(annotation)) is not typing.Literal:
        parts = annotation if type(annotation) is list else typing.get_args(annotation)
        for part in parts[:1] if origin is typing.Annotated else parts:
            yield from names_in_annotation(part)


def _names_below(node: ast.AST) -> Iterator[str]:
    """A `Literal`'s text and a description name nothing, even if a global is called the same."""
    match node:
        case ast.Constant(str(text)):
            yield from names_in_annotation(text)
        case ast.Subscript(of) if not ast.unparse(of).endswith(("Literal", "Annotated")):
            yield from (name for part in (of, node.slice) for name in _names_below(part))
        case ast.Name() | ast.Subscript() | ast.Call():
            yield from (each.id for each in ast.walk(node) if isinstance(each, ast.Name))
        case _:
            yield from (name for part in ast.iter_child_nodes(node) for name in _names_below(part))


def names_used_by(function: types.FunctionType) -> Iterator[tuple[str, object]]:
    yield from globals_used_by(function).items()
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # The cell is still empty.
            yield name, cell.cell_contents
    for name, parameter in inspect.signature(function).parameters.items():
        yield name, parameter.default


def _names_in(code: types.CodeType) -> Iterator[str]:
    for instruction in dis.get_instructions(code):
        if instruction.opname in _GLOBAL_READS and not instruction.argval.startswith("__"):
            yield instruction.argval
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _names_in(constant)
