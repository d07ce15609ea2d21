"""Fills a decoder from Hugging Face safetensors, and adds an adapter to one."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import qwix
from flax import nnx
from jax.sharding import Mesh, NamedSharding

from remotetune.errors import ModelError
from remotetune.recipes.engines.jax import compile_cache, lora, sharding, state_dict_map
from remotetune.recipes.engines.jax.architecture import Architecture
from remotetune.recipes.engines.jax.decoder import Decoder
from remotetune.recipes.models.lora import Adapter
from remotetune.recipes.models.lora_targets import LoraTargets, new_head_tensor
from remotetune.recipes.models.model_info import Model
from remotetune.recipes.models.sharded_weights import Shards
from remotetune.recipes.models.tensors import Tensor, Tensors, grown


def load_decoder(
    model: Model, arch: Architecture, mesh: Mesh, *, stored: str | None = None, seed: int = 0
) -> Decoder:
    """Quantizes a matrix at a time. The weights are kept as `stored`, or else as they compute."""
    compile_cache.enable()
    shards = Shards(model.repository)
    if arch.tied_head and not arch.classes and shards.has_own_head():
        raise ModelError(
            f"The config.json of {model.settings.name} ties the head to the embeddings, and its "
            "files hold another head.\n  Save it again with transformers, or pass engine='torch'."
        )
    decoder = _structure(arch, lora.Rules(model.settings.quantize), mesh)
    tables = state_dict_map.table_slots(arch).values()

    def read(slot: state_dict_map.Slot, name: str) -> Tensor:
        if slot in tables:
            table = shards.expect(name, (arch.stored_vocabulary, arch.width))
            return grown(table, arch.vocabulary)
        if name == state_dict_map.HEAD and shards.shapes.get(name) != slot.shape:
            return new_head_tensor(name, slot.shape, seed)
        return slot.inward(shards.expect(name, slot.shape))

    def fill(slot: state_dict_map.Slot) -> None:
        def where(size: tuple[int, ...]) -> NamedSharding:
            return NamedSharding(mesh, sharding.weight_spec(mesh.shape, arch, slot.path, size))

        parent, attribute = slot.parent(decoder), slot.path[-1]
        is_wide = slot.is_norm or slot.names == (state_dict_map.HEAD,)
        store = _storage(getattr(parent, attribute), "float32" if is_wide else stored or arch.dtype)
        parts = (store(read(slot, name)) for name in slot.names)
        if slot.is_stacked:
            placed = sharding.place_layers(parts, len(slot.names), where)
        else:
            placed = sharding.place(whole := next(parts), where(whole.shape))
        setattr(parent, attribute, jax.tree.map(nnx.Param, placed))

    for slot in state_dict_map.model_slots(arch):
        fill(slot)
    return decoder


def lora_targets(
    decoder: Decoder, labels: tuple[str, ...], new_tokens: Sequence[int]
) -> LoraTargets:
    arch = decoder.config

    def rows(tokens: Sequence[int]) -> Tensors:
        whole = sharding.replicated(decoder.mesh)
        take = jax.jit(lambda table: table[np.array(tokens)], out_shardings=whole)
        slots = state_dict_map.table_slots(arch).values()
        tables = {slot.names[0].removesuffix(".weight"): array_at(decoder, slot) for slot in slots}
        return {name: np.array(take(table), np.float32) for name, table in tables.items()}

    head = {state_dict_map.HEAD: np.array(decoder.score[...])} if labels else {}
    return LoraTargets(arch.shapes, labels, head, arch.vocabulary, new_tokens, rows)


def with_adapter(decoder: Decoder, adapter: Adapter, dropout: float) -> Decoder:
    """Another decoder, which shares this one's weights."""
    arch, mesh = decoder.config, decoder.mesh
    rules = lora.rules_for(arch, decoder.rules.quantize, adapter, dropout)
    adapted = _structure(arch, rules, mesh)
    for slot in state_dict_map.model_slots(arch):
        setattr(slot.parent(adapted), slot.path[-1], getattr(slot.parent(decoder), slot.path[-1]))
    values = adapter.tensors()
    for slot in state_dict_map.adapter_slots(arch, rules):
        array = sharding.place(slot.join(values), sharding.replicated(mesh))
        setattr(slot.parent(adapted), slot.path[-1], nnx.LoRAParam(array))
    return adapted


def array_at(decoder: Decoder, slot: state_dict_map.Slot) -> jax.Array:
    return getattr(slot.parent(decoder), slot.path[-1]).get_value()


def _structure(arch: Architecture, rules: lora.Rules, mesh: Mesh) -> Decoder:
    decoder: Decoder = nnx.eval_shape(lambda: Decoder(arch, rules, nnx.Rngs(0)))
    decoder.mesh = mesh
    return decoder


def _storage(abstract: Any, dtype: str) -> Callable[[Any], Any]:
    """Converts a tensor to the form that Qwix chose for it, in host memory."""
    if isinstance(abstract, nnx.Param):
        return lambda tensor: tensor.astype(dtype, copy=False)
    how = abstract.how

    @jax.jit
    def quantize(matrix: jax.Array) -> qwix.QArray:
        return qwix.quantize(
            matrix.astype(jnp.float32),
            how.qtype,
            channelwise_axes=how.channelwise_axes,
            tiled_axes=how.tiled_axes,
            scale_dtype=dtype,
        )

    return lambda matrix: abstract.replace(array=jax.device_get(quantize(matrix)))
