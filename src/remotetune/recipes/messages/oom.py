"""Recognises a device running out of memory, whichever library reports it."""

import contextlib
from collections.abc import Iterator

from remotetune.errors import TrainingError
from remotetune.recipes.messages.error_text import first_line


@contextlib.contextmanager
def explaining_memory_errors() -> Iterator[None]:
    try:
        yield
    except (RuntimeError, ValueError) as error:  # JAX raises both.
        if not is_out_of_memory(error):
            raise
        raise TrainingError(
            f"The device ran out of memory: {first_line(error)}\n"
            "  Lower train.micro_batch_tokens or data.max_length, set "
            "train.gradient_checkpointing=True or model.quantize='nf4', or use a larger "
            "accelerator."
        ) from None


def is_out_of_memory(error: BaseException) -> bool:
    signs = ("out of memory", "resource_exhausted", "can't allocate memory", "status_alloc_failed")
    return any(sign in str(error).lower() for sign in signs)
