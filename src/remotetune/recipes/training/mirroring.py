"""Lets an object stand for its copies in a process for each device, which torch needs."""

import contextlib
import functools
import io
import os
import weakref
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, Concatenate, ParamSpec, TypeVar

from remotetune.env_vars import rank_and_world_size
from remotetune.errors import InputError
from remotetune.recipes.messages.oom import explaining_memory_errors
from remotetune.recipes.training.multiprocess import Processes

P = ParamSpec("P")
T = TypeVar("T")
M = TypeVar("M", bound="Mirrored")

# In a device's process, its copy.
_copy: list[Any] = []


class Mirrored:
    # None unless the copies are in other processes.
    _processes: Processes | None = None


def start(owner: Mirrored, make: Callable[[Path | None], object], count: int) -> None:
    """The processes end with `owner`. `make` gets the rendezvous file, if any."""
    owner._processes = processes = Processes(count)
    weakref.finalize(owner, processes.close)
    try:
        processes.run(functools.partial(_make, make))
    except BaseException:
        processes.close()
        raise


def on_every_rank(method: Callable[Concatenate[M, P], T]) -> Callable[Concatenate[M, P], T]:
    @functools.wraps(method)
    def call(self: M, /, *inputs: P.args, **named: P.kwargs) -> T:
        if not self._processes:
            with explaining_memory_errors():
                return method(self, *inputs, **named)
        sent = [list(one) if isinstance(one, Iterator) else one for one in inputs]
        work = functools.partial(_call, method.__name__, os.getcwd(), sent, named)
        try:
            result: T = self._processes.run(work)
        except Exception as error:
            # Bad input is refused by all alike. After anything else, they may be out of step.
            if not isinstance(error, InputError):
                self._processes.close()
            raise
        return result

    return call


def _make(make: Callable[[Path | None], object], rendezvous: Path | None) -> None:
    with _heard_once():
        _copy.append(make(rendezvous))


def _call(name: str, folder: str, inputs: Any, named: Any, _: Path | None) -> Any:
    os.chdir(folder)
    with _heard_once():
        found = getattr(_copy[0], name)
        return found(*inputs, **named) if callable(found) else found


def _heard_once() -> contextlib.AbstractContextManager[object]:
    is_main = not rank_and_world_size()[0]
    return contextlib.nullcontext() if is_main else contextlib.redirect_stderr(io.StringIO())
