"""`export`: a model or its adapter as GGUF, for llama.cpp and Ollama."""

import contextlib
from collections.abc import Iterable, Iterator
from importlib.util import find_spec
from pathlib import Path
from typing import Literal, get_args

from remotetune.errors import ConfigError, missing_extra, suggestion
from remotetune.recipes.api.inference import Location, Section, open_tuned
from remotetune.recipes.config.tuning_config import TuningConfig
from remotetune.recipes.files import atomic
from remotetune.recipes.files.temporary import TempFolders
from remotetune.recipes.messages.library_logs import quietly
from remotetune.recipes.messages.notices import notice
from remotetune.recipes.models.gguf import (
    dtypes,
    header,
    modelfile,
    pre_tokenizers,
    sidecar,
    weights,
)
from remotetune.recipes.models.gguf.architecture import check_architecture
from remotetune.recipes.models.gguf.refusal import refusal
from remotetune.recipes.models.merge import check_mergeable
from remotetune.recipes.models.tuned import Tuned

ExportFormat = Literal["gguf", "gguf-lora", "ollama"]


@quietly
def export(
    model: Section,
    adapter: Location | None,
    output: Location,
    *,
    format: ExportFormat = "gguf",
    dtype: str = "q8_0",
    overwrite: bool = False,
) -> Path:
    """Write a tuned model for llama.cpp or Ollama, and return the path of the file or folder.

    The export has the run's chat template, system prompt and end tokens.

    Args:
        model: As in `sample`.
        adapter: As in `sample`. With None, the model is exported as it is.
        output: The local file to write, or for `ollama` the folder.
        format: `gguf` is one file with the adapter merged in. `gguf-lora` is the adapter alone,
            with its template beside it in OUTPUT.jinja. `ollama` is a folder with a Modelfile.
        dtype: `f32`, `f16`, `bf16` or `q8_0`. Where `llama-quantize` is installed, merged weights
            may have another of llama.cpp's types, such as `q4_k_m`.
        overwrite: Replace an earlier export at `output`.

    Raises:
        ModelError: llama.cpp would not compute the same as this model, or the adapter does not
            fit it.
        OutputError: `output` exists and may not be replaced, or cannot be written.
    """
    dtype = _checked_options(format, dtype)
    for package in ("gguf", "transformers"):
        if not find_spec(package):
            raise missing_extra("gguf", f"{package}, which export needs,")
    dtypes.check_installed(dtype)
    from remotetune.recipes.models.gguf.conversion import Conversion

    scratch = TempFolders()  # Held to the end, since the weights are read last.
    tuned = open_tuned(TuningConfig(model=model), adapter, scratch)
    check_exportable(tuned, format, dtype)
    base, inputs = tuned.model, tuned.folders(adapter)
    with placing(output, format, overwrite=overwrite, inputs=inputs) as (partial, final):
        conversion = Conversion.of(base, tuned.notes)
        if format == "gguf-lora":
            conversion.write_adapter(weights.check_alone(base, tuned.adapter), dtype, partial)
        elif format == "ollama":
            (partial / modelfile.NAME).write_text(modelfile.text(conversion.prompting), "utf-8")
            conversion.write_model(tuned.adapter, dtype, partial / modelfile.WEIGHTS)
        else:
            conversion.write_model(tuned.adapter, dtype, partial)
    return final


def check_exportable(tuned: Tuned, format: str, dtype: str) -> None:
    """All that can be refused without the weights, transformers, gguf and llama-quantize."""
    _checked_options(format, dtype)
    model = tuned.model
    if tuned.labels:
        raise refusal(
            "this is a classifier, and export is for models that write text",
            "Use `remotetune predict`, or `remotetune merge` and transformers.",
        )
    check_architecture(model)
    if described := model.vocabulary.json("tokenizer.json"):
        pre_tokenizers.recognised(described)
    if format == "gguf-lora":
        weights.check_alone(model, tuned.adapter)
    else:
        check_mergeable(model)


@contextlib.contextmanager
def placing(
    output: Location, format: str, *, overwrite: bool, inputs: Iterable[str | None] = ()
) -> Iterator[tuple[Path, Path]]:
    """Gives the file to write or the empty folder to fill, and what it will be called.

    For `gguf-lora`, the template is taken out of the written file and placed beside it.
    """
    if format == "ollama":
        with atomic.writing(
            output, overwrite=overwrite, inputs=inputs, is_replaceable=modelfile.is_folder
        ) as paths:
            yield paths
        return
    with atomic.writing_file(output, overwrite=overwrite, is_replaceable=header.is_gguf) as paths:
        if format != "gguf-lora":
            yield paths
            return
        partial, final = paths
        with atomic.writing_file(
            f"{final}{sidecar.SUFFIX}", overwrite=overwrite, is_replaceable=sidecar.is_sidecar
        ) as (partial_template, template):
            yield paths
            sidecar.extract(partial, partial_template)
    notice(f"Serve it with the run's template: {sidecar.command(final, template)}")


def _checked_options(format: str, dtype: str) -> str:
    """Returns the dtype in lower case."""
    if format not in (formats := get_args(ExportFormat)):
        raise ConfigError(
            f"format is {format!r}.{suggestion(str(format), formats)}\n"
            "  Choose gguf, gguf-lora or ollama."
        )
    dtype = dtypes.checked(dtype)
    if format == "gguf-lora" and dtype not in dtypes.DIRECT:
        raise ConfigError(
            f"dtype is {dtype!r}, which llama-quantize makes only of a whole model.\n"
            f"  Choose one of {', '.join(dtypes.DIRECT)}, or the format gguf."
        )
    return dtype
