"""A LoRA adapter as NumPy arrays under Hugging Face's module names, stored in PEFT's format."""

import hashlib
import json
import math
import re
import zlib
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
import numpy.typing as npt
import safetensors
import safetensors.numpy

from remotetune.errors import ConfigError, ModelError, suggestion
from remotetune.recipes.config import LoraConfig
from remotetune.recipes.hub import Repository

Matrix = npt.NDArray[np.float32]
# For each module, A as [rank, inputs] and B as [outputs, rank].
Weights = dict[str, tuple[Matrix, Matrix]]
# For each module that can take an adapter, its (inputs, outputs).
Shapes = Mapping[str, tuple[int, int]]

CONFIG_FILE = "adapter_config.json"
WEIGHTS_FILE = "adapter_model.safetensors"

# PEFT options that change what the two matrices mean.
_VARIANTS = (
    *("use_dora", "rank_pattern", "alpha_pattern", "layer_replication", "use_qalora"),
    "alora_invocation_tokens",
)


@dataclass(frozen=True)
class Adapter:
    rank: int
    alpha: float
    weights: Weights

    @classmethod
    def new(cls, lora: LoraConfig, shapes: Shapes, seed: int) -> Self:
        """PEFT's usual start, but drawn by NumPy, so that it is the same on every engine."""
        weights = {}
        for name in _targeted(lora.targets, shapes):
            inputs, outputs = shapes[name]
            generator = np.random.default_rng([seed, zlib.crc32(name.encode())])
            a = generator.uniform(-1, 1, (lora.rank, inputs)) / math.sqrt(inputs)
            weights[name] = (a.astype(np.float32), np.zeros((outputs, lora.rank), np.float32))
        return cls(lora.rank, lora.resolved_alpha, weights)

    @classmethod
    def load(cls, name: str) -> Self:
        repository = Repository.open(name, None, holding=CONFIG_FILE)
        config = repository.json(CONFIG_FILE)
        variants = [key for key in _VARIANTS if config.get(key)]
        if config.get("peft_type") != "LORA" or variants:
            raise _not_plain(name, ", ".join(variants) or str(config.get("peft_type")))
        tensors = _read_tensors(repository)
        weights = {}
        for key in list(tensors):
            if found := re.fullmatch(r"base_model\.model\.(.+)\.lora_A\.weight", key):
                partner = key.replace(".lora_A.", ".lora_B.")
                if partner in tensors:
                    weights[found[1]] = (tensors.pop(key), tensors.pop(partner))
        if tensors or not weights:
            raise _not_plain(name, next(iter(tensors), "no weights"))
        rank = config["r"]
        # rsLoRA divides alpha by the root of the rank, where LoRA divides it by the rank.
        alpha = config["lora_alpha"] * (math.sqrt(rank) if config.get("use_rslora") else 1)
        return cls(rank, alpha, weights)

    def fitted_to(self, shapes: Shapes) -> Self:
        """This adapter, if a model with these modules can take it."""
        for name, (a, b) in self.weights.items():
            if shapes.get(name) != (a.shape[1], b.shape[0]):
                has = (
                    f"has the shape {shapes[name]}" if name in shapes else "cannot take an adapter"
                )
                raise ModelError(
                    f"The adapter does not fit this model: it has {name} with the shape "
                    f"{(a.shape[1], b.shape[0])}, which in the model {has}.\n"
                    "  Use the model that the adapter was trained on."
                )
        return self

    def digest(self) -> str:
        total = hashlib.sha256(repr((self.rank, float(self.alpha))).encode())
        for name, (a, b) in sorted(self.weights.items()):
            total.update(name.encode() + a.tobytes() + b.tobytes())
        return total.hexdigest()

    @property
    def parameters(self) -> int:
        return sum(a.size + b.size for a, b in self.weights.values())

    def save(self, folder: Path, *, base: Repository, dropout: float, shapes: Shapes) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        tensors = {
            f"base_model.model.{name}.lora_{letter}.weight": np.ascontiguousarray(matrix)
            for name, pair in self.weights.items()
            for letter, matrix in zip("AB", pair, strict=True)
        }
        safetensors.numpy.save_file(tensors, folder / WEIGHTS_FILE, metadata={"format": "pt"})
        config = {
            "peft_type": "LORA",
            "task_type": "CAUSAL_LM",
            "base_model_name_or_path": base.name,
            "revision": base.revision,
            "r": self.rank,
            "lora_alpha": int(self.alpha) if self.alpha % 1 == 0 else self.alpha,
            "lora_dropout": dropout,
            "target_modules": self._target_modules(shapes),
            "bias": "none",
            "inference_mode": True,
        }
        (folder / CONFIG_FILE).write_text(json.dumps(config, indent=2) + "\n")

    def _target_modules(self, shapes: Shapes) -> list[str]:
        """Short names such as `q_proj`, unless PEFT would match other modules by them."""
        short = {name.rpartition(".")[2] for name in self.weights}
        matched = {name for name in shapes if name.rpartition(".")[2] in short}
        # An image encoder beside the language model uses the same short names.
        beside_images = any("language_model" in name for name in shapes)
        return sorted(
            short if matched == self.weights.keys() and not beside_images else self.weights
        )


def _targeted(targets: tuple[str, ...], shapes: Shapes) -> list[str]:
    chosen = set()
    for target in targets:
        found = {
            name for name in shapes if target == "all-linear" or f".{name}".endswith(f".{target}")
        }
        if not found:
            known = sorted({name.rpartition(".")[2] for name in shapes})
            raise ConfigError(
                f"lora.targets names {target!r}, which is not a linear module in this model's "
                f"layers.{suggestion(target, known)}\n"
                f"  Choose all-linear, or from: {', '.join(known)}"
            )
        chosen |= found
    return [name for name in shapes if name in chosen]


def _read_tensors(repository: Repository) -> dict[str, Matrix]:
    path = repository.file(WEIGHTS_FILE)
    if path is None:
        raise ModelError(
            f"{repository.name} has no {WEIGHTS_FILE}.\n  Save it again with a recent PEFT."
        )
    try:
        return {
            key: _as_float32(tensor) for key, tensor in safetensors.deserialize(path.read_bytes())
        }
    except (safetensors.SafetensorError, KeyError) as error:
        raise ModelError(f"{path} cannot be read: {error!r}\n  Copy or save it again.") from None


def _as_float32(tensor: Mapping[str, Any]) -> Matrix:
    if tensor["dtype"] == "BF16":  # NumPy has no such type; it is the top half of a float32.
        values = (np.frombuffer(tensor["data"], "<u2").astype(np.uint32) << 16).view(np.float32)
    else:
        values = np.frombuffer(tensor["data"], {"F16": "<f2", "F32": "<f4"}[tensor["dtype"]])
    return values.astype(np.float32).reshape(tensor["shape"])


def _not_plain(name: str, found: str) -> ModelError:
    return ModelError(
        f"{name} is not a plain LoRA adapter (found: {found}).\n"
        "  Merge it into its model with PEFT's merge_and_unload(), and use that as the model."
    )
