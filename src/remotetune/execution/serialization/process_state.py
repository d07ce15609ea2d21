"""The process-wide state that is sent with a call, apart from the environment variables."""

import logging
import os
import sys
import warnings
from dataclasses import dataclass, field
from typing import Self

from remotetune.execution.serialization import library_settings, logging_config

# An entry of `warnings.filters`, with its category by module and name.
Filter = tuple[str, object, tuple[str, str], object, int]


@dataclass(frozen=True)
class ProcessState:
    umask: int
    # None leaves the worker's own.
    argv: list[str] | None = None
    filters: list[Filter] | None = None
    loggers: dict[str, logging_config.Logger] = field(default_factory=dict)
    # The level that `logging.disable` was given.
    logging_disabled: int = logging.NOTSET
    libraries: library_settings.Values = field(default_factory=dict)

    @classmethod
    def for_a_program(cls) -> Self:
        """For a script or a tuning run, which starts as from the caller's shell."""
        os.umask(umask := os.umask(0o077))  # It cannot be read without setting it.
        return cls(umask)

    @classmethod
    def of_this_process(cls) -> Self:
        filters: list[Filter] = [
            (action, message, (kind.__module__, kind.__qualname__), module, line)
            for action, message, kind, module, line in warnings.filters
            if isinstance(kind, type)
        ]
        return cls(
            cls.for_a_program().umask,
            list(sys.argv),
            filters,
            logging_config.read(),
            logging.root.manager.disable,
            library_settings.changed(),
        )
