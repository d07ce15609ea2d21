"""Fills a decoder from Hugging Face safetensors, quantising one matrix at a time."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import qwix
from flax import nnx
from safetensors import SafetensorError, safe_open

from remotetune.errors import ModelError
from remotetune.recipes.engines.jax import lora
from remotetune.recipes.engines.jax.architecture import Architecture
from remotetune.recipes.engines.jax.decoder import Decoder, layer_norms
from remotetune.recipes.hub import Repository


def load_decoder(repository: Repository, shape: Architecture, rules: lora.Rules) -> Decoder:
    """The adapter's matrices are left for `lora.put`."""
    read = _Checkpoint(repository).read
    decoder: Decoder = nnx.eval_shape(lambda: Decoder(shape, rules, nnx.Rngs(0)))
    layers = decoder.layers

    def table(name: str) -> nnx.Param:
        return nnx.Param(
            jnp.asarray(read(name, (shape.vocabulary, shape.width)).astype(shape.dtype))
        )

    def norm(name: str, width: int) -> Any:
        # Gemma multiplies by one plus its weight.
        return read(f"{name}.weight", (width,)).astype(np.float32) + (shape.family == "gemma3")

    def stacked(load: Callable[[str], Any]) -> Any:
        parts = [load(f"layers.{index}") for index in range(shape.layers)]
        return jax.tree.map(lambda *arrays: nnx.Param(jnp.asarray(np.stack(arrays))), *parts)

    def fill_norm(module: Any, name: str, width: int) -> None:
        module.w = stacked(lambda layer: norm(f"{layer}.{name}", width))

    def fill_linear(module: Any, name: str, inputs: int, outputs: int) -> None:
        store = _storage(module.kernel, shape.dtype)
        module.kernel = stacked(
            lambda layer: store(read(f"{layer}.{name}.weight", (outputs, inputs)).T)
        )
        if module.use_bias:
            module.bias = stacked(
                lambda layer: read(f"{layer}.{name}.bias", (outputs,)).astype(shape.dtype)
            )

    decoder.embedder.input_embedding = table("embed_tokens.weight")
    decoder.final_norm.w = nnx.Param(jnp.asarray(norm("norm", shape.width)))
    if not shape.tied_head:
        decoder.lm_head = table("lm_head.weight")
    for ours, theirs in layer_norms(shape).items():
        fill_norm(getattr(layers, ours), theirs, shape.width)
    if layers.attn.normalises:
        for name in ("q_norm", "k_norm"):
            fill_norm(getattr(layers.attn, name), f"self_attn.{name}", shape.head_dim)
    for name, sizes in shape.projections.items():
        fill_linear(lora.module(layers, name), name, *sizes)
    return decoder


def _storage(abstract: Any, dtype: str) -> Callable[[Any], Any]:
    """Converts a matrix to the form that Qwix chose for this kernel, in host memory."""
    if isinstance(abstract, nnx.Param):
        return lambda matrix: matrix.astype(dtype)
    how = abstract.how

    @jax.jit
    def quantise(matrix: jax.Array) -> qwix.QArray:
        return qwix.quantize(
            matrix.astype(jnp.float32),
            how.qtype,
            channelwise_axes=how.channelwise_axes,
            tiled_axes=how.tiled_axes,
            scale_dtype=dtype,
        )

    return lambda matrix: abstract.replace(array=jax.device_get(quantise(matrix)))


class _Checkpoint:
    def __init__(self, repository: Repository) -> None:
        self._name = repository.name
        single = repository.file("model.safetensors")
        index = (
            {} if single else repository.json("model.safetensors.index.json").get("weight_map", {})
        )
        paths = [repository.file(name) for name in sorted(set(index.values()))] or [single]
        if None in paths:
            raise ModelError(
                f"{self._name} has no complete set of safetensors files, which the JAX engine "
                "reads.\n  For weights in another format, pass engine='torch'."
            )
        try:
            files = [safe_open(path, "numpy") for path in paths]
        except SafetensorError as error:
            raise ModelError(
                f"The weights of {self._name} are damaged: {error}\n  Fetch them again."
            ) from None
        self._tensors = {
            _within_decoder(key): functools.partial(file.get_tensor, key)
            for file in files
            for key in list(file.keys())
        }

    def read(self, name: str, expected: tuple[int, ...]) -> Any:
        tensor = self._tensors[name]() if name in self._tensors else None
        if tensor is None or tensor.shape != expected:
            found = "is missing" if tensor is None else f"has the shape {tensor.shape}"
            raise ModelError(
                f"The weights of {self._name} do not match its config.json: {name} should have the "
                f"shape {expected}, and {found}.\n  Fetch or save the model again."
            )
        return tensor


def _within_decoder(key: str) -> str:
    """Checkpoints nest the decoder under `model` and `language_model`, in either order."""
    while key.startswith(("model.", "language_model.")):
        key = key.partition(".")[2]
    return key
