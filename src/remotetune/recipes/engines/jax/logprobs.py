"""The log-probabilities of each dp rank's labels, with the head in chunks."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from remotetune.recipes.engines.jax.decoder import Decoder
from remotetune.recipes.engines.jax.microbatches import Batch

# Gives the logits of hidden states.
Head = Callable[[jax.Array], jax.Array]


def head_of(decoder: Decoder, temperature: float) -> Head:
    return decoder.logits if temperature == 1 else lambda x: decoder.logits(x) / temperature


def states(decoder: Decoder, batch: Batch, **options: Any) -> jax.Array:
    """The hidden state of each label's node, by dp rank. `options` go to `Decoder.hidden`."""
    dp_size, _, length = batch.tokens.shape
    tokens, positions, subtree_end = (x.reshape(-1, length) for x in batch[:3])
    index = jnp.arange(length)
    query, key = index[None, :, None], index[None, None, :]
    mask = (key <= query) & (query < subtree_end[:, None, :])
    hidden, _ = decoder.hidden(tokens, positions, mask, **options)
    by_rank = hidden.reshape(dp_size, -1, hidden.shape[-1])
    return jax.vmap(lambda x, nodes: x[nodes])(by_rank, batch.nodes)


def with_frozen_head(
    head: Head, hidden: jax.Array, batch: Batch, chunk: int, *, with_grad: bool = True
) -> jax.Array:
    """Zero in the unused slots. Without `with_grad` there is no gradient."""
    constant = jax.lax.stop_gradient(hidden)

    # A label depends on one hidden state alone, so its gradient is a vector. Taking that while
    # the chunk's logits exist means that they are neither kept nor computed twice.
    def run_chunk(number: jax.Array, done: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, ...]:
        inputs, targets = (
            jax.lax.dynamic_slice_in_dim(x, number * chunk, chunk, 1)
            for x in (constant, batch.targets)
        )
        logps, pull_back = jax.vjp(lambda x: _logprobs(head, x, targets), inputs)
        parts = zip(done, (logps, *pull_back(jnp.ones_like(logps))), strict=True)
        return tuple(
            jax.lax.dynamic_update_slice_in_dim(whole, part, number * chunk, 1)
            for whole, part in parts
        )

    empty = jnp.zeros(hidden.shape[:2], jnp.float32), jnp.zeros_like(constant)
    logps, vectors = jax.lax.fori_loop(0, -(-batch.labels.max() // chunk), run_chunk, empty)
    if with_grad:  # Otherwise nothing reads them, and XLA drops them.
        logps += ((hidden - constant) * vectors).sum(-1)  # Adds zero, with the right gradient.
    return _of_labels(logps, batch)


def with_trained_head(head: Head, hidden: jax.Array, batch: Batch, chunk: int) -> jax.Array:
    """A head that is trained needs each chunk's logits again in the backward pass."""
    dp_size, slots, _ = hidden.shape
    most = batch.labels.max()

    def run_chunk(parts: tuple[jax.Array, jax.Array, jax.Array]) -> jax.Array:
        start, inputs, targets = parts
        return jax.lax.cond(
            start < most,
            lambda: _logprobs(head, inputs, targets),
            lambda: jnp.zeros((dp_size, chunk), jnp.float32),
        )

    chunks = (
        x.reshape(dp_size, -1, chunk, *x.shape[2:]).swapaxes(0, 1) for x in (hidden, batch.targets)
    )
    logps = jax.lax.map(
        jax.checkpoint(run_chunk, prevent_cse=False), (jnp.arange(0, slots, chunk), *chunks)
    )
    return _of_labels(logps.swapaxes(0, 1).reshape(dp_size, slots), batch)


def _of_labels(logps: jax.Array, batch: Batch) -> jax.Array:
    return jnp.where(jnp.arange(logps.shape[1]) < batch.labels[:, None], logps, 0)


def _logprobs(head: Head, hidden: jax.Array, targets: jax.Array) -> jax.Array:
    logits = head(hidden)
    wanted = jnp.take_along_axis(logits, targets[..., None], -1)[..., 0]
    return wanted - jax.nn.logsumexp(logits, -1)
