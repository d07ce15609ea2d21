"""Adds an adapter into its model's weights, with NumPy and a tensor at a time."""

import contextlib
import functools
import math
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from remotetune.errors import ModelError
from remotetune.recipes.messages.notices import notice
from remotetune.recipes.models import export, stored_quantization
from remotetune.recipes.models.dimensions import Dimensions
from remotetune.recipes.models.lora import Adapter, renamed
from remotetune.recipes.models.model_info import Model
from remotetune.recipes.models.quantization import HEAD_MODULES, quantized
from remotetune.recipes.models.sharded_weights import HEAD, Shards, check_safetensors, is_by_token
from remotetune.recipes.models.tensors import Tensor, grown

_ATTENTION = re.compile(r"model\.layers\.\d+\.self_attn\.")


def check_mergeable(model: Model) -> None:
    """Fetches no weights."""
    if stored_quantization.stays_quantized(model.config):
        raise stored_quantization.refusal(model, "so nothing can be added to its weights")
    check_safetensors(model.repository)


def check_fits(model: Model, adapter: Adapter) -> None:
    """That the model's files have a place for all of the adapter."""
    _changes(model, adapter, _Drift("float32", "none"))


def write_merged(model: Model, adapter: Adapter, dtype: str, folder: Path) -> None:
    with merging(model, adapter, dtype) as changes:
        if adapter.labels:
            model.ensure_padding()
        export.write_model(model, changes, adapter.labels, dtype, folder)
        model.tokenizer.save_pretrained(folder)
        whole = {"quantize": "none", "dtype": "auto"}
        adapter.notes.model_copy(update=whole).write(folder)


@contextlib.contextmanager
def merging(model: Model, adapter: Adapter, dtype: str) -> Iterator[dict[str, export.Change]]:
    """Gives the adapter's change to each stored tensor, and afterwards reports their drift."""
    check_mergeable(model)
    drift = _Drift(dtype, adapter.notes.quantize)
    yield _changes(model, adapter, drift)
    drift.report()


def _changes(model: Model, adapter: Adapter, drift: "_Drift") -> dict[str, export.Change]:
    shards = Shards(model.repository)

    def add(a: Tensor, b: Tensor, transposed: bool, stored: Tensor, part: export.Part) -> Tensor:
        if part:
            expert, rows = part
            a, b = a[expert], b[expert, rows]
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
    unloaded = _unloaded(model, adapter)
    for module, (*experts, inputs, outputs) in adapter.shapes.items():
        family, name = model.family, module if experts else f"{module}.weight"
        transposed = family.has_transposed_experts if experts else family.is_transposed
        shape = (*experts, *((inputs, outputs) if transposed else (outputs, inputs)))
        key = shards.key(name) or ""
        if module in unloaded or key in changes:
            raise _misfit(model, f"which takes no adapter for {module}")
        if shards.shapes.get(key) != shape or (experts and not _is_oriented(model, shards, key)):
            raise _misfit(model, f"whose files have no {name} with the shape {shape}")
        changes[key] = functools.partial(add, *adapter.weights[module], transposed)
    for table, rows in adapter.rows.items():
        key = shards.key(f"{table}.weight") or _tied_table(shards, table) or ""
        if adapter.labels and f"{table}.weight" == HEAD:  # A classifier has none.
            continue
        if rows.shape != (len(adapter.tokens), *shards.shapes.get(key, ())[1:]) or not key:
            raise _misfit(model, f"whose files have no table {table} for rows of {rows.shape}")
        changes[key] = functools.partial(put, rows)
    if max(adapter.tokens, default=0) >= model.embeddings:
        raise _misfit(model, f"whose tokenizer has no token {max(adapter.tokens)}")
    for name, tensor in adapter.head.items():
        is_head = any(re.match(rf"{module}\.", name) for module in HEAD_MODULES)
        is_stored = shards.shapes.get(shards.key(name) or "") == tensor.shape
        if model.family.linears and not (is_head or is_stored):
            raise _misfit(model, f"which has no {name} with the shape {tensor.shape}")
    return changes | export.replacements(adapter.head)


def _unloaded(model: Model, adapter: Adapter) -> set[str]:
    """Files may hold what transformers leaves out, such as Gemma 4's unused keys and values."""
    found = {module for module in adapter.weights if module.startswith(export.SPECULATIVE)}
    if model.family.linears:
        known = renamed(Dimensions.of(model, lambda _: None).linears, {})
        modules = renamed({module: module for module in adapter.weights}, {}).items()
        found |= {
            module for name, module in modules if _ATTENTION.match(name) and name not in known
        }
    return found


def _is_oriented(model: Model, shards: Shards, stack: str) -> bool:
    """Whether it is certain which axis has the inputs, which a square matrix does not show."""
    if model.family.linears or stack not in shards.stored:
        return True
    module = stack.rpartition(".")[0]
    experts, *down = shards.shapes.get(f"{module}.down_proj", (0,))
    gate_up = shards.shapes.get(f"{module}.gate_up_proj")
    return len(down) == 2 and gate_up == (experts, 2 * down[1], down[0])


def _tied_table(shards: Shards, table: str) -> str | None:
    """Of embeddings and a head that are tied, either one may be what is stored."""
    tables = list(filter(is_by_token, shards.stored))
    return tables[0] if len(tables) == 1 and is_by_token(f"{table}.weight") else None


def _misfit(model: Model, what: str) -> ModelError:
    # Without a record, it may well be the right model.
    renamed = (
        " If this is that model, transformers changes its layout on loading: train without merge, "
        "and use PEFT's merge_and_unload()."
    )
    return ModelError(
        f"The adapter does not fit {model.settings.name}, {what}.\n"
        f"  Use the model that the adapter was trained on.{renamed * (not model.family.linears)}"
    )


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
