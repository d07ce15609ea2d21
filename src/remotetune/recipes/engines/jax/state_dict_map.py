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
        parts = [self.inward(tensors.get(x, np.zeros(self.shape, np.float32))) for x in self.names]
        return np.stack(parts) if self.is_stacked else parts[0]

    def split(self, array: Tensor) -> Tensors:
        parts = (array if self.is_stacked else array[None]) - np.float32(self.offset)
        named = zip(self.names, parts, strict=True)
        return {name: part.T if self.is_transposed else part for name, part in named}


def table_slots(arch: Architecture) -> dict[str, Slot]:
    """The embeddings and any output head of its own, by the attribute for their trained rows."""
    size = (arch.vocabulary, arch.width)
    name = f"{arch.prefix}.embed_tokens.weight"
    tables = {"input_rows": Slot(("embedder", "input_embedding"), (name,), size)}
    if arch.has_token_head:
        tables["output_rows"] = Slot(("lm_head",), ("lm_head.weight",), size)
    return tables


def model_slots(arch: Architecture) -> Iterator[Slot]:
    offset = arch.family.norm_offset

    def in_layers(path: list[str], name: str, size: tuple[int, ...], offset: int = 0) -> Slot:
        return Slot(("layers", *path), tuple(arch.module_names(name)), size, offset)

    yield from table_slots(arch).values()
    yield Slot(("final_norm", "w"), (f"{arch.prefix}.norm.weight",), (arch.width,), offset)
    if arch.classes:
        yield Slot(("score",), (HEAD,), (arch.classes, arch.width))
    for ours, theirs in layer_form(arch).NORMS.items():
        yield in_layers([ours, "w"], f"{theirs}.weight", (arch.width,), offset)
    for name in ("q_norm", "k_norm") if arch.support.has_qk_norm else ():
        yield in_layers(["attn", name, "w"], f"self_attn.{name}.weight", (arch.head_dim,), offset)
    for name, (inputs, outputs) in arch.projections.items():
        yield in_layers([*lora.path(name), "kernel"], f"{name}.weight", (outputs, inputs))
        if name.partition(".")[2] in arch.biased:
            yield in_layers([*lora.path(name), "bias"], f"{name}.bias", (outputs,))


def adapter_slots(arch: Architecture, rules: lora.Rules) -> Iterator[Slot]:
    for projection in sorted(rules.adapted):
        inputs, outputs = arch.projections[projection]
        for letter, size in (("A", (rules.rank, inputs)), ("B", (outputs, rules.rank))):
            path = ("layers", *lora.path(projection), f"kernel_lora_{letter.lower()}")
            names = (matrix_key(name, letter) for name in arch.module_names(projection))
            yield Slot(path, tuple(names), size)
    if rules.adapted and arch.classes:
        yield Slot(("score",), (head_key(HEAD),), (arch.classes, arch.width))
    for attribute, table in table_slots(arch).items() if rules.tokens else ():
        name = rows_key(table.names[0].removesuffix(".weight"))
        yield Slot((attribute,), (name,), (len(rules.tokens), arch.width))
