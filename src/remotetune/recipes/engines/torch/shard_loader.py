"""Hands transformers a model's tensors as `Shards` reads them: dequantized, and experts stacked.

transformers can dequantize FP8 and MXFP4 too, but cannot then quantize with bitsandbytes. It stacks
experts from thousands of small copies, whose gaps stay in a CPU's memory.
"""

from dataclasses import dataclass
from typing import Any

import torch
from transformers import GenerationConfig

from remotetune.recipes.models.model_info import Model
from remotetune.recipes.models.sharded_weights import Shards


@dataclass(frozen=True)
class Loader:
    """Takes the place of one of transformers' auto classes."""

    auto_class: Any
    model: Model
    # transformers saves a model in the layout that it was given.
    stacks_experts: bool

    def from_pretrained(self, name: str, **arguments: Any) -> Any:
        config, shards = self.model.load_config(), Shards(self.model.repository)
        for section in (config, config.get_text_config()):
            vars(section).pop("quantization_config", None)
        with torch.device("meta"):
            trusts = self.model.settings.trust_remote_code
            kind = type(self.auto_class.from_config(config, trust_remote_code=trusts))
        settings = [key for key in arguments if hasattr(config, key) and key != "dtype"]
        config.update({key: arguments.pop(key) for key in settings})
        keys = shards.shapes.keys() - shards.places if self.stacks_experts else shards.stored
        weights = {key: _Unread(shards, key) for key in keys}
        network, report = kind.from_pretrained(None, config=config, state_dict=weights, **arguments)
        network.name_or_path = network.config.name_or_path = name
        if generation := self.model.repository.json("generation_config.json"):
            network.generation_config = GenerationConfig.from_dict(generation)
        return network, report


@dataclass(frozen=True)
class _Unread:
    """transformers indexes a tensor when its turn has come, as it does a file's slice."""

    shards: Shards
    key: str

    def __getitem__(self, index: Any) -> torch.Tensor:
        values = self.shards.read(self.key)
        if values.dtype.name == "bfloat16":  # torch does not know NumPy's.
            return torch.from_numpy(values.view("int16")).view(torch.bfloat16)[index]
        return torch.from_numpy(values)[index]
