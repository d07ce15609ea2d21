"""Rebuilds a class that is pickled by value, in the shape that it had.

A class is first made empty, so that its methods can refer to it. cloudpickle's empty class lacks
what cannot be added later: slots, and an enum's members as they were. Stored results refer to the
functions here by name.
"""

import contextlib
import enum
import types
from collections.abc import Iterator
from typing import Any

from cloudpickle import cloudpickle

from remotetune.execution.serialization.object_path import is_importable
from remotetune.execution.serialization.pytrees import FLAX_MARK, registrations

# An instance that a method refers to is rebuilt before its class is complete, and needs these.
_NEEDED_FIRST = (
    *("__new__", "__dataclass_fields__", "__setstate__", "__setitem__"),
    *("__eq__", "__hash__", "__init__"),
)
# An enum fills these as it makes its members.
_MEMBER_TABLES = ("_hashable_values_", "_unhashable_values_", "_unhashable_values_map_")

_Member = tuple[Any, tuple[Any, ...], Any]


def empty(kind: Any) -> tuple[Any, tuple[Any, ...]]:
    """The call that makes the empty class."""
    own = vars(kind)
    namespace = {"__qualname__": kind.__qualname__, "__module__": kind.__module__}
    namespace |= {k: own[k] for k in ("__slots__", "__orig_bases__", FLAX_MARK) if k in own}
    if isinstance(own.get("__dict__"), property):
        namespace["__dict__"] = own["__dict__"]
    identity = cloudpickle._get_or_create_tracker_id(kind)
    arguments = identity, type(kind), kind.__name__, kind.__bases__, namespace
    if not isinstance(kind, enum.EnumType):
        return _make_class, arguments
    named: dict[str, Any] = dict(kind.__members__)
    members = {name: _member(each) for name, each in named.items()}
    return _make_enum, (*arguments, members, getattr(kind, "_boundary_", None))


def stages(kind: Any, attributes: dict[str, Any]) -> list[tuple[Any, tuple[Any, ...]]]:
    """The calls to make before the rest of `attributes`, from which they are taken, is set."""
    if not isinstance(kind, enum.EnumType):
        first = {name: attributes.pop(name) for name in _NEEDED_FIRST if name in attributes}
        return [(_set, (kind, first)), *registrations(kind)]
    members: dict[str, Any] = dict(kind.__members__)
    for name in (*members, *_MEMBER_TABLES):
        attributes.pop(name, None)
    states = {name: object.__getstate__(each) for name, each in members.items()}
    lookup = [(v, m._name_) for v, m in kind._value2member_map_.items() if m._name_ in members]
    return [(_fill_members, (kind, states, lookup))]


def _member(member: Any) -> _Member:
    """The built-in type that a member is made of, that type's arguments, and the value."""
    native: Any = next(
        base
        for base in type(member).__mro__
        if isinstance(vars(base).get("__new__"), types.BuiltinFunctionType)
    )
    if native is object:
        arguments: tuple[Any, ...] = ()
    elif hasattr(native, "__getnewargs__"):
        arguments = native.__getnewargs__(member)
    elif native.__reduce__ is object.__reduce__:
        arguments = (native(member),)
    else:
        arguments = native.__reduce__(member)[1]
    return native, arguments, member._value_


def _make_class(
    identity: str, meta: Any, name: str, bases: tuple[type, ...], namespace: dict[str, Any]
) -> Any:
    """The script's own metaclass and hooks have done their work, and do not run a second time."""
    if (known := cloudpickle._DYNAMIC_CLASS_TRACKER_BY_ID.get(identity)) is not None:
        return known
    # A TypedDict's metaclass refuses the bases that it gave the class.
    maker: Any = type if meta.__name__ == "_TypedDictMeta" else _importable_base(meta)
    prepared = maker.__prepare__(name, bases)
    prepared.update(namespace)
    with _without_hooks(bases):
        kind = maker.__new__(meta, name, bases, prepared)
        maker.__init__(kind, name, bases, prepared)
    return cloudpickle._lookup_class_or_track(identity, kind)


def _make_enum(
    identity: str,
    meta: Any,
    name: str,
    bases: tuple[type, ...],
    namespace: dict[str, Any],
    members: dict[str, _Member],
    boundary: enum.FlagBoundary | None,
) -> Any:
    """The enum's own `__new__` and `__init__` took arguments that nothing has kept."""
    if (known := cloudpickle._DYNAMIC_CLASS_TRACKER_BY_ID.get(identity)) is not None:
        return known
    waiting = iter(members.values())

    def new(kind: type, *ignored: object) -> object:
        native, arguments, value = next(waiting)
        member = native.__new__(kind, *arguments)
        if native.__init__ is not object.__init__:
            native.__init__(member, *arguments)
        object.__setattr__(member, "_value_", value)
        return member

    maker = _importable_base(meta)
    prepared = maker.__prepare__(name, bases)
    making = {"__new__": new, "__init__": lambda *ignored: None} if members else {}
    prepared.update(namespace | making | dict.fromkeys(members))
    with _without_hooks(bases):
        kind = maker.__new__(meta, name, bases, prepared, boundary=boundary)
    if members:
        del kind.__init__, kind.__new_member__
    return cloudpickle._lookup_class_or_track(identity, kind)


def _fill_members(kind: Any, states: dict[str, Any], lookup: list[tuple[object, str]]) -> None:
    for name, state in states.items():
        for part in state if isinstance(state, tuple) else [state]:
            for attribute, value in (part or {}).items():
                object.__setattr__(kind.__members__[name], attribute, value)
    kind._value2member_map_.update((value, kind.__members__[name]) for value, name in lookup)


def _set(kind: type, attributes: dict[str, Any]) -> None:
    for name, value in attributes.items():
        setattr(kind, name, value)


def _importable_base(meta: type) -> Any:
    return next(base for base in meta.__mro__ if is_importable(base))


@contextlib.contextmanager
def _without_hooks(bases: tuple[type, ...]) -> Iterator[None]:
    hooks = {
        owner: vars(owner)["__init_subclass__"]
        for base in bases
        for owner in base.__mro__
        if "__init_subclass__" in vars(owner) and not is_importable(owner)
    }
    for owner in hooks:
        type.__delattr__(owner, "__init_subclass__")
    try:
        yield
    finally:
        for owner, hook in hooks.items():
            type.__setattr__(owner, "__init_subclass__", hook)
