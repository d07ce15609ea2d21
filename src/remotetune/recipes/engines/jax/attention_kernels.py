"""Chooses how attention is computed: whole, or skipping the blocks that are masked."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
from jax.experimental.pallas.ops.tpu import splash_attention as splash
from jax.sharding import Mesh, PartitionSpec

from remotetune.recipes.engines import kernel_check
from remotetune.recipes.engines.jax import cpu_attention, gpu_attention, sharding
from remotetune.recipes.engines.jax.architecture import Architecture
from remotetune.recipes.engines.jax.cpu_attention import Sinks

# Booleans of [rows, queries, keys], or what a kernel's `prepare` has made of each row's.
Mask: TypeAlias = Any
CompilerOptions: TypeAlias = dict[str, Any] | None

_LANES = 128
# Each step of splash's grid has a fixed cost, which small blocks do not make up for.
_SPLASH_BLOCK = 512


@dataclass(frozen=True)
class Kernel:
    # Takes one row, as `cpu_attention.attend` does.
    attend: Callable[..., jax.Array]
    block: int
    mesh: Mesh
    # From one row's mask to the form that `attend` reads. A step does this once, for all layers.
    prepare: Callable[[jax.Array], Mask] = lambda mask: mask
    # The widths of heads for which it failed its trial.
    refused: frozenset[int] = frozenset()

    def takes(self, rows: int, length: int, head_dim: int) -> bool:
        """A packed microbatch has one row, and a short one has next to no block to skip."""
        is_packed = rows == math.prod(self.mesh.shape[axis] for axis in sharding.DP_AXES)
        has_blocks = length > 2 * self.block and length % self.block == 0
        return is_packed and has_blocks and head_dim not in self.refused

    def __call__(
        self,
        queries: jax.Array,
        keys: jax.Array,
        values: jax.Array,
        mask: Mask,
        sinks: Sinks = None,
    ) -> jax.Array:
        def of_rank(sinks: Sinks, *parts: Any) -> jax.Array:
            return self.attend(*jax.tree.map(lambda x: x[0], parts), sinks)[None]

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


def choose(arch: Architecture, mesh: Mesh, options: CompilerOptions = None) -> Kernel | None:
    """`options` are those that the step is compiled with."""
    platform = jax.default_backend()
    if platform == "cpu" and mesh.size == 1:
        return Kernel(cpu_attention.attend, cpu_attention.TILE, mesh)
    # These kernels multiply in the chip's own precision, which float32 does not ask for.
    if platform == "gpu" and arch.dtype != "float32":
        return for_gpu(arch, mesh, options)
    return for_tpu(arch, mesh, options) if platform == "tpu" and arch.dtype == "bfloat16" else None


def for_gpu(arch: Architecture, mesh: Mesh, options: CompilerOptions = None) -> Kernel | None:
    """cuDNN has flash attention from compute capability 8. Other makers' chips give a name."""
    major = str(getattr(jax.local_devices()[0], "compute_capability", "")).partition(".")[0]
    if not major.isdigit() or int(major) < 8:
        return None
    kernel = Kernel(gpu_attention.attend, gpu_attention.BLOCK, mesh)
    return _tried("cuDNN's flash attention", kernel, arch, 6 * kernel.block, options)


def for_tpu(
    arch: Architecture, mesh: Mesh, options: CompilerOptions = None, *, interpret: bool = False
) -> Kernel | None:
    kernel = splash_kernel(arch, mesh, interpret=interpret)
    return _tried("Splash attention", kernel, arch, 2 * _SPLASH_BLOCK, options)


def splash_kernel(arch: Architecture, mesh: Mesh, *, interpret: bool = False) -> Kernel:
    """Pallas's splash attention, untried. The blocks of all its operands share the chip's VMEM."""
    is_wide = any(stack.shape.head_dim > 256 for stack in arch.stacks)
    largest = _SPLASH_BLOCK // 2 if is_wide else _SPLASH_BLOCK
    prepare = functools.partial(_splash_blocks, largest=largest, interpret=interpret)
    return Kernel(functools.partial(_splash, interpret=interpret), _LANES, mesh, prepare)


def _splash_blocks(mask: jax.Array, largest: int, interpret: bool) -> Mask:
    """Splash keeps the mask, cut into blocks, in a tree of arrays that is called to attend."""
    size = max(x for x in range(_LANES, largest + 1, _LANES) if len(mask) % x == 0)
    sizes = (f"block_{side}{part}" for side in ("q", "kv") for part in ("", "_dq", "_dkv"))
    # Given an array for a mask, it finds the empty and the full blocks on the device.
    blocks = splash.make_splash_mha_single_device(
        mask[None],
        block_sizes=splash.BlockSizes(**dict.fromkeys(sizes, size)),
        residual_checkpoint_name=cpu_attention.KEPT,
        interpret=interpret,
    )
    # It traces this flag with the mask, and then branches on it, only to name its operations.
    blocks.fwd_mask_info = blocks.fwd_mask_info._replace(is_dynamic_mask=None)
    return blocks


def _splash(
    queries: jax.Array,
    keys: jax.Array,
    values: jax.Array,
    mask: Mask,
    sinks: Sinks = None,
    *,
    interpret: bool,
) -> jax.Array:
    blocks = mask if callable(mask) else _splash_blocks(mask, _SPLASH_BLOCK, interpret)
    return blocks(*(x.swapaxes(0, 1) for x in (queries, keys, values)), sinks=sinks).swapaxes(0, 1)


def _tried(
    name: str, kernel: Kernel, arch: Architecture, length: int, options: CompilerOptions
) -> Kernel | None:
    """Not every chip takes every head, and Gemma 4 has heads of two widths."""
    shapes = {(x.shape.kv_heads, x.shape.head_dim) for x in arch.stacks if x.shape.has_keys}
    trial = kernel, arch, length, options
    failed = {
        x
        for x in sorted(shapes)
        if not kernel_check.passes(name, functools.partial(_compare, *trial, *x))
    }
    return None if failed == shapes else replace(kernel, refused=frozenset(x for _, x in failed))


def _compare(
    kernel: Kernel,
    arch: Architecture,
    length: int,
    options: CompilerOptions,
    kv_heads: int,
    head_dim: int,
) -> list[float]:
    """Three rows that share a prefix, against plain attention."""

    def whole(
        queries: jax.Array, keys: jax.Array, values: jax.Array, mask: jax.Array, sinks: Sinks
    ) -> jax.Array:
        return plain(queries[None], keys[None], values[None], mask[None], sinks, 1.0)[0]

    @functools.partial(jax.jit, compiler_options=options)
    def errors() -> jax.Array:
        index = jnp.arange(length)
        row = index // (length // 3 + 9)
        mask = (index <= index[:, None]) & ((row == row[:, None]) | (index < 20))
        *inputs, grad_output = (
            jax.random.normal(jax.random.key(seed), (len(index), count, head_dim), arch.dtype)
            * head_dim**-0.25
            for seed, count in enumerate((arch.heads, kv_heads, kv_heads, arch.heads))
        )
        sinks = jnp.linspace(0, 4, arch.heads) if arch.support.has_sinks else None

        def results(attend: Callable[..., jax.Array], mask: Mask) -> list[jax.Array]:
            mixed, pull_back = jax.vjp(lambda x, own: attend(*x, mask, own), inputs, sinks)
            return [x.astype(jnp.float32) for x in jax.tree.leaves((mixed, pull_back(grad_output)))]

        pairs = zip(results(whole, mask), results(kernel.attend, kernel.prepare(mask)), strict=True)
        return jnp.stack([jnp.linalg.norm(a - b) / jnp.linalg.norm(a) for a, b in pairs])

    return list(errors().tolist())
