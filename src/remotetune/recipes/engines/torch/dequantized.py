"""Loads a checkpoint that is published in FP8 or MXFP4 as if it were a plain one.

transformers can dequantize these too, but cannot then quantize with bitsandbytes.
"""

from dataclasses import dataclass
from typing import Any

import torch

from remotetune.recipes.models.model_info import Model
from remotetune.recipes.models.sharded_weights import Shards


@dataclass(frozen=True)
class Loader:
    """Takes the place of one of transformers' auto classes."""

    auto_class: Any
    model: Model

    def from_pretrained(self, name: str, **arguments: Any) -> Any:
        config, shards = self.model.load_config(), Shards(self.model.repository)
        for section in (config, config.get_text_config()):
            vars(section).pop("quantization_config", None)
        with torch.device("meta"):
            trusts = self.model.settings.trust_remote_code
            kind = type(self.auto_class.from_config(config, trust_remote_code=trusts))
        config.update(
            {
                key: arguments.pop(key)
                for key in list(arguments)
                if hasattr(config, key) and key != "dtype"
            }
        )
        weights = {key: _Unread(shards, key) for key in shards.stored}
        network, report = kind.from_pretrained(None, config=config, state_dict=weights, **arguments)
        network.name_or_path = network.config.name_or_path = name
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
