"""Reduces the standard library's objects that come with a class and that cloudpickle gets wrong.

Stored results refer to the functions here by name.
"""

import dataclasses
import enum
import functools
import types
import typing
import weakref
from typing import Any

from cloudpickle import cloudpickle

from remotetune.execution.serialization.object_path import is_importable

# These are compared by identity.
_MARKERS = {
    id(getattr(dataclasses, name)): name for name in ("MISSING", "KW_ONLY", "_HAS_DEFAULT_FACTORY")
}
_ALIAS: Any = getattr(typing, "TypeAliasType", None)
_BY_NAME = (typing.NewType, typing.ParamSpec, typing.TypeVarTuple, *filter(None, [_ALIAS]))
_WEAK = (weakref.WeakKeyDictionary, weakref.WeakValueDictionary)
_DISPATCHING = typing.cast(types.FunctionType, functools.singledispatch(abs)).__code__


def reduce(value: Any) -> Any:
    """None for any other object."""
    kind = type(value)
    if id(value) in _MARKERS:
        return getattr, (dataclasses, _MARKERS[id(value)])
    if kind is types.FunctionType and value.__code__ is _DISPATCHING and not is_importable(value):
        parts = {name: getattr(value, name) for name in functools.WRAPPER_ASSIGNMENTS[:4]}
        state = dict(value.registry), parts
        return functools.singledispatch, (value.__wrapped__,), state, None, None, _register
    if issubclass(kind, enum.Enum) and not is_importable(kind):
        # A value may not equal its own copy.
        is_named = kind.__members__.get(value._name_) is value
        return (getattr, (kind, value._name_)) if is_named else None
    if issubclass(kind, functools.cached_property):
        without_lock = {name: each for name, each in vars(value).items() if name != "lock"}
        return _property, (kind, functools.cached_property, value.func), without_lock
    if issubclass(kind, property) and kind is not property and hasattr(value, "__dict__"):
        return _property, (kind, property, value.fget, value.fset, value.fdel), vars(value)
    if kind is typing.TypeVar and _ALIAS and not is_importable(value):
        return _of_variable(value)
    if kind in _WEAK:
        return kind, (), None, None, iter(list(value.items()))
    if issubclass(kind, _BY_NAME) and not is_importable(value):
        return _of_typing(value)
    return None


def _of_typing(value: Any) -> Any:
    """Pickle would look for these in the worker's main module."""
    name = value.__name__
    if isinstance(value, typing.NewType):
        return typing.NewType, (name, value.__supertype__), vars(value)
    if isinstance(value, typing.ParamSpec | typing.TypeVarTuple):
        return type(value), (name,)
    make = functools.partial(_ALIAS, type_params=value.__type_params__)
    return make, (name, value.__value__)


def _of_variable(value: Any) -> Any:
    """cloudpickle knows only the settings that Python 3.11 has."""
    names = ["bound", "covariant", "contravariant", "infer_variance"]
    names += ["default"] * (hasattr(value, "has_default") and value.has_default())
    settings = {name: getattr(value, f"__{name}__") for name in names}
    identity = cloudpickle._get_or_create_tracker_id(value)
    return _variable, (identity, value.__name__, value.__constraints__, settings)


def _variable(identity: str, name: str, among: tuple[Any, ...], settings: dict[str, Any]) -> Any:
    make: Any = typing.TypeVar
    return cloudpickle._lookup_class_or_track(identity, make(name, *among, **settings))


def _register(function: Any, state: tuple[dict[type, Any], dict[str, Any]]) -> None:
    registry, parts = state
    for kind, implementation in registry.items():
        function.register(kind, implementation)
    for name, part in parts.items():
        setattr(function, name, part)


def _property(kind: Any, base: Any, *functions: object) -> object:
    made = base.__new__(kind)
    base.__init__(made, *functions)
    return made
