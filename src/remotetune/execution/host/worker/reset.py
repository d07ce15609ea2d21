"""Resets a warm worker between calls, or says why it cannot be reused."""

import contextlib
import gc
import importlib
import io
import linecache
import os
import sys
import sysconfig
import threading
from collections.abc import Iterable, Mapping
from importlib.machinery import EXTENSION_SUFFIXES

from remotetune.execution.serialization import definitions

# JAX sets these when it is imported, for a runtime that a later call may be the first to start.
_SET_BY_JAX = ("TPU_", "LIBTPU_", "TF_")


class WorkerReset:
    def __init__(self) -> None:
        """Notes how the worker is before its first call."""
        self._path = sys.path[:]
        self._main = dict(vars(sys.modules["__main__"]))
        self._streams = sys.stdin, sys.stdout, sys.stderr
        self._given = set(os.environ)
        self._seen: set[str] = set()
        self._sources: set[str] = set()

    def set_env_vars(self, environ: Mapping[str, str]) -> None:
        for name in set(os.environ) - set(environ):
            if name in self._given or not name.startswith(_SET_BY_JAX):
                del os.environ[name]
        os.environ.update(environ)
        self._given = set(environ)

    def clear(self, folders: Iterable[str]) -> str | None:
        """Forget the code in these folders. Returns why the worker cannot stay, if it cannot."""
        if thread := _thread_at_work():
            return f"the thread {thread!r} is still at work, and is no daemon"
        roots = tuple(f"{form(each)}/" for each in folders for form in (str, os.path.realpath))
        places = {name: _places(name) for name in sys.modules.keys() - self._seen}
        own = {name for name, found in places.items() if any(p.startswith(roots) for p in found)}
        for name in own:
            if any(place.endswith(tuple(EXTENSION_SUFFIXES)) for place in places[name]):
                return f"the project's module {name} is compiled, and cannot be imported again"
        self._seen |= places.keys() - own
        self._note_sources(place for name in places.keys() - own for place in places[name])
        _leave_torchs_group()
        _close_log_files(roots)
        for name in own:
            del sys.modules[name]
        for entry in [entry for entry in sys.path_importer_cache if f"{entry}/".startswith(roots)]:
            del sys.path_importer_cache[entry]
        importlib.invalidate_caches()
        linecache.clearcache()
        definitions.forget_classes()
        main = vars(sys.modules["__main__"])
        for name in main.keys() - self._main.keys():
            del main[name]
        main.update(self._main)
        sys.path[:] = self._path
        sys.stdin, sys.stdout, sys.stderr = self._streams
        os.chdir(os.sep)
        gc.collect()  # Frees the call's device memory.
        return None

    def sources(self) -> list[str]:
        """The files and folders whose change would leave this worker with old code."""
        return sorted(self._sources)

    def _note_sources(self, places: Iterable[str]) -> None:
        standard = f"{sysconfig.get_path('stdlib')}/"
        for place in places:
            # An installer changes the folder too, and thousands of files need not be looked at.
            before, folder, _ = place.partition("-packages/")
            if folder:
                self._sources.add(before + folder)
            elif not place.startswith(standard) and os.path.isfile(place):
                self._sources.add(place)


def flush_open_files() -> None:
    """The collector may close a file before its buffer, and what that holds is then lost."""
    for each in gc.get_objects():
        if type(each) in (io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom):
            with contextlib.suppress(OSError, ValueError):
                if each.writable() and each.seekable():  # A pipe could block.
                    each.flush()


def _places(name: str) -> list[str]:
    """Where a module came from. Asking a lazy module for an attribute would load it."""
    try:
        spec = object.__getattribute__(sys.modules[name], "__dict__")["__spec__"]
        return [*filter(None, [spec.origin]), *map(str, spec.submodule_search_locations or ())]
    except (AttributeError, KeyError, TypeError):
        return []


def _thread_at_work() -> str | None:
    frames = sys._current_frames()
    for thread in threading.enumerate():
        frame = frames.get(thread.ident or 0)
        if frame and not thread.daemon and thread is not threading.current_thread():
            # A thread pool that a library keeps waits for work in this function.
            where = frame.f_globals.get("__name__"), frame.f_code.co_name
            if where != ("concurrent.futures.thread", "_worker"):
                return thread.name
    return None


def _leave_torchs_group() -> None:
    """The next call could not start its own."""
    distributed = sys.modules.get("torch.distributed")
    if distributed and distributed.is_available() and distributed.is_initialized():
        distributed.destroy_process_group()


def _close_log_files(roots: tuple[str, ...]) -> None:
    """The next call's `basicConfig` would do nothing, and its lines would land in this job."""
    if logging := sys.modules.get("logging"):
        for logger in (logging.root, *logging.root.manager.loggerDict.values()):
            for handler in list(getattr(logger, "handlers", ())):
                if getattr(handler, "baseFilename", "").startswith(roots):
                    logger.removeHandler(handler)
                    handler.close()
