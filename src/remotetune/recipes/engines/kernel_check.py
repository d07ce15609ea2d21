"""Tries a kernel before its first use, and gives way to the plain way if it fails."""

from collections.abc import Callable, Iterable

from remotetune.recipes.messages.error_text import first_line
from remotetune.recipes.messages.notices import notice
from remotetune.recipes.messages.oom import is_out_of_memory

# The relative error that 16 bits can explain.
_TOLERANCE = 0.03


def passes(name: str, errors: Callable[[], Iterable[float]]) -> bool:
    """`errors` runs the kernel, and gives each result's relative distance from the plain one."""
    try:
        if not all(error <= _TOLERANCE for error in errors()):
            raise ArithmeticError("its results differ from the plain ones")
    except Exception as error:  # Each layer of the compiler has errors of its own.
        if is_out_of_memory(error):
            raise
        notice(f"{name} cannot run here, so a step takes longer: {first_line(error)}")
        return False
    return True
