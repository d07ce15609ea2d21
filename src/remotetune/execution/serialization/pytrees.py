"""Registers a class that is pickled by value with JAX and Flax, as it was in its own process.

Stored results refer to the functions here by name.
"""

import abc
import inspect
import sys
import typing
from typing import Any

from remotetune.execution.serialization.object_path import is_importable

# With this in its namespace, Flax passes over a class. It would register the empty one.
FLAX_MARK = "_flax_dataclass"


def registrations(kind: type) -> list[tuple[Any, tuple[Any, ...]]]:
    """The calls to make once the class has its fields."""
    entry = getattr(sys.modules.get("jax._src.tree_util"), "_registry", {}).get(kind)
    if not entry or (FLAX_MARK not in vars(kind) and _registers_itself(kind)):
        return []
    flatten = entry.to_iter
    known = inspect.getclosurevars(flatten).nonlocals if inspect.isfunction(flatten) else {}
    if {"data_fields", "meta_fields"} <= known.keys():
        how = "register_dataclass", list(known["data_fields"]), list(known["meta_fields"])
        calls: list[Any] = [(_register, (kind, "jax.tree_util", *how))]
    else:
        calls = [(_register, (kind, "jax.tree_util", "register_pytree_node", *entry))]
    if FLAX_MARK in vars(kind):
        converters = sys.modules["flax.serialization"]._STATE_DICT_REGISTRY[kind]
        register = "flax.serialization", "register_serialization_state"
        calls.append((_register, (kind, *register, *converters)))
    return calls


def _registers_itself(kind: type) -> bool:
    """A library's base class does so on the host too."""
    bases = (base for base in kind.__mro__[1:-1] if base is not typing.Generic)
    has_hook = any("__init_subclass__" in vars(base) and is_importable(base) for base in bases)
    return has_hook or (type(kind) not in (type, abc.ABCMeta) and is_importable(type(kind)))


def _register(kind: type, module: str, function: str, *arguments: Any) -> None:
    try:
        getattr(__import__(module, fromlist=[function]), function)(kind, *arguments)
    except ImportError:  # Where the library is not, nothing needs to know.
        pass
    except ValueError as error:  # The class may come a second time, in another result.
        if "already registered" not in str(error) and "Duplicate" not in str(error):
            raise
