"""Settings that name functions: as objects in Python, and as text in a file or a flag."""

import functools
import re
from collections.abc import Callable
from typing import Annotated, Any

from pydantic import BeforeValidator, PlainSerializer

from remotetune.recipes.config.sections import separated

Function = Callable[..., Any]
# The settings of this kind.
SETTINGS = ("rewards", "tools", "metrics", "callbacks")


def name_of(function: Function | str) -> str:
    """As it is logged."""
    if isinstance(function, str):
        name = re.split(r"[:.]", function)[-1] if ":" in function else function.lower()
    else:
        function = unwrapped(function)
        name = getattr(function, "__name__", type(function).__name__)
    return re.sub(r"\W+", "", name)


def as_text(function: Function | str) -> str:
    """As config.json has it. That finds the function again if it is at the top of a module."""
    if isinstance(function, str):
        return function
    if isinstance(function, functools.partial) or not hasattr(function, "__qualname__"):
        return f"<object>:{name_of(function)}"
    return f"{function.__module__}:{function.__qualname__}"


def unwrapped(function: Function) -> Function:
    while isinstance(function, functools.partial):
        function = function.func
    return function


def _listed(value: object) -> object:
    values = [value] if callable(value) else separated(value)
    if not isinstance(values, list | tuple) or not all(
        callable(one) or (one and isinstance(one, str)) for one in values
    ):
        raise ValueError("should be a list of functions, or of names such as file.py:name")
    return values


Functions = Annotated[
    tuple[str | Function, ...],
    BeforeValidator(_listed, list[str] | str),
    PlainSerializer(lambda given: list(map(as_text, given))),
]
