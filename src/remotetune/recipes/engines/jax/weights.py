"""Fills a decoder from Hugging Face safetensors, and adds an adapter to one."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import qwix
from flax import nnx
from jax.sharding import Mesh, NamedSharding

from remotetune.recipes.engines.jax import compile_cache, lora, sharding, state_dict_map
from remotetune.recipes.engines.jax.architecture import Architecture
from remotetune.recipes.engines.jax.decoder import Decoder
from remotetune.recipes.engines.jax.state_dict_map import Slot
from remotetune.recipes.models.lora import Adapter
from remotetune.recipes.models.lora_targets import LoraTargets, experts, new_head_tensor, routers
from remotetune.recipes.models.model_info import Model
from remotetune.recipes.models.quantization import nf4_block
from remotetune.recipes.models.sharded_weights import HEAD, Shards
from remotetune.recipes.models.tensors import Tensor, Tensors, grown


def load_decoder(
    model: Model, arch: Architecture, mesh: Mesh, *, stored: str | None = None, seed: int = 0
) -> Decoder:
    """Quantizes a matrix at a time. The weights are kept as `stored`, or else as they compute."""
    compile_cache.enable()
    shards = Shards(model.repository)
    # transformers leaves two stored tables apart, and takes a head that is alone for both.
    head_alone = arch.tied_head and not shards.key(f"{arch.prefix}.embed_tokens.weight")
    if arch.tied_head and not (arch.classes or head_alone) and shards.has_own_head():
        arch = replace(arch, tied_head=False)
    quantize, linears = model.settings.quantize, arch.shapes
    spared = routers(linears) if model.quantizes_experts else experts(linears)
    quantized = frozenset(() if quantize == "none" else linears.keys() - spared)
    decoder = _structure(arch, lora.Rules(quantize, quantized), mesh)
    stored_rows = dict.fromkeys(("input_embedding", "lm_head"), arch.stored_vocabulary)
    stored_rows["embedding"] = arch.layer_input_vocabulary

    def read(slot: Slot, name: str) -> Tensor:
        if head_alone and slot.path[-1] == "input_embedding" and shards.key(HEAD):
            name = HEAD
        if rows := stored_rows.get(slot.path[-1]):
            return grown(shards.expect(name, (rows, slot.shape[1])), slot.shape[0])
        if name == state_dict_map.HEAD and shards.shapes.get(name) != slot.shape:
            return new_head_tensor(name, slot.shape, seed)
        return slot.inward(shards.expect(name, slot.shape))

    for slot in decoder.slots:
        parent, attribute = slot.parent(decoder), slot.path[-1]
        is_narrow = state_dict_map.is_narrow(slot.path) or attribute in stored_rows
        store = _storage(parent, attribute, stored or arch.dtype if is_narrow else "float32")
        where = functools.partial(_where, decoder, slot)
        parts = (store(read(slot, name)) for name in slot.names)
        if slot.is_stacked:
            placed = sharding.place_layers(parts, len(slot.names), where)
        else:
            placed = jax.tree.map(lambda x, at=where: sharding.place(x, at(x.shape)), next(parts))
        old = getattr(parent, attribute)
        kind = type(old) if isinstance(old, nnx.Variable) else nnx.Param
        setattr(parent, attribute, jax.tree.map(kind, placed))
    return decoder


def lora_targets(
    decoder: Decoder, labels: tuple[str, ...], new_tokens: Sequence[int]
) -> LoraTargets:
    arch = decoder.config

    def rows(tokens: Sequence[int]) -> Tensors:
        whole = sharding.replicated(decoder.mesh)
        take = jax.jit(lambda table: table[np.array(tokens)], out_shardings=whole)
        slots = (slot for slot in decoder.slots if slot.path in state_dict_map.TABLES.values())
        tables = {slot.names[0].removesuffix(".weight"): array_at(decoder, slot) for slot in slots}
        return {name: np.array(take(table), np.float32) for name, table in tables.items()}

    head = {state_dict_map.HEAD: np.array(decoder.score[...])} if labels else {}
    return LoraTargets(arch.shapes, labels, head, arch.vocabulary, new_tokens, rows)


def with_adapter(decoder: Decoder, adapter: Adapter, dropout: float) -> Decoder:
    """Another decoder, which shares this one's weights."""
    adapted = _structure(decoder.config, decoder.rules.with_adapter(adapter, dropout), decoder.mesh)
    values = adapter.tensors()
    for slot in adapted.slots:
        if slot.is_adapter:
            array = slot.join(values)
            value = nnx.LoRAParam(sharding.place(array, _where(adapted, slot, array.shape)))
        else:
            value = getattr(slot.parent(decoder), slot.path[-1])
        setattr(slot.parent(adapted), slot.path[-1], value)
    return adapted


def array_at(decoder: Decoder, slot: Slot) -> jax.Array:
    return getattr(slot.parent(decoder), slot.path[-1]).get_value()


def _structure(arch: Architecture, rules: lora.Rules, mesh: Mesh) -> Decoder:
    decoder: Decoder = nnx.eval_shape(lambda: Decoder(arch, rules, nnx.Rngs(0)))
    decoder.mesh, decoder.slots = mesh, tuple(state_dict_map.slots_of(decoder))
    return decoder


def _where(decoder: Decoder, slot: Slot, shape: tuple[int, ...]) -> NamedSharding:
    mesh = decoder.mesh
    return NamedSharding(mesh, sharding.weight_spec(mesh.shape, decoder.config, slot.path, shape))


def _storage(module: Any, attribute: str, dtype: str) -> Callable[[Any], Any]:
    """Converts a tensor to the form that its module computes with, in host memory."""
    if attribute != "kernel" or module.rules.quantize == "none":
        return lambda tensor: tensor.astype(dtype, copy=False)
    abstract = module.kernel

    def store(tensor: Tensor) -> Any:
        if tensor.ndim == 2:
            return abstract.replace(array=quantize(tensor))
        return jax.tree.map(lambda *parts: np.stack(parts), *map(quantize, tensor))

    def quantize(matrix: Tensor) -> Any:
        return jax.device_get(_quantize(matrix, module.rules.quantize, dtype))

    return store


@functools.partial(jax.jit, static_argnums=(1, 2))
def _quantize(matrix: jax.Array, kind: str, dtype: str) -> qwix.QArray:
    """One of [inputs, outputs]. int8 has one scale for each output."""
    tiles = {0: nf4_block(len(matrix))} if kind == "nf4" else {}
    wide = matrix.astype(jnp.float32)
    return qwix.quantize(wide, kind, channelwise_axes=[1], tiled_axes=tiles, scale_dtype=dtype)
