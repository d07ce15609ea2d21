"""What a recipe tells the user, and what it keeps its libraries from telling them."""

import contextlib
import sys
from collections.abc import Iterator

from tqdm import tqdm


def notice(message: str) -> None:
    """A line on standard error, above the progress bar if there is one."""
    tqdm.write(message, file=sys.stderr)


def size(count: int) -> str:
    return f"{count / 2**30:.2f} GiB" if count >= 2**30 else f"{count / 2**20:.1f} MiB"


@contextlib.contextmanager
def without_loading_bars() -> Iterator[None]:
    from transformers.utils import logging

    was_enabled = logging.is_progress_bar_enabled()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        if was_enabled:
            logging.enable_progress_bar()
