"""A layer's experts, of which each token goes through the few that its router has chosen."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import qwix
from flax import nnx
from jax.ad_checkpoint import checkpoint_name
from jax.sharding import Mesh, PartitionSpec

from remotetune.recipes.engines.jax import sharding
from remotetune.recipes.engines.jax.architecture import Architecture
from remotetune.recipes.engines.jax.modules import grouped_matmul
from remotetune.recipes.engines.jax.modules.builder import Builder, parameter

# The results that a recomputed layer keeps.
KEPT = "experts"


def choose(arch: Architecture, logits: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Each token's experts, and their weights."""
    shares = jax.nn.softmax(logits.astype(jnp.float32))
    # Kept, since a recomputed near tie could fall the other way.
    chosen = checkpoint_name(jax.lax.top_k(shares, arch.experts_per_token)[1], KEPT)
    weights = jnp.take_along_axis(shares, chosen, -1)
    return chosen, weights / weights.sum(-1, keepdims=True) if arch.normalizes_experts else weights


class Router(nnx.Module):
    """One that is no linear module in transformers, and so takes no adapter."""

    def __init__(self, build: Builder, *, has_bias: bool = False) -> None:
        self.arch = build.arch
        count = build.linears["mlp.experts.down_proj"][0]
        self.weight = parameter(count, self.arch.width)
        self.bias = parameter(count) if has_bias else None

    def __call__(self, x: jax.Array) -> tuple[jax.Array, jax.Array]:
        logits = jnp.einsum("...d,ed->...e", x, self.weight[...])
        return choose(self.arch, logits if self.bias is None else logits + self.bias[...])


class Projection(nnx.Module):
    """A matrix for each expert. Qwix has no adapter for these, and `weights.py` quantizes them."""

    def __init__(self, build: Builder, name: str, has_bias: bool) -> None:
        count, inputs, outputs = build.linears[name]
        self.rules = build.rules_of(name)
        self.kernel = parameter(count, inputs, outputs)
        self.bias = parameter(count, outputs) if has_bias else None
        if rank := self.rules.rank:
            self.kernel_lora_a = nnx.LoRAParam(jnp.zeros((count, inputs, rank)))
            self.kernel_lora_b = nnx.LoRAParam(jnp.zeros((count, rank, outputs)))

    def arrays(self, layer: jax.Array | None) -> Any:
        """The matrices that may be trained, those that are frozen, and the bias."""
        kernel, a, b = nnx.as_pure(self.kernel), None, None
        if self.rules.rank:
            a = self.kernel_lora_a[...]
            b = self.kernel_lora_b[...] * (self.rules.alpha / self.rules.rank)
        bias = None if self.bias is None else self.bias[...]
        if layer is None:
            assert not isinstance(kernel, qwix.QArray)
            return grouped_matmul.Matrices(kernel, a, b), None, bias
        return grouped_matmul.Matrices(None, a, b), grouped_matmul.Frozen(kernel, (layer,)), bias


class Experts(nnx.Module):
    # The decoder sets these for a pass. With a `layer`, the kernels are those of the whole stack.
    mesh: Mesh
    layer: jax.Array | None

    def __init__(
        self,
        build: Builder,
        path: str,
        activation: Callable[[jax.Array], jax.Array],
        *,
        has_bias: bool = False,
    ) -> None:
        """`activation` takes the gate and the input together."""
        self.count = build.linears[f"{path}.down_proj"][0]
        self.activation = activation
        self.gate_up_proj = Projection(build, f"{path}.gate_up_proj", has_bias)
        self.down_proj = Projection(build, f"{path}.down_proj", has_bias)

    def __call__(self, x: jax.Array, chosen: jax.Array, weights: jax.Array) -> jax.Array:
        arrays = [one.arrays(self.layer) for one in (self.gate_up_proj, self.down_proj)]
        run = self._on_mesh if self.mesh.size > 1 else functools.partial(self._mix, self.count)
        return checkpoint_name(run(x, chosen, weights, arrays), KEPT)

    def _on_mesh(self, x: jax.Array, chosen: jax.Array, weights: jax.Array, arrays: Any) -> Any:
        """XLA would sort all ranks' tokens together. Quantized experts travel as they are."""
        mesh, count = self.mesh, self.count
        # Along these axes the experts stay where they are. A sampler's token goes to them.
        axes: tuple[str, ...] = ()
        for axis in ("tp", "fsdp") if x.shape[1] == 1 else ("tp",):
            if count % mesh.shape[axis] == 0:
                axes, count = (*axes, axis), count // mesh.shape[axis]

        def of_device(x: jax.Array, chosen: jax.Array, weights: jax.Array, arrays: Any) -> Any:
            if count == self.count:
                return self._mix(count, x, chosen, weights, arrays)
            # Those of other devices come after this one's own.
            chosen = (chosen - jax.lax.axis_index(axes) * count) % self.count
            return jax.lax.psum(self._mix(count, x, chosen, weights, arrays), axes)

        own = PartitionSpec(axes or None)
        stack = grouped_matmul.Frozen(PartitionSpec(None, *own), PartitionSpec())
        if "fsdp" not in axes and mesh.shape["fsdp"] > 1:
            arrays = [(some, frozen and frozen.cut_out(), bias) for some, frozen, bias in arrays]
            stack = grouped_matmul.Frozen(own, ())
        is_split = "fsdp" not in axes and sharding.splits_rows(mesh, len(x))
        rows = PartitionSpec(sharding.DP_AXES if is_split else None)
        specs = rows, rows, rows, [(own, frozen and stack, own) for _, frozen, _ in arrays]
        run = jax.shard_map(of_device, mesh=mesh, in_specs=specs, out_specs=rows, check_vma=False)
        return run(x, chosen, weights, arrays)

    def _mix(
        self, count: int, x: jax.Array, chosen: jax.Array, weights: jax.Array, arrays: Any
    ) -> jax.Array:
        """What the first `count` experts add."""
        (*gate_up, inner_bias), (*down, outer_bias) = arrays
        order = jnp.argsort(chosen.ravel())
        places = jnp.argsort(order).reshape(-1, chosen.shape[-1])
        experts = chosen.ravel()[order]
        sizes = jnp.bincount(experts, length=self.count).at[count:].set(0)
        shares = weights.ravel()[order, None].astype(x.dtype)
        rows = _spread(x.reshape(-1, x.shape[-1]), order // chosen.shape[-1], places)
        inner = checkpoint_name(grouped_matmul.multiply(rows, sizes, *gate_up), KEPT)
        if inner_bias is not None:
            inner += _by_row(inner_bias, experts)
        # Weighed here, the results need not be kept for the gradient of their weights.
        results = grouped_matmul.multiply(self.activation(inner) * shares, sizes, *down)
        if outer_bias is not None:
            results += shares * _by_row(outer_bias, experts)
        return _collect(results, order // chosen.shape[-1], places).reshape(x.shape)


def _by_row(bias: jax.Array, experts: jax.Array) -> jax.Array:
    """Through float32, since its gradient adds up thousands of rows one by one."""
    return bias.astype(jnp.float32).at[experts].get(mode="fill", fill_value=0).astype(bias.dtype)


# Each of these two is the other's gradient, for which JAX would scatter.
@jax.custom_vjp
def _spread(x: jax.Array, tokens: jax.Array, places: jax.Array) -> jax.Array:
    return x[tokens]


@jax.custom_vjp
def _collect(rows: jax.Array, tokens: jax.Array, places: jax.Array) -> jax.Array:
    return rows[places].sum(1)


_spread.defvjp(
    lambda x, *index: (_spread(x, *index), index),
    lambda index, grads: (_collect(grads, *index), None, None),
)
_collect.defvjp(
    lambda rows, *index: (_collect(rows, *index), index),
    lambda index, grads: (_spread(grads, *index), None, None),
)
