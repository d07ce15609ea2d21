"""Where each of Hugging Face's and PEFT's tensors lies in a decoder, and in what form."""

import functools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from flax import nnx

from remotetune.recipes.engines.jax.architecture import Architecture
from remotetune.recipes.engines.jax.layers import layer_form
from remotetune.recipes.models.lora import head_key, matrix_key, rows_key
from remotetune.recipes.models.tensors import Tensor, Tensors

HEAD = "score.weight"
# The embeddings and any output head of its own, by the attribute for their trained rows.
TABLES = {"input_rows": ("embedder", "input_embedding"), "output_rows": ("lm_head",)}

_OUTER_NAMES = {"embedder": "embed_tokens", "final_norm": "norm", "layer_inputs": ""}
# What Flax and Tunix call a module's `weight`.
_WEIGHTS = ("kernel", "w", "embedding", "input_embedding")
_LETTERS = {"kernel_lora_a": "A", "kernel_lora_b": "B"}


@dataclass(frozen=True)
class Slot:
    """One of a decoder's arrays. In the layers, it stacks a tensor from each of a stack's."""

    path: tuple[Any, ...]
    names: tuple[str, ...]
    # Of each tensor, as Hugging Face stores it.
    shape: tuple[int, ...]
    # Whether its last two axes are swapped here, and what is added to it.
    is_transposed: bool
    offset: int
    is_adapter: bool

    @property
    def is_stacked(self) -> bool:
        return bool(self.path[0] == "layers")

    def parent(self, decoder: Any) -> Any:
        def child(parent: Any, key: Any) -> Any:
            return parent[key] if isinstance(key, int) else getattr(parent, key)

        return functools.reduce(child, self.path[:-1], decoder)

    def turned(self, tensor: Tensor) -> Tensor:
        """From either form to the other. Of an optimizer's state, only what has all the axes."""
        is_turned = self.is_transposed and tensor.ndim == len(self.shape)
        return tensor.swapaxes(-1, -2) if is_turned else tensor

    def inward(self, tensor: Tensor) -> Tensor:
        return self.turned(tensor.astype(np.float32) + self.offset if self.offset else tensor)

    def join(self, tensors: Mapping[str, Tensor]) -> Tensor:
        """An adapter that leaves a layer out has zeros there, which get no gradient."""
        parts = [self.inward(tensors.get(x, np.zeros(self.shape, np.float32))) for x in self.names]
        return np.stack(parts) if self.is_stacked else parts[0]

    def split(self, array: Tensor) -> Tensors:
        parts = (array if self.is_stacked else array[None]) - np.float32(self.offset)
        return {name: self.turned(part) for name, part in zip(self.names, parts, strict=True)}


def is_narrow(path: Sequence[Any]) -> bool:
    """Whether it computes in the model's type. Norms, routers and the like stay in float32."""
    return any(key in ("kernel", "bias", *_LETTERS) for key in path)


def slots_of(decoder: Any) -> Iterator[Slot]:
    """Of a decoder that has not been filled, whose modules have Hugging Face's names."""
    arch = decoder.config
    for parents, module in nnx.iter_modules(decoder):
        for key, array in vars(module).items():
            if key == "kernel" or isinstance(array, nnx.Variable):  # Qwix wraps a quantized one.
                path, is_adapter = (*parents, key), isinstance(array, nnx.LoRAParam)
                is_stored_so = "experts" in path and arch.family.has_transposed_experts
                is_transposed = key in _LETTERS or (key == "kernel" and not is_stored_so)
                size = array.shape
                shape = (*size[:-2], size[-1], size[-2]) if is_transposed else size
                offset = arch.family.norm_offset * (key == "w")
                names = _names(arch, path, is_adapter)
                yield Slot(path, names, shape, is_transposed, offset, is_adapter)


def _names(arch: Architecture, path: tuple[Any, ...], is_adapter: bool) -> tuple[str, ...]:
    if path == ("score",):
        return (head_key(HEAD) if is_adapter else HEAD,)
    if path == ("lm_head",):
        return ("lm_head.weight",)
    if path[0] in TABLES:
        [table] = _names(arch, TABLES[path[0]], False)
        return (rows_key(table.removesuffix(".weight")),)
    stack, renamed = None, _OUTER_NAMES
    if path[0] == "layers":
        stack, path = arch.stacks[path[1]], path[2:]
        mixer = "linear_attn" if stack.shape.is_recurrent else "self_attn"
        renamed = {"attn": mixer, **layer_form(arch).NAMES}
    *parents, key = filter(None, (renamed.get(path[0], path[0]), *path[1:]))
    module = ".".join(parents)
    if key in _LETTERS:
        return tuple(matrix_key(name, _LETTERS[key]) for name in arch.full_names(stack, module))
    if "experts" in parents:  # In transformers, each of their projections is a bare parameter.
        return arch.full_names(stack, module + "_bias" * (key == "bias"))
    return arch.full_names(stack, ".".join([*parents, "weight" if key in _WEIGHTS else key]))
