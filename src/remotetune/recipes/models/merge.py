"""Adds an adapter into its model's weights, with NumPy and a tensor at a time."""

import functools
import math
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from remotetune.errors import ModelError
from remotetune.recipes.messages.notices import notice
from remotetune.recipes.models import export
from remotetune.recipes.models.lora import Adapter
from remotetune.recipes.models.model_info import Model
from remotetune.recipes.models.quantization import quantized
from remotetune.recipes.models.sharded_weights import HEAD, Shards, check_safetensors
from remotetune.recipes.models.tensors import Tensor, grown


def check_mergeable(model: Model) -> None:
    if model.config.get("quantization_config"):
        raise ModelError(
            f"{model.settings.name} is stored quantized, so nothing can be added to its weights.\n"
            "  Merge into the unquantized model that it was made from."
        )
    check_safetensors(model.repository)


def write_merged(model: Model, adapter: Adapter, dtype: str, folder: Path) -> None:
    check_mergeable(model)
    shards, drift = Shards(model.repository), _Drift(dtype, adapter.notes.quantize)
    transposed = model.family.is_transposed

    def add(a: Tensor, b: Tensor, stored: Tensor, part: export.Part) -> Tensor:
        weight = (stored.T if transposed else stored).astype(np.float32)
        change = adapter.alpha / adapter.rank * (b @ a)
        drift.add(weight, change)
        total: Tensor = weight + change
        return total.T if transposed else total

    def put(rows: Tensor, stored: Tensor, part: export.Part) -> Tensor:
        table = grown(stored.astype(np.float32), model.embeddings)
        table[list(adapter.tokens)] = rows
        return table

    changes: dict[str, export.Change] = {}
    for module, (a, b) in adapter.weights.items():
        shape = (a.shape[1], len(b)) if transposed else (len(b), a.shape[1])
        if shards.shapes.get(shards.key(f"{module}.weight") or "") != shape:
            raise ModelError(
                f"The adapter does not fit {model.settings.name}, whose files have no "
                f"{module}.weight with the shape {shape}.\n"
                "  Use the model that the adapter was trained on."
            )
        changes[f"{module}.weight"] = functools.partial(add, a, b)
    for table, rows in adapter.rows.items():
        # Of embeddings and a head that are tied, either one may be what is stored.
        for name in (f"{table}.weight", HEAD):
            if shards.key(name):
                changes[name] = functools.partial(put, rows)
                break
    changes |= export.replacements(adapter.head)
    if adapter.labels:
        model.ensure_padding()
    export.write_model(model, changes, adapter.labels, dtype, folder)
    model.tokenizer.save_pretrained(folder)
    whole = {"quantize": "none", "dtype": "auto"}
    adapter.notes.model_copy(update=whole).write(folder)
    drift.report()


@dataclass
class _Drift:
    """How far the merged weights are from those that the adapter was trained with."""

    dtype: str
    quantize: str
    # Sums of squares.
    weights: float = 0.0
    change: float = 0.0
    rounding: float = 0.0
    quantizing: float = 0.0

    def add(self, weight: Tensor, change: Tensor) -> None:
        self.weights += _squares(weight)
        self.change += _squares(change)
        if self.dtype != "float32":
            exact = weight + change
            self.rounding += _squares(exact.astype(self.dtype).astype(np.float32) - exact)
        if self.quantize != "none":
            self.quantizing += _squares(quantized(weight, self.quantize) - weight)

    def report(self) -> None:
        if self.rounding and self.change:
            notice(
                f"Drift: rounding to {self.dtype} moves the weights by "
                f"{math.sqrt(self.rounding / self.change):.1%} of the adapter's own change. "
                "float32 keeps all of it."
            )
        if self.quantizing:
            notice(
                f"Drift: the adapter was trained on {self.quantize} weights, and is added to the "
                f"unquantized ones, which differ by "
                f"{math.sqrt(self.quantizing / self.weights):.1%}. "
                "`remotetune evaluate` shows what that does to the loss."
            )


def _squares(tensor: Tensor) -> float:
    return float(np.vdot(tensor, tensor))
