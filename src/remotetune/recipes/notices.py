"""What a recipe tells the user, and what it keeps its libraries from telling them."""

import contextlib
import sys
from collections.abc import Callable, Iterator
from typing import Any

from tqdm import tqdm


def notice(message: str) -> None:
    """A line on standard error, above the progress bar if there is one."""
    tqdm.write(message, file=sys.stderr)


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
