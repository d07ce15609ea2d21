"""Puts off a SIGTERM until every process has stopped at the same step, and that step is saved."""

import contextlib
import signal
import threading
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

from remotetune.recipes.distributed.process_group import ProcessGroup


class Stopped(BaseException):
    """Some process of the group has had a SIGTERM. Raised in all of them at the same point."""


class Stop:
    def __init__(self, process_group: ProcessGroup) -> None:
        self._process_group = process_group
        self._is_watching = False
        self._is_signalled = False

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        self._is_watching = True
        try:
            with handling_sigterm(self._note):
                yield
        finally:
            self._is_watching = False
        if self._is_signalled:  # It came after the last check, so the others do not know.
            exit_as_terminated()

    def check(self) -> None:
        """Every process has to call this at the same points."""
        if self._is_watching and self._process_group.any(self._is_signalled):
            raise Stopped

    def _note(self, *_: object) -> None:
        self._is_signalled = True


@contextlib.contextmanager
def handling_sigterm(handler: Callable[[int, Any], None]) -> Iterator[None]:
    """Python lets only the main thread take signals, so in another this does nothing."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    before = signal.signal(signal.SIGTERM, handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_DFL if before is None else before)


def exit_as_terminated() -> NoReturn:
    """The signal goes to whoever would have had it, such as a job, which then counts as lost."""
    signal.raise_signal(signal.SIGTERM)
    raise SystemExit(128 + signal.SIGTERM)
