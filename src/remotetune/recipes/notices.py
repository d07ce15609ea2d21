"""What a recipe tells the user, and what it keeps its libraries from telling them."""

import contextlib
import contextvars
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sized
from typing import Any, TypeVar

from tqdm import tqdm

T = TypeVar("T")

_SECONDS_BETWEEN_COUNTS = 15
_collecting: contextvars.ContextVar[list[str] | None] = contextvars.ContextVar(
    "notes", default=None
)


def notice(message: str) -> None:
    """A line on standard error, above the progress bar if there is one."""
    if (notes := _collecting.get()) is None:
        tqdm.write(message, file=sys.stderr)
    elif message not in notes:
        notes.append(message)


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
    said_at = time.monotonic()
    for done, item in enumerate(items):
        if time.monotonic() > said_at + _SECONDS_BETWEEN_COUNTS:
            said_at = time.monotonic()
            tqdm.write(f"{what}: {done:,}{total} {unit}.", file=sys.stderr)
        yield item


def size(count: int) -> str:
    return f"{count / 2**30:.2f} GiB" if count >= 2**30 else f"{count / 2**20:.1f} MiB"


@contextlib.contextmanager
def without_loading_bars() -> Iterator[None]:
    """Hides transformers' own bars. A download, which can take minutes, keeps its bar."""
    from transformers.utils import logging

    def hidden(make: Callable[..., object], args: Any, kwargs: dict[str, Any]) -> object:
        return make(*args, **{**kwargs, "disable": True})

    previous = logging.set_tqdm_hook(hidden)
    try:
        yield
    finally:
        logging.set_tqdm_hook(previous)
