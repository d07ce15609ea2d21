"""What a recipe tells the user."""

import contextlib
import contextvars
import time
from collections.abc import Callable, Iterable, Iterator, Sized
from typing import TypeVar

from remotetune.display.choice import new_display
from remotetune.display.status import FINISHED, Status

T = TypeVar("T")

_SECONDS_BETWEEN_COUNTS = 15
_collecting = contextvars.ContextVar[list[str] | None]("notes", default=None)
_label = contextvars.ContextVar("label", default="")


def notice(message: str) -> None:
    """A line on standard error, above the progress bar if there is one."""
    if (notes := _collecting.get()) is None:
        new_display().say(_label.get() + message)
    elif message not in notes:
        notes.append(message)


@contextlib.contextmanager
def labelled(label: str) -> Iterator[None]:
    """Starts each notice from within with `label`."""
    token = _label.set(label)
    try:
        yield
    finally:
        _label.reset(token)


@contextlib.contextmanager
def collected() -> Iterator[list[str]]:
    """Gives the notices from within, which are then not shown."""
    notes: list[str] = []
    token = _collecting.set(notes)
    try:
        yield notes
    finally:
        _collecting.reset(token)


def counting(items: Iterable[T], what: str, unit: str) -> Iterator[T]:
    """The items, with a line now and then if they take long."""
    total = f" of {len(items):,}" if isinstance(items, Sized) else ""
    shown_at = time.monotonic()
    for done, item in enumerate(items):
        if time.monotonic() > shown_at + _SECONDS_BETWEEN_COUNTS:
            shown_at = time.monotonic()
            new_display().say(f"{what}: {done:,}{total} {unit}.")
        yield item


@contextlib.contextmanager
def progress(phase: str, total: int) -> Iterator[Callable[[int], None]]:
    """Gives a function for how much is done. Work that is done in one go shows nothing."""
    display, started = new_display(), time.monotonic()
    first, told_at = 0, started

    def show(done: int) -> None:
        nonlocal first, started, told_at
        if not first and done == total:
            return
        now, line = time.monotonic(), ""
        if not first:  # The pace is that of the rest, since this has had to load and compile.
            first, started = done, now
        left = (now - started) / (done - first) * (total - done) if first < done < total else None
        if done == total or now > told_at + _SECONDS_BETWEEN_COUNTS:
            told_at, line = now, f"{phase.capitalize()}: {done:,} of {total:,}."
        state = FINISHED if done == total else phase
        display.show(Status(state, done, total, seconds_left=left, line=line))

    try:
        yield show
    finally:
        with contextlib.suppress(OSError):
            display.end()
