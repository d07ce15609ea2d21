"""Makes a worker's process what the caller's was, whatever the call before has made of it."""

import contextlib
import functools
import logging
import os
import signal
import sys
import warnings
from types import ModuleType
from typing import Any

from remotetune.execution.host.system.import_hooks import when_imported
from remotetune.execution.serialization import library_settings, logging_config
from remotetune.execution.serialization.process_state import ProcessState

# Each has a default generator, which its `seed()` starts anew.
_GENERATORS = ("random", "numpy.random", "torch")
# Functions often set how much these say.
_VERBOSE = ("transformers", "datasets", "huggingface_hub", "absl", "jax", "torch")


class ProcessSetup:
    def __init__(self) -> None:
        """Notes how the worker is before its first call, and each library when it is imported."""
        self._state = ProcessState.for_a_program()
        self._argv, self._filters = sys.argv[:], list(warnings.filters)
        self._handlers = {each: signal.getsignal(each) for each in signal.valid_signals()}
        self._at_first: library_settings.Values = {}
        # For each logger of a library, its level before a call first set it.
        self._levels: dict[str, int] = {}
        for library in library_settings.LIBRARIES:
            when_imported(library, functools.partial(self._note, library))
        for library in _VERBOSE:
            when_imported(library, self._note_level)

    def before_load(self, state: ProcessState) -> None:
        """Before, since the project's modules may look as they are imported."""
        self._state = state
        os.umask(state.umask)
        sys.argv[:] = state.argv or self._argv
        for library in list(self._at_first):
            self._set(library)

    def after_load(self) -> None:
        """After, since the caller's set-up came after its imports too."""
        state = self._state
        logging.disable(state.logging_disabled)
        for name, setup in state.loggers.items():
            if setup.library:
                when_imported(setup.library, functools.partial(self._set_level, state, name))
            else:
                logging_config.write(name, setup)
        if state.filters is not None:
            # A category of a library that is not loaded would cost its import.
            _set_filters(
                (action, message, kind, module, line)
                for action, message, (home, name), module, line in state.filters
                if (kind := getattr(sys.modules.get(home), "__dict__", {}).get(name))
            )

    def leave(self) -> None:
        """For a worker that stays."""
        with contextlib.suppress(KeyError, AttributeError):  # Its distribution and layers' names.
            sys.modules["keras"].backend.clear_session(free_memory=False)
        with contextlib.suppress(KeyError, AttributeError, ValueError, TypeError):
            sys.modules["jax"].set_mesh(None)
        self.before_load(ProcessState(self._state.umask))
        signal.setitimer(signal.ITIMER_REAL, 0)
        for number, handler in self._handlers.items():
            if handler is not None and signal.getsignal(number) not in (handler, None):
                signal.signal(number, handler)
        _set_filters(self._filters)
        logging_config.reset()
        for name, logger in logging_config.loggers():
            if name in self._levels:
                logger.setLevel(self._levels[name])
        for name in filter(sys.modules.get, _GENERATORS):
            sys.modules[name].seed()

    def _note(self, library: str, _: ModuleType) -> None:
        self._at_first[library] = library_settings.read(library)
        self._set(library)

    def _note_level(self, library: ModuleType) -> None:
        self._levels[library.__name__] = logging.getLogger(library.__name__).level

    def _set(self, library: str) -> None:
        wanted = self._at_first[library] | self._state.libraries.get(library, {})
        library_settings.write(library, wanted)

    def _set_level(self, state: ProcessState, name: str, _: ModuleType) -> None:
        if state is self._state:  # The library may come only in a later call.
            self._levels.setdefault(name, logging.getLogger(name).level)
            logging_config.write(name, state.loggers[name])


def _set_filters(filters: Any) -> None:
    warnings.resetwarnings()  # This also forgets which warnings have been shown.
    warnings.filters.extend(filters)  # type: ignore[attr-defined]
