"""Keeps a value that describes the caller's devices from a host that has others.

A global whose lines have no side effects is evaluated again on the host. Any other is refused.
"""

import argparse
import ast
import inspect
import sys
import types
from collections.abc import Mapping
from dataclasses import dataclass, is_dataclass
from typing import Any

from remotetune.errors import SerializationError
from remotetune.execution.serialization import device_analysis
from remotetune.execution.serialization.device_analysis import Line, Origin

_AS_IT_IS = " If it is to go as it is, pass it as an argument."


@dataclass(frozen=True)
class _OnHost:
    """Is unpickled as what these lines make of `name` there."""

    name: str
    source: str
    inputs: dict[str, Any]

    def __reduce__(self) -> tuple[Any, ...]:
        return _evaluate, (self.name, self.source, self.inputs)


def _evaluate(name: str, source: str, inputs: Mapping[str, Any]) -> object:
    namespace = {**inputs, "print": lambda *_, **__: None}
    exec(compile(source, f"<the lines that make {name}>", "exec"), namespace)
    return namespace[name]


class DeviceGlobals:
    def __init__(self, hosts: int) -> None:
        self._hosts = hosts
        self._read: dict[int, dict[str, Origin]] = {}
        self._made: dict[tuple[int, str], _OnHost] = {}

    def rewrite(self, function: types.FunctionType, sent: dict[str, Any]) -> None:
        """`sent` are the globals that are pickled with the function."""
        namespace = function.__globals__
        if not self._may_query(namespace):
            if _has_framework() and namespace.get("__name__") == "__main__":
                _check_values(sent)
            return
        origins = self._origins(namespace)
        if setting := origins.get(device_analysis.PROCESS):
            raise _refusal(device_analysis.PROCESS, setting.query, "")
        for name in sent.keys() & origins.keys():
            # A definition is refused when its own turn comes.
            if not isinstance(sent[name], types.FunctionType | type):
                sent[name] = self._on_host(name, origins[name], namespace)
        code = function.__code__
        if code.co_freevars:
            origins = device_analysis.of_locals(code, namespace, origins, code.co_firstlineno)
        for name in origins.keys() & set(code.co_freevars):
            raise _refusal(name, origins[name].query)
        self._check_definition(function.__name__, origins, code.co_firstlineno)

    def check_class(self, kind: type) -> None:
        namespace = getattr(sys.modules.get(kind.__module__), "__dict__", {})
        if self._may_query(namespace) and namespace.get(kind.__name__) is kind:
            self._check_definition(kind.__name__, self._origins(namespace))

    def check_arguments(self) -> None:
        """Those that the user's line of the call names. Data that was made on a device may go."""
        frame = inspect.currentframe()
        while frame and frame.f_globals.get("__name__", "").startswith("remotetune."):
            frame = frame.f_back
        if not frame or not self._may_query(frame.f_globals):
            return
        at, code = inspect.getframeinfo(frame, 0).positions, frame.f_code
        namespace, values = frame.f_globals, {**frame.f_globals, **frame.f_locals}
        known = self._origins(namespace)
        origins = device_analysis.of_locals(code, namespace, known, frame.f_lineno - 1)
        for node in ast.walk(device_analysis.tree_of(code, namespace)):
            if not (isinstance(node, ast.Call) and at and _end_position(node) == _end_position(at)):
                continue
            arguments = [*node.args, *(each.value for each in node.keywords)]
            for name in device_analysis.names(arguments) & origins.keys():
                if not origins[name].obstacle or _holds_settings(values.get(name)):
                    raise _refusal(name, origins[name].query, "")
            for each in arguments:
                if not isinstance(each, ast.Lambda) and device_analysis.is_query(each, namespace):
                    place = f"{code.co_filename}, line {each.lineno}"
                    raise _refusal("An argument", Line(place, 0, ast.Expr(each)), "")

    def _may_query(self, namespace: Mapping[str, Any]) -> bool:
        return _has_framework() and device_analysis.is_users(namespace)

    def _origins(self, namespace: Mapping[str, Any]) -> dict[str, Origin]:
        if id(namespace) not in self._read:
            self._read[id(namespace)] = device_analysis.of_globals(namespace)
        return self._read[id(namespace)]

    def _check_definition(self, name: str, origins: Mapping[str, Origin], first: int = 0) -> None:
        """A default or a class attribute is evaluated where it is written."""
        statement = origins[name].lines[-1].statement if name in origins else None
        if isinstance(statement, ast.ClassDef | ast.FunctionDef | ast.AsyncFunctionDef):
            start = min(each.lineno for each in (statement, *statement.decorator_list))
            if first in (0, start):
                raise _refusal(f"A default or attribute of {name}", origins[name].query, "")

    def _on_host(self, name: str, origin: Origin, namespace: dict[str, Any]) -> _OnHost:
        if known := self._made.get((id(namespace), name)):
            return known
        # Asking for devices would start JAX before the function can join the other hosts.
        if origin.obstacle or (self._hosts > 1 and "jax" in sys.modules):
            raise _refusal(name, origin.query)
        statements = [line.statement for line in origin.lines]
        used = device_analysis.names(statements) | {"__name__", "__package__"}
        made = self._origins(namespace).keys() & device_analysis.names(statements, ast.Store)
        inputs = {key: namespace[key] for key in (used & namespace.keys()) - made - {name}}
        found = _OnHost(name, "\n".join(map(ast.unparse, statements)), inputs)
        try:  # Something that we have not seen may have changed it, or what it was made of.
            value = _evaluate(name, found.source, inputs)
            is_same = value is namespace[name] or repr(value) == repr(namespace[name])
        except Exception:
            is_same = False
        if not is_same:
            raise _refusal(name, origin.query)
        self._made[id(namespace), name] = found
        return found


def _has_framework() -> bool:
    return any(map(sys.modules.get, device_analysis.FRAMEWORKS))


def _check_values(sent: Mapping[str, Any]) -> None:
    """Python's own prompt and `python -c` keep no source, so only the values can be checked."""
    for name, value in sent.items():
        is_named = isinstance(value, str) and value in ("cpu", "mps")
        if is_named or (type(value).__module__, type(value).__name__) == ("torch", "device"):
            raise SerializationError(
                f"{name} is {value!r}, a device of this machine, and the job's are others.\n"
                f"  Work it out inside the function, which runs on the host.{_AS_IT_IS}"
            )


def _holds_settings(value: object) -> bool:
    return isinstance(value, argparse.Namespace | types.SimpleNamespace) or is_dataclass(value)


def _end_position(node: Any) -> tuple[int, int]:
    return node.end_lineno, node.end_col_offset


def _refusal(what: str, line: Line, other_way: str = _AS_IT_IS) -> SerializationError:
    return SerializationError(
        f"{what} comes from this machine's devices, and the job's are others. See {line}\n"
        f"  Work it out inside the function, which runs on the host.{other_way}"
    )
