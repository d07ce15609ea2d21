"""Writes a plain Hugging Face model folder: a base model with some of its tensors changed."""

import contextlib
import copy
import functools
import json
import shutil
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from remotetune.errors import ModelError, RemoteTuneError
from remotetune.recipes.data.labels import head_settings
from remotetune.recipes.files.hub import Repository
from remotetune.recipes.models.model_info import Model
from remotetune.recipes.models.sharded_weights import (
    HEAD,
    Shards,
    add_shard,
    is_by_token,
    write_shards,
)
from remotetune.recipes.models.tensors import Tensor, grown

# Which part of a loaded tensor is meant: all of it, or one expert and a slice of its rows.
Part = tuple[()] | tuple[int, slice]
# Makes that part from the stored one, if there is one.
Change = Callable[[Any, Part], Tensor]

# Qwen's layers for speculative decoding, which servers load and transformers does not.
SPECULATIVE = "mtp."

# What predicts tokens, which a classifier has no use for.
_TOKEN_HEADS = {"lm_head", "cls", "vocab_transform", "vocab_layer_norm", "vocab_projector"}
# Gemma 4's second table, which has a row for each token too.
_PER_LAYER = ".embed_tokens_per_layer.weight"
_PROCESSOR = "processor_config.json"
_OLD_TEMPLATE = "chat_template.json"


def write_model(
    model: Model, changes: Mapping[str, Change], labels: Sequence[str], dtype: str, folder: Path
) -> None:
    """`changes` goes by the names of the loaded model."""
    folder.mkdir(parents=True, exist_ok=True)
    write_shards(_tensors(model, changes, bool(labels), dtype), folder)
    config = copy.deepcopy(model.config)
    text = config.get("text_config", config)
    text["vocab_size"] = model.embeddings
    if has_grown(model) and model.size("vocab_size_per_layer_input"):
        text["vocab_size_per_layer_input"] = model.embeddings
    # Other sections, such as Gemma 4's `per_layer_config`, take no more keys.
    typed = (x for x in config.values() if isinstance(x, dict) and {"dtype", "torch_dtype"} & {*x})
    for section in (config, text, *typed):
        section.pop("quantization_config", None)
        section.pop("torch_dtype", None)
        section["dtype"] = dtype
    if labels:
        config |= _as_classifier(model, labels)
        text["pad_token_id"] = model.tokenizer.pad_token_id
    (folder / "config.json").write_text(json.dumps(config, indent=2) + "\n")
    copy_companions(model, folder, classifies=bool(labels))


def companions(model: Model) -> dict[str, Path]:
    """What a model has besides its weights, configuration and tokenizer."""
    code = model.repository.python_files() if "auto_map" in model.config else []
    has_media = bool({"vision_config", "audio_config"} & model.config.keys())
    is_needed = {
        **dict.fromkeys(("generation_config.json", *code), True),
        **dict.fromkeys(("preprocessor_config.json", _PROCESSOR), has_media),
        "video_preprocessor_config.json": "video_token_id" in model.config,
        **dict.fromkeys(("audio_tokenizer_config.json", _OLD_TEMPLATE), False),
    }
    paths = {name: model.repository.file(name, needed=x) for name, x in is_needed.items()}
    return {name: path for name, path in paths.items() if path}


def copy_companions(model: Model, folder: Path, *, classifies: bool) -> None:
    for name, path in companions(model).items():
        shutil.copyfile(path, folder / name)
    if model.tokenizer.chat_template:
        _drop_processors_template(folder)
        if not classifies:
            _declare_end_tokens(model, folder)


def copy_speculative(model: Model, folder: Path) -> None:
    """Into a model that transformers has saved."""
    try:
        source = Shards(model.repository).stored
    except ModelError:  # They are in safetensors wherever they are published.
        return
    if keys := {key for key in source if key.startswith(SPECULATIVE)}:
        keys -= Shards(Repository(str(folder.absolute()), None)).stored.keys()
    if keys:
        add_shard({key: source[key].read() for key in keys}, folder)


def _drop_processors_template(folder: Path) -> None:
    """A processor would prefer either of these to the template that the tokenizer saves."""
    (folder / _OLD_TEMPLATE).unlink(missing_ok=True)
    settings = Repository(str(folder.absolute()), None).json(_PROCESSOR)
    if settings.pop("chat_template", None):
        (folder / _PROCESSOR).write_text(json.dumps(settings, indent=2) + "\n")


def has_grown(model: Model) -> bool:
    """Whether its tables need more rows for the new tokens."""
    return bool(model.embeddings > model.load_config().get_text_config().vocab_size)


def _declare_end_tokens(model: Model, folder: Path) -> None:
    """`generate` has to stop at the end of a turn, which a base model may not know of."""
    path = folder / "generation_config.json"
    settings = Repository(str(folder.absolute()), None).json(path.name)
    known = settings.get("eos_token_id", [])
    with contextlib.suppress(RemoteTuneError):  # A template that we could not train with.
        ends = model.load_encoder(2).end_tokens
        if set(ends) - set([known] if isinstance(known, int) else known or ()):
            path.write_text(json.dumps(settings | {"eos_token_id": ends}, indent=2) + "\n")


def _tensors(
    model: Model, changes: Mapping[str, Change], classifies: bool, dtype: str
) -> Iterator[tuple[str, Tensor]]:
    shards = Shards(model.repository)
    stored = {shards.key(name) or name: change for name, change in changes.items()}
    # A stored copy of a tied head would no longer equal the embeddings.
    is_tied = getattr(model.load_config(), "tie_word_embeddings", False)
    tied_head = shards.key(HEAD) if is_tied and not shards.has_own_head() else None

    def changed(key: str) -> Tensor:
        place, old = shards.places.get(key), shards.stored.get(key)
        if old is None:
            return stored[key](None, ())
        # An expert's matrix is named by itself where the model does not stack them.
        if key not in stored:
            if place and place.stack in stored:
                return stored[place.stack](old.read(), (place.expert, place.outputs))
            return old.read()
        if len(old.shape) < 3 or ".experts." not in key:
            return stored[key](old.read(), ())
        stack = np.empty(old.shape, dtype)
        for expert in range(len(stack)):
            stack[expert] = stored[key](old.at(expert).read(), (expert, slice(None)))
        return stack

    for key in [*shards.stored, *(key for key in stored if key not in shards.shapes)]:
        spare = key == tied_head or (classifies and _TOKEN_HEADS & set(key.split(".")))
        if spare and key not in stored:
            continue
        tensor = changed(key)
        if is_by_token(key) or (key.endswith(_PER_LAYER) and has_grown(model)):
            tensor = grown(tensor, model.embeddings)
        is_count = np.issubdtype(tensor.dtype, np.integer) or tensor.dtype == bool
        yield key, tensor if is_count else tensor.astype(dtype, copy=False)


def _as_classifier(model: Model, labels: Sequence[str]) -> dict[str, Any]:
    # Without torch, `from transformers.models.auto import modeling_auto` gives a placeholder.
    from transformers.models.auto.modeling_auto import (
        MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES,
    )

    known = MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES
    architecture = known.get(model.type, "AutoModelForSequenceClassification")
    return {"architectures": [architecture], **head_settings(labels)}


def replacements(values: Mapping[str, Tensor]) -> dict[str, Change]:
    def replace(new: Tensor, stored: Tensor | None, part: Part) -> Tensor:
        return new[part] if part else new

    return {name: functools.partial(replace, value) for name, value in values.items()}
