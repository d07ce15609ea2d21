"""Chooses how attention is computed: whole, or skipping the blocks that are masked."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax.experimental.pallas.ops.tpu import splash_attention as splash
from jax.sharding import Mesh, PartitionSpec

from remotetune.recipes.engines import kernel_check
from remotetune.recipes.engines.jax import cpu_attention, sharding
from remotetune.recipes.engines.jax.architecture import Architecture
from remotetune.recipes.engines.jax.cpu_attention import Sinks


@dataclass(frozen=True)
class Kernel:
    # Takes one row, as `cpu_attention.attend` does.
    attend: Callable[..., jax.Array]
    block: int
    mesh: Mesh

    def takes(self, rows: int, length: int) -> bool:
        """A packed microbatch has one row, and a short one has next to no block to skip."""
        is_packed = rows == math.prod(self.mesh.shape[axis] for axis in sharding.DP_AXES)
        return is_packed and length > 2 * self.block and length % self.block == 0

    def __call__(
        self,
        queries: jax.Array,
        keys: jax.Array,
        values: jax.Array,
        mask: jax.Array,
        sinks: Sinks = None,
    ) -> jax.Array:
        def of_rank(sinks: Sinks, *parts: jax.Array) -> jax.Array:
            return self.attend(*(part[0] for part in parts), sinks)[None]

        if self.mesh.size == 1:
            return of_rank(sinks, queries, keys, values, mask)
        # XLA cannot split a kernel by itself.
        heads = None if keys.shape[2] % self.mesh.shape["tp"] else "tp"
        by_head = PartitionSpec(sharding.DP_AXES, None, heads)
        specs = (PartitionSpec(heads), by_head, by_head, by_head, PartitionSpec(sharding.DP_AXES))
        return jax.shard_map(
            of_rank, mesh=self.mesh, in_specs=specs, out_specs=by_head, check_vma=False
        )(sinks, queries, keys, values, mask)


def plain(
    queries: jax.Array,
    keys: jax.Array,
    values: jax.Array,
    mask: jax.Array,
    sinks: Sinks,
    scale: float,
) -> jax.Array:
    """Every score of every row."""
    # JAX asks for a float16 product that only GPUs have.
    if queries.dtype == jnp.float16 and jax.default_backend() != "gpu":
        queries, keys, values = (x.astype(jnp.float32) for x in (queries, keys, values))
    bias = None
    if sinks is not None:
        bias = jnp.pad(sinks[None, :, None, None], ((0, 0), (0, 0), (0, 0), (keys.shape[1], 0)))
        keys, values = (jnp.pad(x, ((0, 0), (0, 1), (0, 0), (0, 0))) for x in (keys, values))
        mask = jnp.pad(mask, ((0, 0), (0, 0), (0, 1)), constant_values=True)
    return jax.nn.dot_product_attention(queries, keys, values, bias, mask[:, None], scale=scale)


def choose(arch: Architecture, mesh: Mesh) -> Kernel | None:
    platform = jax.default_backend()
    if platform == "cpu" and mesh.size == 1:
        return Kernel(cpu_attention.attend, cpu_attention.TILE, mesh)
    # The kernel multiplies in the chip's own precision, which float32 does not ask for.
    return for_tpu(arch, mesh) if platform == "tpu" and arch.dtype == "bfloat16" else None


def for_tpu(arch: Architecture, mesh: Mesh, *, interpret: bool = False) -> Kernel | None:
    """Pallas's splash attention. Not every chip takes every head, so it is tried before use."""
    kernel = Kernel(functools.partial(_splash, interpret=interpret), 128, mesh)
    heads = {(x.shape.kv_heads, x.shape.head_dim) for x in arch.stacks if x.shape.has_keys}
    errors = (error for sizes in sorted(heads) for error in _compare(kernel, arch, *sizes))
    return kernel if kernel_check.passes("Splash attention", lambda: errors) else None


def _splash(
    queries: jax.Array,
    keys: jax.Array,
    values: jax.Array,
    mask: jax.Array,
    sinks: Sinks = None,
    *,
    interpret: bool,
) -> jax.Array:
    # Given an array for a mask, it finds the empty and the full blocks on the device.
    kernel = splash.make_splash_mha_single_device(
        mask[None], residual_checkpoint_name=cpu_attention.KEPT, interpret=interpret
    )
    # It traces this flag with the mask, and then branches on it, only to name its operations.
    kernel.fwd_mask_info = kernel.fwd_mask_info._replace(is_dynamic_mask=None)
    return kernel(*(x.swapaxes(0, 1) for x in (queries, keys, values)), sinks=sinks).swapaxes(0, 1)


def _compare(kernel: Kernel, arch: Architecture, kv_heads: int, head_dim: int) -> list[float]:
    """Three rows end to end, against plain attention."""

    def whole(
        queries: jax.Array, keys: jax.Array, values: jax.Array, mask: jax.Array, sinks: Sinks
    ) -> jax.Array:
        return plain(queries[None], keys[None], values[None], mask[None], sinks, 1.0)[0]

    @jax.jit
    def errors() -> jax.Array:
        index = jnp.arange(3 * kernel.block)
        row = index // (kernel.block + 9)
        mask = (index <= index[:, None]) & (row == row[:, None])
        *inputs, grad_output = (
            jax.random.normal(jax.random.key(seed), (len(index), count, head_dim), arch.dtype)
            * head_dim**-0.25
            for seed, count in enumerate((arch.heads, kv_heads, kv_heads, arch.heads))
        )
        sinks = jnp.linspace(0, 4, arch.heads) if arch.support.has_sinks else None

        def results(attend: Callable[..., jax.Array]) -> list[jax.Array]:
            mixed, pull_back = jax.vjp(lambda x, own: attend(*x, mask, own), inputs, sinks)
            return [x.astype(jnp.float32) for x in jax.tree.leaves((mixed, pull_back(grad_output)))]

        pairs = zip(results(whole), results(kernel.attend), strict=True)
        return jnp.stack([jnp.linalg.norm(a - b) / jnp.linalg.norm(a) for a, b in pairs])

    return list(errors().tolist())
