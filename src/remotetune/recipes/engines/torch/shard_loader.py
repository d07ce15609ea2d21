"""Hands transformers a model's tensors as `Shards` reads them: dequantized, and experts stacked.

transformers can dequantize FP8 and MXFP4 too, but cannot then quantize with bitsandbytes. It stacks
experts from thousands of small copies, whose gaps stay in a CPU's memory. And it loads all of a
model, where a process of a mesh keeps only a part.
"""

import functools
import math
from dataclasses import dataclass
from typing import Any

import torch
from transformers import GenerationConfig

from remotetune.recipes.engines.torch.tp_fsdp import layers
from remotetune.recipes.models.model_info import Model
from remotetune.recipes.models.sharded_weights import Shards
from remotetune.recipes.models.tensors import Tensor

# A mapped tensor keeps a file open, so only those as large as a table of embeddings are.
_FEWEST_MAPPED = 2**24


@dataclass(frozen=True)
class Loader:
    """Takes the place of one of transformers' auto classes."""

    auto_class: Any
    model: Model
    # transformers saves a model in the layout that it was given.
    stacks_experts: bool
    # Whether the layers' matrices stay on the meta device. The report then has a reader for each.
    defers: bool

    def from_pretrained(self, name: str, **arguments: Any) -> Any:
        config, shards = self.model.load_config(), Shards(self.model.repository)
        for section in (config, config.get_text_config()):
            vars(section).pop("quantization_config", None)
        with torch.device("meta"):
            trusts = self.model.settings.trust_remote_code
            empty = self.auto_class.from_config(config, trust_remote_code=trusts)
        settings = [key for key in arguments if hasattr(config, key) and key != "dtype"]
        config.update({key: arguments.pop(key) for key in settings})
        deferred = _layers_matrices(empty, shards) if self.defers else {}
        left = set(deferred.values())
        left |= {key for key, place in shards.places.items() if place.stack in left}
        keys = shards.shapes.keys() - shards.places if self.stacks_experts else shards.stored
        weights = {
            key: _Blank(shards.shapes[key]) if key in left else _Unread(shards, key, self.defers)
            for key in keys
        }
        load = type(empty).from_pretrained
        network, report = load(None, config=config, state_dict=weights, **arguments)
        report["deferred"] = {x: functools.partial(_rows, shards, deferred[x]) for x in deferred}
        network.name_or_path = network.config.name_or_path = name
        if generation := self.model.repository.json("generation_config.json"):
            network.generation_config = GenerationConfig.from_dict(generation)
        return network, report


@dataclass(frozen=True)
class _Unread:
    """transformers indexes a tensor when its turn has come, as it does a file's slice."""

    shards: Shards
    key: str
    # A host's processes then share its memory.
    may_map: bool

    def __getitem__(self, index: Any) -> torch.Tensor:
        if self.may_map and math.prod(self.shards.shapes[self.key]) >= _FEWEST_MAPPED:
            return _rows(self.shards, self.key, slice(None))[index]
        return _tensor(self.shards.read(self.key))[index]


@dataclass(frozen=True)
class _Blank:
    """Ends on the meta device, wherever transformers sends it. Nothing is quantized there."""

    shape: tuple[int, ...]

    def __getitem__(self, index: Any) -> "_Blank":
        return self

    def to(self, *, device: Any, dtype: torch.dtype) -> torch.Tensor:
        return torch.empty(self.shape, dtype=dtype, device="meta")


def _layers_matrices(network: Any, shards: Shards) -> dict[str, str]:
    """The stored name of each that is stored in the shape that it is used in, by its path."""
    inside = {x for layer in layers(network.get_decoder()) for x in layer.parameters()}
    matrices = {path: x for path, x in network.named_parameters() if x in inside and x.ndim > 1}
    keys = {path: key for path in matrices if (key := shards.key(path))}
    return {path: key for path, key in keys.items() if shards.shapes[key] == matrices[path].shape}


def _rows(shards: Shards, key: str, rows: slice) -> torch.Tensor:
    return _tensor(shards.rows(key, rows))


def _tensor(values: Tensor) -> torch.Tensor:
    if values.dtype.name == "bfloat16":  # torch does not know NumPy's.
        return torch.from_numpy(values.view("int16")).view(torch.bfloat16)
    return torch.from_numpy(values)
