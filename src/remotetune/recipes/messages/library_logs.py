"""Keeps the libraries' logs, warnings and bars out of a recipe's output, unless it is verbose."""

import contextlib
import functools
import logging
import os
import sys
import threading
import warnings
from collections.abc import Callable, Iterator
from typing import Any, ParamSpec, TypeVar

from remotetune.env_vars import VERBOSE, rank_and_world_size, user_env_vars
from remotetune.errors import RemoteTuneWarning

P = ParamSpec("P")
T = TypeVar("T")

# Logging is the whole process's, so of recipes in several threads the last to end restores it.
_lock = threading.Lock()
_holders: list[None] = []
_undo = contextlib.ExitStack()


@contextlib.contextmanager
def quiet(verbose: bool = False) -> Iterator[None]:
    """Errors are still logged."""
    if verbose:
        yield
        return
    with _lock:
        if not _holders:
            _undo.enter_context(_silence())
        _holders.append(None)
    try:
        yield
    finally:
        with _lock:
            _holders.pop()
            if not _holders:
                _undo.close()


def quietly(recipe: Callable[P, T]) -> Callable[P, T]:
    """For a recipe that takes no settings, and so has only the variable to go by."""

    @functools.wraps(recipe)
    def call(*args: P.args, **kwargs: P.kwargs) -> T:
        with quiet(user_env_vars().get(VERBOSE, "").lower() in ("1", "true", "yes", "on")):
            return recipe(*args, **kwargs)

    return call


@contextlib.contextmanager
def without_loading_bars() -> Iterator[None]:
    """Hides transformers' own bars while it is `quiet`. A download keeps its bar."""
    from transformers.utils import logging

    def hidden(make: Callable[..., object], args: Any, kwargs: dict[str, Any]) -> object:
        return make(*args, **{**kwargs, "disable": True} if _holders else kwargs)

    previous = logging.set_tqdm_hook(hidden)
    try:
        yield
    finally:
        logging.set_tqdm_hook(previous)


@contextlib.contextmanager
def _silence() -> Iterator[None]:
    # Libraries set their loggers' levels and add warning filters when they are imported, which may
    # be in here. These two switches are above both, and leave both as the libraries made them.
    disabled, show = logging.root.manager.disable, warnings.showwarning

    def show_ours(message: Warning | str, category: type[Warning], *rest: Any, **more: Any) -> None:
        if issubclass(category, RemoteTuneWarning):
            show(message, category, *rest, **more)

    logging.disable(max(disabled, logging.WARNING))
    warnings.showwarning = show_ours
    try:
        with _without_native_prints():
            yield
    finally:
        logging.disable(disabled)
        warnings.showwarning = show


@contextlib.contextmanager
def _without_native_prints() -> Iterator[None]:
    """Gloo prints a line from C++ for each process of each group. Python's prints still show."""
    stdout = sys.__stdout__
    if rank_and_world_size()[1] == 1 or not stdout or sys.stdout is not stdout:
        yield
        return
    stdout.flush()
    with open(os.dup(1), "w", 1, stdout.encoding) as real:
        with open(os.devnull, "w") as nothing:
            os.dup2(nothing.fileno(), 1)
        try:
            with contextlib.redirect_stdout(real):
                yield
        finally:
            os.dup2(real.fileno(), 1)
