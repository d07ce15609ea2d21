"""Mends how cloudpickle sends the functions and classes that cannot be imported by name.

Stored results refer to `_complete_class` and `_cached`, so those two keep their names and place.
"""

import functools
import os
import sys
import types
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import cloudpickle

from remotetune.execution.references import globals_used_by, travels_by_name

CachedFunction = type(functools.cache(abs))

# The classes that this process has sent. It holds the originals.
_SENT: weakref.WeakSet[type] = weakref.WeakSet()


@dataclass
class Definitions:
    """The functions and classes that a pickle holds by value."""

    functions: list[types.FunctionType] = field(default_factory=list)
    in_main: dict[str, object] = field(default_factory=dict)

    def reduce(self, value: Any, reduced: Any) -> Any:
        """Improve on `reduced`, which is what cloudpickle makes of `value`."""
        if isinstance(value, CachedFunction) and not travels_by_name(value):
            reduced = _cached, (value.__wrapped__, value.cache_parameters())
        elif reduced is NotImplemented or len(reduced) < 6:
            return reduced
        elif isinstance(value, types.FunctionType):
            # cloudpickle misses a global that only the body of a nested class uses.
            _, slots = reduced[2]
            slots["__globals__"].update(globals_used_by(value))
            self.functions.append(value)
        else:
            _SENT.add(value)
            make, arguments, state, _, _, complete = reduced
            reduced = make, arguments, (complete, state), None, None, _complete_class
        name = value.__name__
        if vars(sys.modules["__main__"]).get(name) is value:
            self.in_main[name] = value
        return reduced

    def settle(self, project: str | None, copy: Path) -> None:
        """Make the definitions at home in a worker."""
        # Plain pickle looks them up there, in `torch.save` and in a process pool.
        vars(sys.modules["__main__"]).update(self.in_main)
        for function in self.functions:
            source = Path(os.path.realpath(function.__globals__.get("__file__") or "/"))
            if project and source.is_relative_to(project):
                function.__globals__["__file__"] = str(copy / source.relative_to(project))


def forget_classes() -> None:
    """cloudpickle would give a warm worker's next call the same class, as the last one left it."""
    _SENT.clear()
    cloudpickle.cloudpickle._DYNAMIC_CLASS_TRACKER_BY_ID.clear()


def reduce_code(code: types.CodeType, reduced: Any) -> Any:
    """cloudpickle drops the file's name, and a traceback could then show no source."""
    make, arguments = reduced
    return make, tuple(code.co_filename if part == "<dynamic-code>" else part for part in arguments)


def _complete_class(kind: type, parts: tuple[Callable[[type, Any], None], Any]) -> None:
    """When a class comes home, cloudpickle would swap its methods for copies with stale globals."""
    complete, state = parts
    if kind not in _SENT:
        complete(kind, state)


def _cached(function: Callable[..., object], parameters: dict[str, Any]) -> object:
    return functools.lru_cache(**parameters)(function)
