"""A decoder made of Tunix's embedder and layers, which Tunix's sampler can drive.

One layer object holds every layer's weights along a leading axis and is scanned over. So Qwix
rewrites one layer and XLA compiles one, whatever the depth.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from remotetune.recipes.engines.jax import attention, cpu_attention, lora, sharding
from remotetune.recipes.engines.jax.architecture import Architecture
from remotetune.recipes.engines.jax.attention import LayerCache
from remotetune.recipes.engines.jax.attention_kernels import Kernel
from remotetune.recipes.engines.jax.layers import layer_form


class Cache(NamedTuple):
    layers: LayerCache
    # The position of each cached token, since a window is measured in positions.
    positions: jax.Array


def new_layer(arch: Architecture, rngs: nnx.Rngs) -> nnx.Module:
    layer = layer_form(arch).new_layer(arch, rngs)
    layer.attn = attention.Attention(arch, rngs)
    for name in layer_form(arch).NORMS:
        setattr(layer, name, attention.rms_norm(arch, arch.width, rngs))
    for name in arch.projections:
        if name.startswith("mlp."):
            setattr(layer.mlp, name.removeprefix("mlp."), attention.linear(arch, name, rngs))
    return layer


class Decoder(nnx.Module):
    def __init__(self, arch: Architecture, rules: lora.Rules, rngs: nnx.Rngs) -> None:
        """Makes the structure, with one layer's shapes. `weights.py` fills it."""
        self.config = arch
        self.rules = rules
        self.mesh: Any = None
        self.embedder = layer_form(arch).new_embedder(arch, rngs)
        self.layers = lora.apply(new_layer(arch, rngs), arch, rules, rngs)
        self.final_norm = attention.rms_norm(arch, arch.width, rngs)
        if arch.has_token_head:
            self.lm_head = nnx.Param(jnp.zeros((arch.vocabulary, arch.width), arch.dtype))
        if arch.classes:
            self.score = nnx.Param(jnp.zeros((arch.classes, arch.width)))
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
        arch = self.config
        seen = positions
        if cache is not None:
            used = cache.layers.used[0]
            seen = jax.lax.dynamic_update_slice_in_dim(cache.positions, positions, used, 1)
        distance = positions[:, :, None] - seen[:, None, :]
        # Within a layer, XLA would take each sine again for every head.
        by_layer = np.array(arch.frequencies, np.float32)
        frequencies, kinds = np.unique(by_layer, axis=0, return_inverse=True)
        ropes = jax.vmap(lambda own: attention.rotation(positions, own))(frequencies)
        # What is trained is kept in float32, and computes in the model's type. Norms stay wide.
        graph, norms, rest = nnx.split(self.layers, nnx.PathContains("w"), ...)
        rest = jax.tree.map(lambda x: x.astype(arch.dtype) if x.dtype == jnp.float32 else x, rest)

        def run_layer(x: jax.Array, parts: Any) -> tuple[jax.Array, LayerCache | None]:
            state, kind, window, layer_cache, key = parts
            layer = nnx.merge(graph, *state)
            layer.attn.kernel = kernel
            if key is not None:
                layer = lora.with_dropout(layer, arch, self.rules, key)
            elif jax.default_backend() == "cpu":
                lora.transpose_gradients(layer, self.rules)
            layer_cache, x = layer(
                sharding.by_row(self.mesh, x) if cache is None else x,
                jax.tree.map(lambda angles: angles[kind], ropes),
                layer_cache,
                mask & (distance < window),
            )
            return x, layer_cache

        # Keeping only the projections' outputs also keeps dequantized weights out of memory.
        policies = jax.checkpoint_policies
        kept = policies.save_from_both_policies(
            policies.dots_with_no_batch_dims_saveable,
            policies.save_only_these_names(cpu_attention.KEPT),
        )
        x, layer_caches = jax.lax.scan(
            jax.checkpoint(run_layer, policy=None if checkpointing else kept, prevent_cse=False),
            self._embed(tokens),
            (
                (norms, rest),
                kinds,
                jnp.array(arch.windows),
                None if cache is None else cache.layers,
                None if dropout_key is None else jax.random.split(dropout_key, arch.layers),
            ),
        )
        return self.final_norm(x), None if cache is None else Cache(layer_caches, seen)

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
        # The sampler passes a weight's type, and trained weights are wider than they compute.
        arch, dtype = self.config, self.config.dtype
        size = (arch.layers, batch_size, cache_size, arch.kv_heads, arch.head_dim)
        used = jnp.zeros(arch.layers, jnp.int32)
        layers = LayerCache(jnp.zeros(size, dtype), jnp.zeros(size, dtype), used)
        return Cache(layers, jnp.zeros((batch_size, cache_size), jnp.int32))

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
