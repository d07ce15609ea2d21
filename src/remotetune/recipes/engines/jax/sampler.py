"""Decodes a batch in compiled steps, which the host starts without waiting for their tokens."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from remotetune.recipes.data.packing import Indices, rounded
from remotetune.recipes.distributed.process_group import Vector
from remotetune.recipes.engines.base import WHOLE_SHARE, Decode, Sampling
from remotetune.recipes.engines.jax import sharding
from remotetune.recipes.engines.jax.decoder import Cache, Decoder
from remotetune.recipes.engines.memory_budget import usual_tokens
from remotetune.recipes.engines.prefixes import Prefixes

# Each new shape is compiled, so a few tokens or rows fewer are not worth one.
_LEAST_SAVED = 1024
_FEWEST_ROWS = 4
_NARROWEST = 16


class State(NamedTuple):
    cache: Cache
    # Which of the cache's slots hold a token of each row, and not padding.
    filled: jax.Array


class Sampler:
    """`merged` makes the decoder of the weights that `prefill` is given, which are not copied."""

    def __init__(self, merged: Callable[..., Decoder], mesh: Mesh, jit: Any) -> None:
        self._merged, self._mesh = merged, mesh
        self._dp_size = mesh.size // mesh.shape["tp"]
        self._new = jit(self._empty, static_argnums=(1, 2))
        self._extend = jit(lambda *inputs: self._extended(*inputs)[0], donate_argnums=1)
        self._step = jit(self._stepped, donate_argnums=1, static_argnums=4)
        self._branch = jit(self._branched, static_argnums=(2, 3))
        self._take = jit(self._taken)

    def prefill(
        self, weights: Any, prompts: Sequence[list[int]], uniforms: Vector, sampling: Sampling
    ) -> Decode:
        parts = Prefixes.of(prompts, least_saved=_LEAST_SAVED)
        lines = [suffix[:-1] for suffix in parts.suffixes]
        common, own = _chunks([parts.common]), _chunks([lines[n] for n in self._padded(lines)])
        size, distinct = _width(own) + rounded(uniforms.shape[1], 16), len(self._padded(lines))
        state = self._new(weights, *((1, _width(common)) if common else (distinct, size)))
        for chunk in common:
            state = self._extend(weights, state, chunk)
        if common:
            state = self._branch(weights, state, distinct, size)
        for chunk in own:
            state = self._extend(weights, state, chunk)
        # The row of the batch that each line of the state has.
        rows = self._padded(prompts)
        state = self._take(state, np.array(parts.of_row, np.int32)[rows])
        tokens = np.array([prompts[row][-1] for row in rows], np.int32)
        # As a value and not a constant, so that another temperature compiles nothing.
        heat = np.float32(sampling.temperature) if sampling.temperature else None
        done = 0

        def decode(live: Sequence[int], steps: int) -> Indices:
            nonlocal state, rows, tokens, done
            places = np.array([rows.tolist().index(row) for row in live], np.int32)
            fewer = self._padded(live, _FEWEST_ROWS)
            if 2 * len(fewer) <= len(rows):
                kept, places = places[fewer], np.arange(len(live), dtype=np.int32)
                state, rows, tokens = self._take(state, kept), rows[kept], tokens[kept]
            columns = [tokens]
            for step in range(done, done := done + steps):
                draws = uniforms[rows, step], heat
                filters = sampling.top_k or 0, sampling.top_p
                state, drawn = self._step(weights, state, columns[-1], draws, filters)
                columns.append(drawn)
            written: Indices = np.stack(jax.device_get(columns[1:]), 1)
            tokens = written[:, -1]
            return written[places]

        return decode

    def _padded(self, rows: Sequence[object], least: int = 1) -> Indices:
        """Their numbers, and the last one again up to a shape that every dp rank has a part of."""
        each = rounded(-(-max(len(rows), least) // self._dp_size), 1)
        return np.arange(each * self._dp_size, dtype=np.int32).clip(max=len(rows) - 1)

    def _empty(self, weights: Any, rows: int, size: int) -> State:
        cache = self._merged(*weights).init_cache(rows, size, None)
        return self._placed(State(cache, jnp.zeros((rows, size), bool)))

    def _branched(self, weights: Any, opening: State, rows: int, size: int) -> State:
        """Rows that go on from the one of `opening`. Only a recurrent layer's state is copied."""
        decoder, (cache, filled) = self._merged(*weights), self._empty(weights, rows, size)
        stacks, common = list(cache.stacks), list(opening.cache.stacks)
        for number, stack in enumerate(decoder.config.stacks):
            if stack.shape.is_recurrent:
                stacks[number] = jax.tree.map(lambda x: x.repeat(rows, 1), common[number])
                common[number] = None
        pairs = (opening.cache.positions, cache.positions), (opening.filled, filled)
        positions, filled = (jnp.concatenate([x.repeat(rows, 0), rest], 1) for x, rest in pairs)
        return self._placed(State(Cache(stacks, positions, opening.cache.used, common), filled))

    def _taken(self, state: State, rows: jax.Array) -> State:
        stacks = jax.tree.map(lambda x: x[:, rows], state.cache.stacks)
        cache = state.cache._replace(stacks=stacks, positions=state.cache.positions[rows])
        return self._placed(State(cache, state.filled[rows]))

    def _extended(self, weights: Any, state: State, tokens: jax.Array) -> tuple[State, jax.Array]:
        """Negative tokens are padding, which comes first and sees only itself."""
        decoder, (before, filled), is_real = self._merged(*weights), state, tokens >= 0
        positions = (filled.sum(1, keepdims=True) + is_real.cumsum(1) - 1).clip(0)
        filled = jax.lax.dynamic_update_slice_in_dim(filled, is_real, before.used, 1)
        slots, own = jnp.arange(filled.shape[1]), before.used + jnp.arange(tokens.shape[1])[:, None]
        mask = (is_real[..., None] & filled[:, None] & (slots < own)) | (slots == own)
        hidden, cache = decoder.hidden(tokens.clip(0), positions, mask, before)
        assert cache

        def unless_idle(new: jax.Array, old: jax.Array) -> jax.Array:
            return jnp.where(is_real[:, -1].reshape(-1, *[1] * (new.ndim - 2)), new, old)

        # A recurrent layer would otherwise remember the padding of a row that has not begun.
        stacks = [
            jax.tree.map(unless_idle, new, old) if stack.shape.is_recurrent else new
            for stack, new, old in zip(
                decoder.config.stacks, cache.stacks, before.stacks, strict=True
            )
        ]
        return self._placed(State(cache._replace(stacks=stacks), filled)), hidden[:, -1]

    def _stepped(
        self,
        weights: Any,
        state: State,
        tokens: jax.Array,
        draws: tuple[Any, Any],
        filters: tuple[int, float],
    ) -> tuple[State, jax.Array]:
        state, hidden = self._extended(weights, state, tokens[:, None])
        drawn = draw(self._merged(*weights).logits(hidden), *draws, *filters)
        return state, sharding.everywhere(self._mesh, drawn)

    def _placed(self, state: State) -> State:
        """Each dp rank holds its own rows."""
        by_row = functools.partial(sharding.by_row, self._mesh)
        stacks = jax.tree.map(lambda x: by_row(x, axis=1), state.cache.stacks)
        cache = state.cache._replace(stacks=stacks, positions=by_row(state.cache.positions))
        return State(cache, by_row(state.filled))


def draw(
    logits: jax.Array, uniforms: jax.Array, temperature: jax.Array | None, top_k: int, top_p: float
) -> jax.Array:
    """As torch's does."""
    if temperature is None:
        return logits.argmax(1)
    logits /= temperature
    if 0 < top_k < logits.shape[1]:
        logits = jnp.where(logits < jax.lax.top_k(logits, top_k)[0][:, -1:], -jnp.inf, logits)
    shares = (jax.nn.softmax(logits) * WHOLE_SHARE).round().astype(jnp.int32)
    if top_p < 1:
        ranked = jnp.sort(shares, descending=True)
        needed = (ranked.cumsum(1) < int(top_p * WHOLE_SHARE)).sum(1, keepdims=True)
        shares *= shares >= jnp.take_along_axis(ranked, needed, 1, mode="clip")
    sums = shares.cumsum(1)
    reached = jnp.ceil(uniforms[:, None] * sums[:, -1:]).astype(jnp.int32)
    return (sums >= jnp.minimum(reached, sums[:, -1:])).argmax(1)


def _width(chunks: Sequence[Indices]) -> int:
    return sum(chunk.shape[1] for chunk in chunks)


def _chunks(lines: Sequence[list[int]]) -> list[Indices]:
    """Of one width, with the lines padded on the left. The longest is the first."""
    if not (longest := len(lines[0])):
        return []
    widest = max(_NARROWEST, usual_tokens(on_cpu=jax.default_backend() == "cpu") // len(lines))
    count = -(-longest // widest)
    total = count * rounded(-(-longest // count), _NARROWEST)
    return np.split(np.array([[-1] * (total - len(x)) + x for x in lines], np.int32), count, 1)
