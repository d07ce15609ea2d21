"""A model's safetensors files, read and written a tensor at a time."""

import json
import re
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from remotetune.errors import ModelError
from remotetune.recipes.files.hub import Repository
from remotetune.recipes.models import stored_quantization, stored_tensors, tensors
from remotetune.recipes.models.tensors import Tensor, Tensors

SHARD_BYTES = 2**30
HEAD = "lm_head.weight"

# At once, as the hub's own client does.
_DOWNLOADS = 8
_SINGLE = "model.safetensors"
_INDEX = "model.safetensors.index.json"
_BY_TOKEN = re.compile(
    r"\b(embed_tokens|embed_in|embed_out|wte|word_embeddings|lm_head)\.(weight|bias)$"
)
_WRAPPERS = ("model.", "language_model.")
_EXPERT = re.compile(r"(.+\.experts)\.(\d+)\.(gate_proj|up_proj|down_proj|w1|w3|w2)\.weight")
# The stack that transformers loads an expert's matrix into, and which part of the outputs it is.
_STACKS = {
    **dict.fromkeys(("gate_proj", "w1"), ("gate_up_proj", 0)),
    **dict.fromkeys(("up_proj", "w3"), ("gate_up_proj", 1)),
    **dict.fromkeys(("down_proj", "w2"), ("down_proj", 0)),
}


@dataclass(frozen=True)
class Place:
    """Where one expert's matrix lies in the stack of its layer's experts."""

    stack: str
    expert: int
    outputs: slice


class Shards:
    """`stored` is what the files hold. `shapes` adds the stacks of experts that they hold apart."""

    def __init__(self, repository: Repository) -> None:
        self._name = repository.name
        # Either one that is cached shows which form the model has, with no hub to ask.
        single = repository.file(_SINGLE, needed=False)
        if not (single or repository.file(_INDEX, needed=False)):
            single = repository.file(_SINGLE)
        index = {} if single else repository.json(_INDEX).get("weight_map", {})
        with ThreadPoolExecutor(_DOWNLOADS) as pool:
            paths = list(pool.map(repository.file, sorted(set(index.values())))) or [single]
        if None in paths:
            raise _no_safetensors(self._name)
        block = stored_quantization.settings(repository.json("config.json")).get(
            "weight_block_size"
        )
        self.stored = stored_tensors.listed(filter(None, paths), block or ())
        self.shapes = {key: tensor.shape for key, tensor in self.stored.items()}
        self.places: dict[str, Place] = {}
        self._stack_experts()
        self._keys = {_plain_name(key): key for key in self.shapes}

    def _stack_experts(self) -> None:
        stacks: dict[str, dict[tuple[int, int], str]] = {}
        for found in filter(None, map(_EXPERT.fullmatch, self.stored)):
            name, part = _STACKS[found[3]]
            stacks.setdefault(f"{found[1]}.{name}", {})[int(found[2]), part] = found[0]
        for stack, keys in stacks.items():
            experts, parts = (1 + max(numbers) for numbers in zip(*keys, strict=True))
            shape, *others = {self.shapes[key] for key in keys.values()}
            # With a matrix missing or of another size, the stack counts as missing.
            if len(keys) == experts * parts and len(shape) == 2 and not others:
                self.shapes[stack] = (experts, parts * shape[0], shape[1])
                for (expert, part), key in keys.items():
                    outputs = slice(part * shape[0], (part + 1) * shape[0])
                    self.places[key] = Place(stack, expert, outputs)

    def key(self, name: str) -> str | None:
        """The stored name of a loaded model's tensor. A bare backbone is stored with no prefix."""
        return self._keys.get(_plain_name(name)) or self._keys.get(name.partition(".")[2])

    def read(self, key: str) -> Tensor:
        return self.stored[key].read() if key in self.stored else self.rows(key, slice(None))

    def rows(self, key: str, rows: slice) -> Tensor:
        """A part along the first axis, which may be mapped from its file."""
        count, *rest = self.shapes[key]
        chosen = range(count)[rows]
        if key in self.stored:
            return self.stored[key].rows(chosen)
        stack = np.empty((0, *rest), np.float32)
        for part, place in self.places.items():
            if place.stack == key and place.expert in chosen:
                matrix = self.read(part)
                stack = stack if len(stack) else np.empty((len(chosen), *rest), matrix.dtype)
                stack[place.expert - chosen.start, place.outputs] = matrix
        return stack

    def has_own_head(self) -> bool:
        """Whether a head is stored that is no copy of the embeddings.

        transformers then leaves the two apart, though the config may call them tied.
        """
        if not (head := self.key(HEAD)):
            return False
        tables = (key for key in self.shapes if key != head and is_by_token(key))
        return not any(np.array_equal(self.read(key), self.read(head)) for key in tables)

    def expect(self, name: str, shape: tuple[int, ...]) -> Tensor:
        key = self.key(name)
        if key is None or self.shapes[key] != shape:
            found = "is missing" if key is None else f"has the shape {self.shapes[key]}"
            raise ModelError(
                f"The weights of {self._name} do not match its config.json: {name} should have the "
                f"shape {shape}, and {found}.\n  Fetch or save the model again."
            )
        return self.read(key)


def is_by_token(key: str) -> bool:
    """Whether this tensor has a row for each token."""
    return bool(_BY_TOKEN.search(key)) and "vision" not in key


def has_safetensors(repository: Repository) -> bool:
    """Fetches no weights."""
    return not (repository.lacks(_SINGLE) and repository.lacks(_INDEX))


def check_safetensors(repository: Repository) -> None:
    if not has_safetensors(repository):
        raise _no_safetensors(repository.name)


def tensor_names(repository: Repository) -> list[str]:
    """Fetches no weights, so it has none for a single file on the hub."""
    if repository.is_local and (single := repository.file(_SINGLE)):
        with tensors.opened(single) as file:
            return list(file.keys())
    return list(repository.json(_INDEX, needed=False).get("weight_map", ()))


def _no_safetensors(name: str) -> ModelError:
    return ModelError(
        f"{name} has no complete set of safetensors files, which merging and the JAX engine read.\n"
        "  Save it again with transformers, or tune it with engine='torch' and without merge."
    )


def write_shards(named: Iterable[tuple[str, Tensor]], folder: Path) -> None:
    """Holds one shard in memory at a time."""
    written: list[list[str]] = []
    held: Tensors = {}
    size = total = 0

    def flush() -> None:
        tensors.write(held, folder / f"{len(written)}.partial")
        written.append(list(held))
        held.clear()

    for key, tensor in named:
        if held and size + tensor.nbytes > SHARD_BYTES:
            flush()
            size = 0
        held[key] = tensor
        size, total = size + tensor.nbytes, total + tensor.nbytes
    flush()

    count = len(written)
    places: dict[str, str] = {}
    for number, keys in enumerate(written):
        name = f"model-{number + 1:05}-of-{count:05}.safetensors" if count > 1 else _SINGLE
        (folder / f"{number}.partial").rename(folder / name)
        places |= dict.fromkeys(keys, name)
    if count > 1:
        index = {"metadata": {"total_size": total}, "weight_map": places}
        (folder / _INDEX).write_text(json.dumps(index, indent=2) + "\n")


def add_shard(more: Tensors, folder: Path) -> None:
    """To a folder of weights. If this fails, it can be called again."""
    shards = Shards(Repository(str(folder.absolute()), None))
    first, added = "model-first.safetensors", "model-added.safetensors"
    is_single = (folder / _SINGLE).exists()
    index: dict[str, Any] = {"metadata": {}, "weight_map": dict.fromkeys(shards.stored, first)}
    if not is_single:
        index = json.loads((folder / _INDEX).read_text())
    index["weight_map"] |= dict.fromkeys(more, added)
    tensors.write(more, folder / added)
    (partial := folder / f"{_INDEX}.partial").write_text(json.dumps(index, indent=2) + "\n")
    partial.rename(folder / _INDEX)
    if is_single:  # transformers would prefer it to the index.
        (folder / _SINGLE).rename(folder / first)


def _plain_name(key: str) -> str:
    """Checkpoints nest a decoder under `model` and `language_model`, in either order."""
    while key.startswith(_WRAPPERS):
        key = key.partition(".")[2]
    return key.replace(".block_sparse_moe.", ".mlp.")  # As transformers loads Mixtral.
