"""`merge`: a model with its adapter added in, as a folder of its own."""

import os
from importlib.util import find_spec
from pathlib import Path
from typing import get_args

from remotetune.errors import ConfigError, ModelError, missing_extra
from remotetune.recipes.api.inference import Location, Section, open_tuned
from remotetune.recipes.config.sections import MergeDtype
from remotetune.recipes.config.tuning_config import TuningConfig
from remotetune.recipes.files import atomic
from remotetune.recipes.files.temporary import TempFolders
from remotetune.recipes.messages.library_logs import quietly
from remotetune.recipes.models.lora import Adapter
from remotetune.recipes.models.merge import write_merged
from remotetune.recipes.models.tuned import Tuned


@quietly
def merge(
    model: Section,
    adapter: Location,
    output: Location,
    *,
    dtype: MergeDtype = "float32",
    overwrite: bool = False,
) -> Path:
    """Add an adapter into its model's weights, and return the new model's folder.

    The result is a plain Hugging Face model with its tokenizer.

    Args:
        model: As in `sample`.
        adapter: As in `sample`.
        output: The local folder to write.
        dtype: float32 keeps the adapter's logits. The others halve the size, and round off part
            of the adapter's change.
        overwrite: Replace an earlier model in `output`.

    Raises:
        ModelError: The model is stored quantized other than in FP8 or MXFP4, or the adapter does
            not fit it.
        OutputError: `output` is not empty and may not be replaced, or cannot be written.
    """
    check_dtype(dtype)
    if not find_spec("transformers"):
        raise missing_extra("torch", "transformers, which reads the tokenizer,")
    scratch = TempFolders()  # Held to the end, since the tokenizer is read last.
    tuned = open_tuned(TuningConfig(model=model), adapter, scratch)
    loaded, inputs = adapter_of(tuned, adapter), tuned.folders(adapter)
    with atomic.writing(output, overwrite=overwrite, inputs=inputs) as (partial, final):
        write_merged(tuned.model, loaded, dtype, partial)
    return final


def check_dtype(dtype: str) -> None:
    if dtype not in get_args(MergeDtype):
        raise ConfigError(f"dtype is {dtype!r}.\n  Choose float32, bfloat16 or float16.")


def adapter_of(tuned: Tuned, given: Location) -> Adapter:
    if tuned.adapter is None:
        raise ModelError(
            f"{os.fspath(given)} is a whole model, and not an adapter.\n  Use it as it is."
        )
    return tuned.adapter
