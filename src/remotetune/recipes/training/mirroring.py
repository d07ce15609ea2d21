"""Lets an object stand for its copies in a process for each device, which torch needs."""

import contextlib
import functools
import inspect
import io
import os
import weakref
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, ClassVar, Concatenate, ParamSpec, TypeVar

from remotetune.env_vars import rank_and_world_size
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
    # For a method that is interrupted, the one that takes back what it has done.
    _undone_by: ClassVar[dict[str, str]] = {}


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
        inspect.signature(method).bind(self, *inputs, **named)
        sent = list(map(_listed, inputs)), {key: _listed(one) for key, one in named.items()}
        work = functools.partial(_call, method.__name__, os.getcwd(), *sent)
        try:
            result: T = self._processes.run(work)
        except KeyboardInterrupt:  # They do not hear it, and finish the call.
            if undo := self._undone_by.get(method.__name__):
                self._processes.send(functools.partial(_call, undo, os.getcwd(), (), {}))
            raise
        except Exception:
            if not self._processes.are_in_step():
                self._processes.close()
            raise
        return result

    return call


def _listed(value: Any) -> Any:
    return list(value) if isinstance(value, Iterator) else value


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
