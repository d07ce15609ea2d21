"""The log-probabilities of a bin's labels, in a few fixed shapes and with the head in chunks."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from remotetune.recipes.data.pack import Bin
from remotetune.recipes.engines.jax.decoder import Decoder

_SHORTEST = 64


class Batch(NamedTuple):
    """A padded `Bin`. Only the first `labels` of the nodes, targets and runs are real."""

    tokens: Any
    positions: Any
    subtree_end: Any
    nodes: Any
    targets: Any
    runs: Any
    labels: Any


def rounded(length: int, least: int = _SHORTEST) -> int:
    """Each shape is compiled anew, so use 64, 96, 128, 192, 256 and so on."""
    power = 1 << (max(length, least) - 1).bit_length()
    return power * 3 // 4 if max(length, least) <= power * 3 // 4 else power


def padded(batch: Bin, chunk: int) -> Batch:
    lines, length = batch.tokens.shape
    shape = rounded(lines, least=1), rounded(length)
    padding = ((0, shape[0] - lines), (0, shape[1] - length))
    # Unused label slots cost nothing, and this many keep the labels from adding shapes.
    slots = -(-rounded(len(batch.nodes), least=shape[0] * shape[1]) // chunk) * chunk
    spare = (0, slots - len(batch.nodes))
    return Batch(
        np.pad(batch.tokens, padding),
        np.pad(batch.positions, padding),
        np.maximum(np.pad(batch.subtree_end, padding), np.arange(1, shape[1] + 1, dtype=np.int32)),
        np.pad(batch.nodes // length * shape[1] + batch.nodes % length, spare),
        np.pad(batch.targets, spare),
        np.pad(batch.runs, spare),
        np.int32(len(batch.nodes)),
    )


def states(decoder: Decoder, batch: Batch, **options: Any) -> jax.Array:
    """The hidden state of each label's node. `options` are those of `Decoder.hidden`."""
    index = jnp.arange(batch.tokens.shape[1])
    query, key = index[None, :, None], index[None, None, :]
    mask = (key <= query) & (query < batch.subtree_end[:, None, :])
    hidden, _ = decoder.hidden(batch.tokens, batch.positions, mask, **options)
    return hidden.reshape(-1, hidden.shape[-1])[batch.nodes]


def with_frozen_head(
    decoder: Decoder, hidden: jax.Array, batch: Batch, chunk: int, *, slopes: bool = True
) -> jax.Array:
    """Zero in the unused slots. Without `slopes` there is no gradient."""
    constant = jax.lax.stop_gradient(hidden)

    # A label depends on one hidden state alone, so its gradient is a vector. Taking that while
    # the chunk's logits exist means that they are neither kept nor computed twice.
    def run_chunk(number: jax.Array, done: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, ...]:
        inputs, targets = (
            jax.lax.dynamic_slice_in_dim(x, number * chunk, chunk)
            for x in (constant, batch.targets)
        )

        scores, pull_back = jax.vjp(lambda x: _scores(decoder, x, targets), inputs)
        parts = zip(done, (scores, *pull_back(jnp.ones_like(scores))), strict=True)
        return tuple(
            jax.lax.dynamic_update_slice_in_dim(whole, part, number * chunk, 0)
            for whole, part in parts
        )

    empty = jnp.zeros(len(hidden), jnp.float32), jnp.zeros_like(constant)
    scores, vectors = jax.lax.fori_loop(0, -(-batch.labels // chunk), run_chunk, empty)
    if slopes:  # Otherwise nothing reads them, and XLA drops them.
        scores += ((hidden - constant) * vectors).sum(1)  # Adds zero, with the right gradient.
    return jnp.where(jnp.arange(len(hidden)) < batch.labels, scores, 0)


def with_trained_head(decoder: Decoder, hidden: jax.Array, batch: Batch, chunk: int) -> jax.Array:
    """A head that is trained needs each chunk's logits again in the backward pass."""

    def run_chunk(parts: tuple[jax.Array, jax.Array, jax.Array]) -> jax.Array:
        start, inputs, targets = parts
        return jax.lax.cond(
            start < batch.labels,
            lambda: _scores(decoder, inputs, targets),
            lambda: jnp.zeros(chunk, jnp.float32),
        )

    slots = jnp.arange(len(hidden))
    chunks = (
        slots[::chunk],
        hidden.reshape(-1, chunk, hidden.shape[1]),
        batch.targets.reshape(-1, chunk),
    )
    scores = jax.lax.map(jax.checkpoint(run_chunk, prevent_cse=False), chunks)
    return jnp.where(slots < batch.labels, scores.ravel(), 0)


def _scores(decoder: Decoder, hidden: jax.Array, targets: jax.Array) -> jax.Array:
    logits = decoder.logits(hidden)
    return jnp.take_along_axis(logits, targets[:, None], 1)[:, 0] - jax.nn.logsumexp(logits, 1)
