"""Decodes prompts on either engine. Samples, metrics, chat and GRPO all come through here.

A token is picked from the cumulative distribution, by a number that depends only on the seed, the
step, the row and the position. So an answer depends on neither engine, mesh nor batch, except at
near ties, and a resumed run needs no random state.
"""

import gc
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

from remotetune.recipes.distributed.process_group import Vector
from remotetune.recipes.engines.base import Engine, Sampling
from remotetune.recipes.messages.oom import is_out_of_memory

# The host reads an accelerator's tokens only this often, and meanwhile runs ahead of it.
_STEPS_BETWEEN_READS = 8


class Room(NamedTuple):
    """What one dp rank decodes at once."""

    rows: int
    # Bounds the key-value cache, where prompts or answers are long.
    tokens: int

    @classmethod
    def of(cls, engine: Engine) -> Self:
        return cls(*(SMALL if engine.device.is_cpu else LARGE))


# A CPU gains less from more rows, and the answers of a small batch are saved and shown sooner.
SMALL, LARGE = Room(16, 2**15), Room(64, 2**16)


@dataclass(frozen=True)
class Request:
    prompt: list[int]
    # The most tokens that it gets.
    limit: int
    # With the seed, these decide its draws. `start` counts the tokens of its earlier turns.
    step: int = 0
    row: int = 0
    start: int = 0
    # Gets its tokens after each one but an end token, and says whether it is to end there.
    watch: Callable[[list[int]], bool] | None = None

    def uniforms(self, seed: int, count: int) -> Vector:
        """Above 0, and up to 1."""
        generator = np.random.default_rng([seed, self.step, self.row])
        return np.float32(1) - generator.random(self.start + count, np.float32)[self.start :]


def sample(
    engine: Engine, requests: Sequence[Request], sampling: Sampling, context: int, room: Room
) -> Iterator[list[list[int]]]:
    """For each batch, its rows' tokens, with the end token of those that have reached one."""
    start, most = 0, room.rows * engine.mesh.dp_size

    def fit_together(batch: Sequence[Request]) -> bool:
        width = max(len(one.prompt) for one in batch) + max(one.limit for one in batch)
        return width <= context and -(-len(batch) // engine.mesh.dp_size) * width <= room.tokens

    while batch := list(requests[start : start + most]):
        while len(batch) > 1 and not fit_together(batch):
            batch.pop()
        try:
            written = _decoded(engine, batch, sampling)
        except (RuntimeError, ValueError) as error:
            # Devices that share the weights would be left waiting for this one.
            if len(batch) == 1 or engine.mesh.splits_weights or not is_out_of_memory(error):
                raise
            most = len(batch) // 2
        else:
            start += len(batch)
            yield written
            continue
        gc.collect()


def _decoded(engine: Engine, batch: Sequence[Request], sampling: Sampling) -> list[list[int]]:
    longest, ends = max(one.limit for one in batch), set(sampling.end_tokens)
    uniforms = np.stack([one.uniforms(sampling.seed, longest) for one in batch])
    decode = engine.prefill([one.prompt for one in batch], uniforms, sampling)
    written: list[list[int]] = [[] for _ in batch]

    def goes_on(row: int, tokens: list[int]) -> bool:
        own, request = written[row], batch[row]
        for token in tokens:
            own.append(token)
            if token in ends or (request.watch and request.watch(own)) or len(own) == request.limit:
                return False
        return True

    live = list(range(len(batch)))
    while live:
        left = max(batch[row].limit - len(written[row]) for row in live)
        drawn = decode(live, 1 if engine.device.is_cpu else min(left, _STEPS_BETWEEN_READS))
        live = [row for row, new in zip(live, drawn.tolist(), strict=True) if goes_on(row, new)]
    return written
