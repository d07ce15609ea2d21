"""Where each of Hugging Face's and PEFT's tensors lies in a decoder, and in what form."""

import functools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from remotetune.recipes.engines.jax import lora
from remotetune.recipes.engines.jax.architecture import Architecture
from remotetune.recipes.engines.jax.layers import layer_form
from remotetune.recipes.models.lora import head_key, matrix_key, rows_key
from remotetune.recipes.models.tensors import Tensor, Tensors

HEAD = "score.weight"


@dataclass(frozen=True)
class Slot:
    """One of a decoder's arrays. In the layers, it stacks a tensor from each."""

    path: tuple[str, ...]
    names: tuple[str, ...]
    # Of each tensor, as Hugging Face stores it.
    shape: tuple[int, ...]
    # What is added to it here.
    offset: int = 0

    @property
    def is_stacked(self) -> bool:
        return self.path[0] == "layers"

    @property
    def is_transposed(self) -> bool:
        return self.path[-1].startswith("kernel")

    @property
    def is_norm(self) -> bool:
        return self.path[-1] == "w"

    def parent(self, decoder: Any) -> Any:
        return functools.reduce(getattr, self.path[:-1], decoder)

    def inward(self, tensor: Tensor) -> Tensor:
        tensor = tensor.astype(np.float32) + self.offset if self.offset else tensor
        return tensor.T if self.is_transposed else tensor

    def join(self, tensors: Mapping[str, Tensor]) -> Tensor:
        """An adapter that leaves a layer out has zeros there, which get no gradient."""
        parts = [
            self.inward(tensors.get(name, np.zeros(self.shape, np.float32))) for name in self.names
        ]
        return np.stack(parts) if self.is_stacked else parts[0]

    def split(self, array: Tensor) -> Tensors:
        parts = (array if self.is_stacked else array[None]) - np.float32(self.offset)
        return {
            name: part.T if self.is_transposed else part
            for name, part in zip(self.names, parts, strict=True)
        }


def table_slots(shape: Architecture) -> dict[str, Slot]:
    """The embeddings and any output head of its own, by the attribute for their trained rows."""
    size = (shape.vocabulary, shape.width)
    name = f"{shape.prefix}.embed_tokens.weight"
    tables = {"input_rows": Slot(("embedder", "input_embedding"), (name,), size)}
    if shape.has_token_head:
        tables["output_rows"] = Slot(("lm_head",), ("lm_head.weight",), size)
    return tables


def model_slots(shape: Architecture) -> Iterator[Slot]:
    offset = shape.family.norm_offset

    def in_layers(path: list[str], name: str, size: tuple[int, ...], offset: int = 0) -> Slot:
        return Slot(("layers", *path), tuple(shape.module_names(name)), size, offset)

    yield from table_slots(shape).values()
    yield Slot(("final_norm", "w"), (f"{shape.prefix}.norm.weight",), (shape.width,), offset)
    if shape.classes:
        yield Slot(("score",), (HEAD,), (shape.classes, shape.width))
    for ours, theirs in layer_form(shape).NORMS.items():
        yield in_layers([ours, "w"], f"{theirs}.weight", (shape.width,), offset)
    for name in ("q_norm", "k_norm") if shape.support.has_qk_norm else ():
        yield in_layers(["attn", name, "w"], f"self_attn.{name}.weight", (shape.head_dim,), offset)
    for name, (inputs, outputs) in shape.projections.items():
        yield in_layers([*lora.path(name), "kernel"], f"{name}.weight", (outputs, inputs))
        if name.partition(".")[2] in shape.biased:
            yield in_layers([*lora.path(name), "bias"], f"{name}.bias", (outputs,))


def adapter_slots(shape: Architecture, rules: lora.Rules) -> Iterator[Slot]:
    for projection in sorted(rules.adapted):
        inputs, outputs = shape.projections[projection]
        for letter, size in (("A", (rules.rank, inputs)), ("B", (outputs, rules.rank))):
            path = ("layers", *lora.path(projection), f"kernel_lora_{letter.lower()}")
            names = (matrix_key(name, letter) for name in shape.module_names(projection))
            yield Slot(path, tuple(names), size)
    if rules.adapted and shape.classes:
        yield Slot(("score",), (head_key(HEAD),), (shape.classes, shape.width))
    for attribute, table in table_slots(shape).items() if rules.tokens else ():
        name = rows_key(table.names[0].removesuffix(".weight"))
        yield Slot((attribute,), (name,), (len(rules.tokens), shape.width))
