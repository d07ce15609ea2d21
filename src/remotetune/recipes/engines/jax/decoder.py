"""A decoder made of Tunix's embedder and layers, which Tunix's sampler can drive.

One layer object holds the weights of a stack of layers along a leading axis, and is scanned over.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from remotetune.recipes.engines.jax import cpu_attention, gpu_attention, layer_scan, lora, sharding
from remotetune.recipes.engines.jax.architecture import Architecture
from remotetune.recipes.engines.jax.attention_kernels import Kernel, Mask
from remotetune.recipes.engines.jax.layers import layer_form
from remotetune.recipes.engines.jax.modules import delta_rule, experts, lora_linear
from remotetune.recipes.engines.jax.modules.builder import Builder
from remotetune.recipes.engines.jax.modules.context import Context
from remotetune.recipes.engines.jax.modules.layer_inputs import LayerInputs
from remotetune.recipes.engines.jax.stacks import Stack
from remotetune.recipes.engines.jax.state_dict_map import Slot, is_narrow
from remotetune.recipes.models.rope import Rope

# Keeping little more than the linear modules' outputs also keeps dequantized weights out of memory.
_KEPT = jax.checkpoint_policies.save_from_both_policies(
    jax.checkpoint_policies.save_only_these_names(
        lora_linear.KEPT, cpu_attention.KEPT, delta_rule.KEPT, experts.KEPT
    ),
    gpu_attention.is_kept,
)


class Cache(NamedTuple):
    # For each stack, what its layers' `attn` remember.
    stacks: list[Any]
    # The position of each cached token, since a window is measured in positions.
    positions: jax.Array
    used: jax.Array
    # For each stack, the keys and values of what all rows open with. They count as its first slots.
    common: list[Any] | None = None


class Decoder(nnx.Module):
    def __init__(self, arch: Architecture, rules: lora.Rules, rngs: nnx.Rngs) -> None:
        """Makes the structure, with one layer's shapes for each stack. `weights.py` fills it."""
        self.config = arch
        self.rules = rules
        self.mesh: Any = None
        self.slots: tuple[Slot, ...] = ()
        form, outer = layer_form(arch), Builder(arch, None, rules, rngs)
        self.embedder = form.new_embedder(arch, rngs)
        self.layer_inputs = LayerInputs(outer) if arch.layer_input_width else None
        self.layers = nnx.List(form.new_layer(Builder(arch, x, rules, rngs)) for x in arch.stacks)
        self.final_norm = outer.norm()
        if arch.has_token_head:
            self.lm_head = nnx.Param(jnp.zeros((arch.vocabulary, arch.width), arch.dtype))
        if arch.classes:
            kind = nnx.LoRAParam if rules.adapted else nnx.Param
            self.score = kind(jnp.zeros((arch.classes, arch.width)))
        if rules.tokens:
            self.input_rows = nnx.LoRAParam(jnp.zeros((len(rules.tokens), arch.width)))
        if rules.tokens and arch.has_token_head:
            self.output_rows = nnx.LoRAParam(jnp.zeros((len(rules.tokens), arch.width)))

    def __call__(
        self,
        tokens: jax.Array,
        positions: jax.Array,
        cache: Cache | None,
        attention_mask: jax.Array,
        decode_only_last_token: bool = False,
    ) -> tuple[jax.Array, Cache | None]:
        hidden, cache = self.hidden(tokens, positions, attention_mask, cache)
        logits = self.logits(hidden[:, -1:] if decode_only_last_token else hidden)
        # Every host reads the tokens that a sampler draws from them.
        return logits if cache is None else sharding.everywhere(self.mesh, logits), cache

    def hidden(
        self,
        tokens: jax.Array,
        positions: jax.Array,
        mask: jax.Array,
        cache: Cache | None = None,
        *,
        dropout_key: jax.Array | None = None,
        checkpointing: bool = False,
        kernel: Kernel | None = None,
    ) -> tuple[jax.Array, Cache | None]:
        arch, (rows, length) = self.config, tokens.shape
        seen, among_new, used = positions, mask, None
        if cache is not None:
            used = cache.used
            seen = jax.lax.dynamic_update_slice_in_dim(cache.positions, positions, used, 1)
            among_new = jax.lax.dynamic_slice_in_dim(mask, used, length, 2)
        windows, distance = sorted(set(arch.windows)), positions[:, :, None] - seen[:, None, :]

        @functools.cache
        def masks_for(reader: Kernel | None) -> Mask:
            """One for each distinct window, of which a layer only has to pick its own."""
            masks = jnp.stack([mask & (distance < window) for window in windows])
            return jax.vmap(jax.vmap(reader.prepare))(masks) if reader else masks

        is_hybrid = any(stack.shape.is_recurrent for stack in arch.stacks)
        ancestry = delta_rule.ancestry_of(among_new) if is_hybrid else None
        x = self._embed(tokens)
        layer_inputs = self._layer_inputs(tokens, x, dropout_key)
        keys = None if dropout_key is None else jax.random.split(dropout_key, arch.layers)
        is_frozen = bool(self.rules.adapted or self.rules.quantized) or cache is not None

        keeps_rows = cache is None or self.mesh.shape["fsdp"] == 1

        def plan(stack: Stack, layers: nnx.Module, caches: Any) -> tuple[layer_scan.Step, Any]:
            shape, numbers = stack.shape, np.array(stack.numbers)
            # Within a layer, XLA would take each sine again for every head.
            rotations, kinds = _rotations([arch.ropes[x] for x in numbers], positions)
            scanned, layer_at = self._unstacked(layers, is_frozen)
            reader = kernel if kernel and kernel.takes(rows, length, shape.head_dim) else None
            masks = masks_for(reader)

            def run_layer(carried: Any, parts: Any) -> tuple[Any, Any]:
                (x, lent), (state, index, kind, window, (memory, common), (key, own)) = (
                    carried,
                    parts,
                )
                layer = layer_at(state, index)
                if cache is None:  # A sampler's few tokens are cheaper to move than the weights.
                    self._gather_quantized(layer, stack)
                lora.prepare(layer, key)
                sin, cos = (angles[kind] for angles in rotations)
                borrowed = None if shape.has_keys else lent.get(shape.shares)
                remembered, x = layer(
                    sharding.by_row(self.mesh, x) if keeps_rows else x,
                    Context(sin, cos, positions, used, reader, ancestry, borrowed, own),
                    memory if common is None else (*memory, *common),
                    jax.tree.map(lambda x: x[window], masks),
                )
                if shape.shares and shape.has_keys:
                    lent = lent | {shape.shares: remembered}
                return (x, lent), None if memory is None else remembered[:2]

            step = jax.checkpoint(
                run_layer, policy=None if checkpointing else _KEPT, prevent_cse=False
            )
            places = np.searchsorted(windows, arch.windows)[numbers]
            by_number = jax.tree.map(lambda x: x[numbers], (keys, layer_inputs))
            return step, (scanned, np.arange(len(numbers)), kinds, places, caches, by_number)

        caches = [None] * len(arch.stacks) if cache is None else cache.stacks
        common = (cache and cache.common) or [None] * len(arch.stacks)
        held = list(zip(caches, common, strict=True))
        steps, inputs = zip(*map(plan, arch.stacks, self.layers, held), strict=True)
        lent = {
            stack.shape.shares: tuple(x[0] for x in jax.tree.leaves(own))
            or layers.attn.new_cache(rows, length)
            for stack, layers, own in zip(arch.stacks, self.layers, held, strict=True)
            if stack.shape.shares and stack.shape.has_keys
        }
        (x, _), caches = layer_scan.scan(arch.stacks, steps, (x, lent), inputs)
        return self.final_norm(x), cache and Cache(caches, seen, cache.used + length, cache.common)

    def logits(self, hidden: jax.Array) -> jax.Array:
        def times(head: nnx.Variable) -> jax.Array:
            matrix = head[...].astype(hidden.dtype)
            return jnp.einsum("...d,vd->...v", hidden, matrix, preferred_element_type=jnp.float32)

        if self.config.classes:
            return times(self.score)
        tied = self.config.tied_head
        logits = times(self.embedder.input_embedding if tied else self.lm_head)
        if tokens := self.rules.tokens:
            rows = self.input_rows if tied else self.output_rows
            logits = logits.at[..., np.array(tokens)].set(times(rows))
        cap = self.config.logit_cap
        return cap * jnp.tanh(logits / cap) if cap else logits

    def init_cache(self, batch_size: int, cache_size: int, dtype: Any) -> Cache:
        """The sampler passes a weight's type, and trained weights are wider than they compute."""

        def of_stack(stack: Stack, layers: nnx.Module) -> Any:
            one = layers.attn.new_cache(batch_size, cache_size)
            return jax.tree.map(lambda x: jnp.zeros((len(stack.numbers), *x.shape), x.dtype), one)

        stacks = list(map(of_stack, self.config.stacks, self.layers))
        return Cache(stacks, jnp.zeros((batch_size, cache_size), jnp.int32), jnp.int32(0))

    def _narrowed(self, module: nnx.Module) -> nnx.Module:
        """What is trained is kept in float32, and computes in the model's type."""
        graph, narrow, wide = nnx.split(module, lambda path, _: is_narrow(path), ...)
        dtype = self.config.dtype
        narrow = jax.tree.map(lambda x: x.astype(dtype) if x.dtype == jnp.float32 else x, narrow)
        return nnx.merge(graph, narrow, wide)

    def _unstacked(self, layers: nnx.Module, is_frozen: bool) -> tuple[Any, Any]:
        """What a scan has to cut up, and a function from a part of that and its index to a layer.

        A scan within a scan would copy frozen weights twice, so the layer takes its own.
        """
        graph, scanned, of_experts, others = nnx.split(
            self._narrowed(layers),
            nnx.LoRAParam if is_frozen else nnx.Variable,
            nnx.All(nnx.PathContains("experts"), nnx.PathContains("kernel")),
            ...,
        )

        def layer_at(state: nnx.State, index: jax.Array) -> nnx.Module:
            own = layer_scan.part_at(others, index)
            layer = nnx.merge(graph, state, of_experts, own, copy=True)
            for _, module in nnx.iter_modules(layer):
                if isinstance(module, experts.Experts):
                    module.mesh, module.layer = self.mesh, index if is_frozen else None
            return layer

        return scanned, layer_at

    def _gather_quantized(self, layer: nnx.Module, stack: Stack) -> None:
        """Experts gather their own."""
        number = self.config.stacks.index(stack)
        for path, module in nnx.iter_modules(layer):
            if isinstance(module, lora_linear.LoraLinear) and module.rules.quantize != "none":
                where = self.mesh, self.config, ("layers", number, *path, "kernel")
                gather = functools.partial(sharding.gathered, *where)
                module.kernel = jax.tree.map(gather, module.kernel)

    def _layer_inputs(self, tokens: jax.Array, x: jax.Array, key: jax.Array | None) -> Any:
        if self.layer_inputs is None:
            return None
        module = nnx.clone(self._narrowed(self.layer_inputs))
        lora.prepare(module, None if key is None else jax.random.fold_in(key, self.config.layers))
        return module(tokens, x)

    def _embed(self, tokens: jax.Array) -> jax.Array:
        arch = self.config
        x = self.embedder.encode(tokens).astype(arch.dtype)
        if not self.rules.tokens:
            return x
        trained = jnp.array(self.rules.tokens)
        places = jnp.searchsorted(trained, tokens).clip(max=len(trained) - 1)
        rows = self.input_rows[...][places].astype(arch.dtype)
        if layer_form(arch).SCALES_EMBEDDINGS:
            rows *= jnp.sqrt(arch.width).astype(arch.dtype)
        return jnp.where((trained[places] == tokens)[..., None], rows, x)


def _rotations(ropes: list[Rope], positions: jax.Array) -> tuple[Any, Any]:
    """The sines and cosines of each distinct rope, and which of those each of `ropes` is."""
    distinct = sorted(set(ropes))
    frequencies, gains = (np.array(x, np.float32) for x in zip(*distinct, strict=True))
    angles = positions[:, :, None, None] * frequencies[:, None, None, None]
    rotations = [turn(angles) * gains[:, None, None, None, None] for turn in (jnp.sin, jnp.cos)]
    return rotations, np.array([distinct.index(rope) for rope in ropes])
