"""Keeps the libraries' logs, warnings and bars out of a recipe's output, unless it is verbose."""

import contextlib
import functools
import logging
import threading
import warnings
from collections.abc import Callable, Iterator
from typing import Any, ParamSpec, TypeVar

from remotetune.env_vars import VERBOSE, user_env_vars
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
    """For a recipe that takes no settings, and so has only the environment variable to go by."""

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
    # be in here. So the levels are left alone, and `catch_warnings` would drop those filters.
    disabled, before = logging.root.manager.disable, list(warnings.filters)
    logging.disable(max(disabled, logging.WARNING))
    warnings.simplefilter("default", RemoteTuneWarning, append=True)  # After the user's own.
    warnings.simplefilter("ignore", append=True)
    ours = [one for one in warnings.filters if one not in before]
    try:
        yield
    finally:
        logging.disable(disabled)
        warnings.filters[:] = [one for one in warnings.filters if one not in ours]  # type: ignore[index]
