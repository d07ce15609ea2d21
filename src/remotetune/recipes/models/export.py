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

from remotetune.errors import RemoteTuneError
from remotetune.recipes.data.labels import head_settings
from remotetune.recipes.files.hub import Repository
from remotetune.recipes.models.model_info import Model
from remotetune.recipes.models.sharded_weights import HEAD, Shards, is_by_token, write_shards
from remotetune.recipes.models.tensors import Tensor, grown

# Which part of a loaded tensor is meant: all of it, or one expert and a slice of its rows.
Part = tuple[()] | tuple[int, slice]
# Makes that part from the stored one, if there is one.
Change = Callable[[Any, Part], Tensor]

# What predicts tokens, which a classifier has no use for.
_TOKEN_HEADS = {"lm_head", "cls", "vocab_transform", "vocab_layer_norm", "vocab_projector"}
_COMPANIONS = ("generation_config.json", "preprocessor_config.json", "processor_config.json")


def write_model(
    model: Model, changes: Mapping[str, Change], labels: Sequence[str], dtype: str, folder: Path
) -> None:
    """`changes` goes by the names of the loaded model."""
    folder.mkdir(parents=True, exist_ok=True)
    write_shards(_tensors(model, changes, bool(labels), dtype), folder)
    config = copy.deepcopy(model.config)
    config.pop("quantization_config", None)
    config.get("text_config", config)["vocab_size"] = model.embeddings
    for section in (config, *(value for key, value in config.items() if key.endswith("_config"))):
        if isinstance(section, dict):
            section.pop("quantization_config", None)
            section.pop("torch_dtype", None)
            section["dtype"] = dtype
    if labels:
        config |= _as_classifier(model, labels)
        config.get("text_config", config)["pad_token_id"] = model.tokenizer.pad_token_id
    (folder / "config.json").write_text(json.dumps(config, indent=2) + "\n")
    copy_companions(model, folder, classifies=bool(labels))


def companions(model: Model) -> dict[str, Path]:
    """What a model has besides its weights, configuration and tokenizer."""
    code = model.repository.python_files() if "auto_map" in model.config else []
    has_images = "vision_config" in model.config
    paths = {
        name: model.repository.file(name, needed=has_images or "processor" not in name)
        for name in (*_COMPANIONS, *code)
    }
    return {name: path for name, path in paths.items() if path}


def copy_companions(model: Model, folder: Path, *, classifies: bool) -> None:
    for name, path in companions(model).items():
        shutil.copyfile(path, folder / name)
    if not classifies and model.tokenizer.chat_template:
        _declare_end_tokens(model, folder)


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
        if is_by_token(key):
            tensor = grown(tensor, model.embeddings)
        is_count = np.issubdtype(tensor.dtype, np.integer) or tensor.dtype == bool
        yield key, tensor if is_count else tensor.astype(dtype, copy=False)


def _as_classifier(model: Model, labels: Sequence[str]) -> dict[str, Any]:
    from transformers.models.auto import modeling_auto

    known = modeling_auto.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES
    architecture = known.get(model.type, "AutoModelForSequenceClassification")
    return {"architectures": [architecture], **head_settings(labels)}


def replacements(values: Mapping[str, Tensor]) -> dict[str, Change]:
    def replace(new: Tensor, stored: Tensor | None, part: Part) -> Tensor:
        return new[part] if part else new

    return {name: functools.partial(replace, value) for name, value in values.items()}
