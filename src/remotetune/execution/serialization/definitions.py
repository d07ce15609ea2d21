"""Fixes how cloudpickle sends the functions and classes that cannot be imported by name.

Stored results name `_complete_class`, `_cached`, `_stage` and `_if_importable`; see `migration.py`.
"""

import contextlib
import functools
import inspect
import io
import operator
import os
import pickle
import sys
import types
import typing
import weakref
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import cloudpickle

from remotetune.execution.serialization import classes, object_path, stdlib_reducers

CachedFunction = type(functools.cache(abs))

# The classes that this process has sent. It holds the originals.
_SENT: weakref.WeakSet[type] = weakref.WeakSet()
# What only an annotation names is not worth sending if it is larger than this.
_MAX_ANNOTATION_BYTES = 2**20


@dataclass
class Definitions:
    """The functions and classes that a pickle holds by value."""

    functions: list[types.FunctionType] = field(default_factory=list)
    in_main: dict[str, object] = field(default_factory=dict)

    def reduce(self, value: Any, reduced: Any) -> Any:
        """Improve on `reduced`, which is what cloudpickle makes of `value`."""
        if isinstance(value, _Call):
            return value.function, value.arguments
        if isinstance(value, CachedFunction) and not object_path.is_importable(value):
            reduced = _cached, (value.__wrapped__, value.cache_parameters())
        elif fixed := stdlib_reducers.reduce(value):
            if not isinstance(value, types.FunctionType):
                return fixed
            reduced = fixed
        elif reduced is NotImplemented or len(reduced) < 6:
            return reduced
        elif isinstance(value, types.FunctionType):
            # cloudpickle misses a global that only the body of a nested class uses.
            _, slots = reduced[2]
            slots["__globals__"].update(object_path.globals_used_by(value))
            slots["__globals__"] = self._annotated(value, value.__globals__) | slots["__globals__"]
            self.functions.append(value)
        else:
            reduced = self._reduce_class(value, state=reduced[2], complete=reduced[5])
        name = value.__name__
        if vars(sys.modules["__main__"]).get(name) is value:
            self.in_main[name] = value
        return reduced

    def _reduce_class(self, kind: type, state: Any, complete: Any) -> Any:
        _SENT.add(kind)
        stages = [_Call(_stage, call) for call in classes.stages(kind, state[0])]
        # `typing.get_type_hints` looks for these in the class's module.
        main = vars(sys.modules["__main__"]) if kind.__module__ == "__main__" else {}
        named = self._annotated(kind, main)
        self.in_main |= named
        parts = _Call(operator.itemgetter(1), ([stages, (complete, state), named],))
        return *classes.empty(kind), parts, None, None, _complete_class

    def _annotated(self, owner: Any, scope: Mapping[str, object]) -> dict[str, object]:
        """What its annotations name in text, as far as that can be pickled."""
        found: dict[str, object] = {}
        with contextlib.suppress(NameError, ValueError):  # Since 3.14, reading them runs them.
            for annotation in inspect.get_annotations(owner).values():
                for name in scope.keys() & set(object_path.names_in_annotation(annotation)):
                    found |= _TrialPickler.of(name, scope[name])
        return found

    def install(self, project: str | None, copy: Path) -> None:
        """Put the definitions into a worker's `__main__`, with `__file__` in its project copy."""
        # Plain pickle looks them up there, in `torch.save` and in a process pool.
        vars(sys.modules["__main__"]).update(self.in_main)
        for function in self.functions:
            source = Path(os.path.realpath(function.__globals__.get("__file__") or "/"))
            if project and source.is_relative_to(project):
                function.__globals__["__file__"] = str(copy / source.relative_to(project))


@dataclass(eq=False)
class _Call:
    """Is unpickled as what the function returns."""

    function: Callable[..., object]
    arguments: tuple[Any, ...]


class _WithoutAnnotations(Definitions):
    def _annotated(self, owner: Any, scope: Mapping[str, object]) -> dict[str, object]:
        return {}


class _SmallFile(io.BytesIO):
    def write(self, data: Any) -> int:
        if self.tell() + memoryview(data).nbytes > _MAX_ANNOTATION_BYTES:
            raise OverflowError
        return super().write(data)


class _TrialPickler(cloudpickle.Pickler):  # type: ignore[misc]
    """A call that runs without the names in its annotations must not fail for one of them."""

    def __init__(self, file: _SmallFile) -> None:
        super().__init__(file)
        self.has_definitions = False

    def reducer_override(self, value: Any) -> Any:
        reduced = super().reducer_override(value)
        self.has_definitions |= reduced is not NotImplemented and len(reduced) == 6
        return _WithoutAnnotations().reduce(value, reduced)

    @classmethod
    def of(cls, name: str, value: object) -> dict[str, object]:
        trial = cls(file := _SmallFile())
        try:
            trial.dump(value)
        except Exception:
            return {}
        is_type = isinstance(value, type | types.ModuleType) or typing.get_origin(value)
        if is_type and not trial.has_definitions:
            return {name: _Call(_if_importable, (file.getvalue(),))}
        return {name: value}


def forget_classes() -> None:
    """cloudpickle would give a warm worker's next call the same class, as the last one left it."""
    _SENT.clear()
    cloudpickle.cloudpickle._DYNAMIC_CLASS_TRACKER_BY_ID.clear()


def reduce_code(code: types.CodeType, reduced: Any) -> Any:
    """cloudpickle drops the file's name, and a traceback could then show no source."""
    make, arguments = reduced
    return make, tuple(code.co_filename if part == "<dynamic-code>" else part for part in arguments)


def _complete_class(kind: type, parts: tuple[Callable[[type, Any], None], Any]) -> None:
    """When a class returns, cloudpickle would swap its methods for copies with stale globals."""
    complete, state = parts
    if kind not in _SENT:
        complete(kind, state)


def _stage(function: Callable[..., None], arguments: tuple[Any, ...]) -> None:
    if arguments[0] not in _SENT:
        function(*arguments)


def _if_importable(pickled: bytes) -> object:
    try:
        return pickle.loads(pickled)
    except (ImportError, AttributeError):
        return Any


def _cached(function: Callable[..., object], parameters: dict[str, Any]) -> object:
    return functools.lru_cache(**parameters)(function)
