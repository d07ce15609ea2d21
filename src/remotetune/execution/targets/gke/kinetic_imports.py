"""Loads Kinetic when it is needed, and keeps it from taking over the caller's logging."""

import contextlib
import functools
import importlib
import logging
import threading
from collections.abc import Iterator
from typing import Any

# For the end of a message that advises `kinetic up` or `kinetic pool`.
WHICH_CLI = (
    "  Use the CLI of Kinetic's commit b6242f3, as docs/targets/gke.md shows: that of 0.0.4 "
    "turns spot pools into on-demand ones."
)

_lock = threading.RLock()


@functools.cache
def kinetic(module: str) -> Any:
    with keeping_logging():
        return importlib.import_module(f"kinetic.{module}")


@contextlib.contextmanager
def keeping_logging() -> Iterator[None]:
    """Kinetic sets up the root logger and absl's on import, and absl the root's when it logs."""
    from absl import logging as absl

    with _lock:
        verbosity = absl.get_verbosity()
        loggers = (logging.getLogger(), absl.get_absl_logger())
        before = [(each, each.handlers[:], each.level, each.propagate) for each in loggers]
        try:
            yield
        finally:
            absl.set_verbosity(verbosity)
            for logger, handlers, level, propagate in before:
                logger.handlers, logger.propagate = handlers, propagate
                logger.setLevel(level)
