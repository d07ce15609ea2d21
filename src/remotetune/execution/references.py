"""Finds how an object is reached from a call, to name it as the user would write it."""

import collections
import contextlib
import dis
import functools
import inspect
import sys
import types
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
    if isinstance(value, types.ModuleType) or travels_by_name(value):
        return
    if isinstance(value, types.FunctionType):
        yield from _names_used_by(value)
    elif isinstance(value, types.MethodType):
        yield from (("self", value.__self__), (path, value.__func__))
    elif isinstance(value, functools.partial):
        yield from (
            (f"{path}.{name}", getattr(value, name)) for name in ("func", "args", "keywords")
        )
    elif isinstance(value, dict):
        yield from ((f"{path}[{key!r}]", item) for key, item in value.items())
    elif isinstance(value, list | tuple | set | frozenset | collections.deque):
        yield from ((f"{path}[{index}]", item) for index, item in enumerate(value))
    for name in (*getattr(value, "__dict__", ()), *getattr(type(value), "__slots__", ())):
        with contextlib.suppress(AttributeError):
            yield f"{path}.{name}", getattr(value, name)
    if not isinstance(value, type):
        yield path, type(value)


def travels_by_name(value: object) -> bool:
    """Whether the host can import this function or class."""
    module, name = (getattr(value, key, None) for key in ("__module__", "__qualname__"))
    if not isinstance(module, str) or not isinstance(name, str) or module == "__main__":
        return False
    return getattr(sys.modules.get(module), name, None) is value


def _names_used_by(function: types.FunctionType) -> Iterator[tuple[str, object]]:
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
