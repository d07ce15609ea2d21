"""Multiplies rows that are sorted by their expert, each by the matrices of that expert alone.

`jax.lax.ragged_dot` does so only on a TPU. Elsewhere it multiplies every row by every matrix, so
there a loop takes a tile of one expert's rows at a time. Its gradient is written out, since JAX
cannot differentiate a loop of unknown length.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import qwix

from remotetune.recipes.engines.jax import layer_scan
from remotetune.recipes.engines.jax.modules import nf4


class Frozen(NamedTuple):
    """The experts of a whole stack, which may be quantized. To cut a layer out would copy it."""

    kernels: Any
    # The index of the layer, which is empty once that is cut out.
    layer: Any

    def at(self, *index: jax.Array) -> Any:
        return layer_scan.part_at(self.kernels, *self.layer, *index)

    def cut_out(self) -> "Frozen":
        """Without the barrier, XLA copies the whole stack into the layout of an all-gather."""
        return Frozen(jax.lax.optimization_barrier(self.at()), ())


class Matrices(NamedTuple):
    """Each is [experts, inputs, outputs]. The scale of the adapter is in `b`."""

    kernel: jax.Array | None
    a: jax.Array | None
    b: jax.Array | None


def multiply(
    rows: jax.Array, sizes: jax.Array, matrices: Matrices, frozen: Frozen | None
) -> jax.Array:
    """`sizes` counts each expert's rows, and ends with a 0 for each on another device.

    The rows after those that it counts give zeros.
    """
    # A sampler has few rows, and the loop does not touch the experts that have none.
    if jax.default_backend() != "tpu" or len(rows) < len(sizes):
        return _in_tiles(rows, sizes, matrices, frozen)
    is_used = (jnp.arange(len(rows)) < sizes.sum())[:, None]
    kernel = frozen and frozen.at()
    own = len(jax.tree.leaves((kernel, matrices))[0])
    dot = functools.partial(jax.lax.ragged_dot, group_sizes=sizes[:own])
    result = _product(dot, jnp.where(is_used, rows, 0), matrices, kernel)
    return jnp.where(is_used, result, 0)


def _product(dot: Any, rows: jax.Array, matrices: Matrices, frozen: Any) -> jax.Array:
    kernel = matrices.kernel if frozen is None else frozen
    if isinstance(kernel, qwix.QArray):
        kernel = nf4.dequantize(kernel) if nf4.is_nf4(kernel) else qwix.dequantize(kernel)
    result = dot(rows, kernel)
    return result if matrices.a is None else result + dot(dot(rows, matrices.a), matrices.b)


def _over_tiles(count: int, sizes: jax.Array, visit: Any, start: Any) -> Any:
    """Folds `visit(expert, first row, which rows are the expert's, carried)` over the tiles."""
    size = _tile_size(count, len(sizes))
    tiles, row_ends = -(-sizes // size), sizes.cumsum()
    tile_ends, numbers = tiles.cumsum(), jnp.arange(count // size + len(sizes))
    experts = (numbers[:, None] >= tile_ends[:-1]).sum(1)
    firsts = (row_ends - sizes)[experts] + (numbers - (tile_ends - tiles)[experts]) * size

    def run(number: jax.Array, carried: Any) -> Any:
        expert, first = experts[number], jnp.minimum(firsts[number], count - size)
        index = first + jnp.arange(size)[:, None]
        is_own = (firsts[number] <= index) & (index < row_ends[expert])
        return visit(expert, first, is_own, carried)

    return jax.lax.fori_loop(0, tile_ends[-1], run, start)


def _tile_size(rows: int, experts: int) -> int:
    """A larger tile wastes more rows, and a smaller one reads its matrix more often."""
    usual = 1 << (rows // experts).bit_length() >> 1
    return max(1, min(usual, 128 if jax.default_backend() == "cpu" else 1024))


@jax.custom_vjp
def _in_tiles(
    rows: jax.Array, sizes: jax.Array, matrices: Matrices, frozen: Frozen | None
) -> jax.Array:
    def visit(expert: jax.Array, first: jax.Array, is_own: jax.Array, results: jax.Array) -> Any:
        own = jax.tree.map(lambda x: x[expert], matrices)
        tile = jax.lax.dynamic_slice_in_dim(rows, first, len(is_own))
        result = _product(jnp.matmul, tile, own, frozen and frozen.at(expert))
        return _add(results, first, jnp.where(is_own, result, 0))

    outputs = jax.tree.leaves((frozen, matrices))[0].shape[-1]
    return _over_tiles(len(rows), sizes, visit, jnp.zeros((len(rows), outputs), rows.dtype))


def _forward(*inputs: Any) -> Any:
    return _in_tiles(*inputs), inputs


def _backward(inputs: Any, grads: jax.Array) -> Any:
    rows, sizes, matrices, frozen = inputs

    def visit(expert: jax.Array, first: jax.Array, is_own: jax.Array, sums: Any) -> Any:
        own = jax.tree.map(lambda x: x[expert], matrices)
        tile, grad = (jax.lax.dynamic_slice_in_dim(x, first, len(is_own)) for x in (rows, grads))
        product = functools.partial(_product, jnp.matmul, frozen=frozen and frozen.at(expert))
        grad_tile, grad_own = jax.vjp(product, tile, own)[1](jnp.where(is_own, grad, 0))
        grad_matrices = jax.tree.map(lambda x, part: _add(x, expert, part[None]), sums[1], grad_own)
        return _add(sums[0], first, grad_tile), grad_matrices

    zeros = jax.tree.map(jnp.zeros_like, (rows, matrices))
    grad_rows, grad_matrices = _over_tiles(len(rows), sizes, visit, zeros)
    return grad_rows, None, grad_matrices, None


def _add(whole: jax.Array, first: jax.Array, part: jax.Array) -> jax.Array:
    part += jax.lax.dynamic_slice_in_dim(whole, first, len(part))
    return jax.lax.dynamic_update_slice_in_dim(whole, part, first, 0)


_in_tiles.defvjp(_forward, _backward)
