"""Puts microbatches on their dp ranks' devices in a few fixed shapes, and reads logprobs back."""

import functools
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh

from remotetune.recipes.data.packing import Microbatch, padded_length, rounded
from remotetune.recipes.engines.base import MicrobatchGroup, TokenLogprobs, TokenLoss
from remotetune.recipes.engines.jax import sharding

_NOTHING = Microbatch(*np.zeros((3, 1, 1), np.int32), *np.zeros((3, 0), np.int32))


class Batch(NamedTuple):
    """Padded, by dp rank. The first `labels` of each rank's nodes, targets and ids are real."""

    tokens: Any
    positions: Any
    subtree_end: Any
    nodes: Any
    targets: Any
    sequence_ids: Any
    labels: Any


def feed(group: MicrobatchGroup, chunk: int, mesh: Mesh) -> Batch:
    """Every host finds the same shape, and fills only the dp ranks of its own devices."""
    every = [batch or _NOTHING for batch in group]
    rows = rounded(max(len(batch.tokens) for batch in every), least=1)
    longest = max(batch.tokens.shape[1] for batch in every)
    length = padded_length(longest, on_cpu=jax.default_backend() == "cpu")
    # Unused label slots cost nothing, and this many keep the labels from adding shapes.
    labels = rounded(max(len(batch.nodes) for batch in every), least=rows * length)
    slots = -(-labels // chunk) * chunk

    @functools.cache
    def of_rank(dp_rank: int) -> Batch:
        return _padded(every[dp_rank], rows, length, slots)

    def placed(field: int, shape: tuple[int, ...]) -> jax.Array:
        return jax.make_array_from_callback(
            (len(every), *shape),
            sharding.by_dp_rank(mesh),
            lambda index: of_rank(index[0].start or 0)[field][None],
        )

    shapes = [(rows, length)] * 3 + [(slots,)] * 3 + [()]
    return Batch(*(placed(field, shape) for field, shape in enumerate(shapes)))


def token_inputs(group: MicrobatchGroup, loss: TokenLoss, fed: Batch, mesh: Mesh) -> jax.Array:
    """A row of the loss's constants for each of the label slots of `fed`."""

    def of_rank(index: Any) -> Any:
        own = loss.inputs_of(group[index[0].start or 0] or _NOTHING)
        return np.pad(own, ((0, fed.nodes.shape[1] - len(own)), (0, 0)))[None]

    shape = *fed.nodes.shape, loss.loss_inputs.shape[1]
    return jax.make_array_from_callback(shape, sharding.by_dp_rank(mesh), of_rank)


def collect(group: MicrobatchGroup, logps: jax.Array) -> TokenLogprobs:
    """Of the devices that share a dp rank, the host of the first reports it."""
    return [
        (batch, np.asarray(shard.data)[0, : len(batch.nodes)])
        for shard in logps.addressable_shards
        if shard.replica_id == 0 and (batch := group[shard.index[0].start or 0])
    ]


def _padded(batch: Microbatch, rows: int, length: int, slots: int) -> Batch:
    height, width = batch.tokens.shape
    padding = ((0, rows - height), (0, length - width))
    spare = (0, slots - len(batch.nodes))
    return Batch(
        np.pad(batch.tokens, padding),
        np.pad(batch.positions, padding),
        np.maximum(np.pad(batch.subtree_end, padding), np.arange(1, length + 1, dtype=np.int32)),
        np.pad(batch.nodes // width * length + batch.nodes % width, spare),
        np.pad(batch.targets, spare),
        np.pad(batch.sequence_ids, spare),
        np.int32(len(batch.nodes)),
    )
