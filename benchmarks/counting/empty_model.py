"""A model's folder whose matrices are holes in sparse files, so that it takes no disk."""

import copy
import json
import struct
from pathlib import Path
from typing import Any

import torch
import transformers


def save(shape: dict[str, Any], folder: Path) -> None:
    """A file for each tensor, since a tensor that is mapped keeps its whole file."""
    config = transformers.AutoConfig.for_model(**copy.deepcopy(shape))
    with torch.device("meta"):
        network = transformers.AutoModelForCausalLM.from_config(config)
    config.save_pretrained(folder)
    files = {}
    for name, weight in network.named_parameters():
        size = 2 * weight.numel()
        entry = {"dtype": "BF16", "shape": list(weight.shape), "data_offsets": [0, size]}
        header = json.dumps({name: entry}).encode()
        header += b" " * (-len(header) % 8)
        files[name] = f"{name}.safetensors"
        with (folder / files[name]).open("wb") as file:
            file.write(struct.pack("<Q", len(header)) + header)
            if weight.ndim == 1:  # The engine reads norms' weights.
                file.write(torch.ones(weight.shape).bfloat16().view(torch.uint8).numpy().tobytes())
            file.truncate(8 + len(header) + size)
    index = {"metadata": {}, "weight_map": files}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
