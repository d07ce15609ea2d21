"""Gives each dp rank its share of a batch's prompts, and draws their tokens on its device."""

import math
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from remotetune.recipes.data.packing import Indices
from remotetune.recipes.distributed.process_group import ProcessGroup, Vector
from remotetune.recipes.engines.base import WHOLE_SHARE, Sampling
from remotetune.recipes.engines.torch import kv_cache
from remotetune.recipes.engines.torch.device_mesh import RankMesh
from remotetune.recipes.engines.torch.devices import send
from remotetune.recipes.engines.torch.transformers_cache import TransformersCache
from remotetune.recipes.messages.error_text import first_line
from remotetune.recipes.messages.oom import is_out_of_memory

# Under FSDP, a dp rank with no rows still has to take part in gathering the weights.
_FILLER = [[0]]


class Cache(Protocol):
    """It begins with all of each prompt but the last token."""

    def logits(self, tokens: Tensor) -> Tensor:
        """After one more token in each row."""

    def keep(self, rows: Sequence[int]) -> None:
        """Go on with these, in this order."""


class Decoder:
    """The `Decode` of a batch. `run` calls what it is given with the model ready for inference."""

    # For each of this rank's rows that go on: its last token, and its uniform numbers.
    _tokens: Tensor
    _on_device: Tensor

    def __init__(
        self,
        network: Any,
        run: Callable[..., Any],
        ranks: RankMesh,
        group: ProcessGroup,
        prompts: Sequence[list[int]],
        uniforms: Vector,
        sampling: Sampling,
    ) -> None:
        self._network, self._run, self._ranks, self._group = network, run, ranks, group
        self._sampling, self._count, self._step = sampling, len(prompts), 0
        # Neighbours stay together, since they share the most.
        shares = np.array_split(np.arange(len(prompts)), ranks.sizes.dp_size)
        self._shares = [[prompts[row] for row in share] or _FILLER for share in shares]
        self._rows: list[int] = shares[ranks.dp_rank].tolist()
        self._uniforms = uniforms[self._rows or [0]]
        self._cache: Cache | None = None

    def __call__(self, live: Sequence[int], steps: int) -> Indices:
        """A process that runs out of memory still joins the exchange, and says so there."""
        drawn, failure = np.zeros((self._count, steps), np.float32), None
        try:
            self._drop_all_but(set(live))
            if self._rows or self._ranks.sizes.fsdp > 1:
                own = self._decode(steps)
                drawn[self._rows] = own[: len(self._rows)] * self._ranks.reports_dp_rank
        except RuntimeError as error:
            if self._ranks.sizes.splits_weights or not is_out_of_memory(error):
                raise
            failure = first_line(error)
        summed = self._group.all_reduce(np.append(drawn, np.float32(bool(failure))))
        if summed[-1]:
            raise RuntimeError(failure or "Another process is out of memory.")
        return summed[:-1].reshape(drawn.shape)[list(live)].astype(np.int32)

    def _decode(self, steps: int) -> Any:
        cache, columns = self._cache or self._prefill(), []
        for _ in range(steps):
            uniforms = self._on_device[:, self._step]
            self._tokens = draw(cache.logits(self._tokens), uniforms, self._sampling)
            self._step += 1
            columns.append(self._tokens)
        return torch.stack(columns, 1).cpu().numpy()

    def _prefill(self) -> Cache:
        network, ranks = self._network, self._ranks
        own, steps = self._shares[ranks.dp_rank], self._uniforms.shape[1]
        self._tokens = send(np.array([prompt[-1] for prompt in own]), ranks.device)
        self._on_device = send(self._uniforms, ranks.device)
        if kv_cache.suits(network):
            in_step = self._shares if ranks.sizes.fsdp > 1 else []
            self._cache = kv_cache.KvCache(network, self._run, ranks, own, steps, in_step)
        else:
            self._cache = TransformersCache(network, self._run, ranks.device, own)
        return self._cache

    def _drop_all_but(self, live: set[int]) -> None:
        """The last rows take the places of those that have ended, so that few are moved."""
        places = [place for place, row in enumerate(self._rows) if row in live]
        if len(places) == len(self._rows):
            return
        spare = [place for place in places if place >= len(places)]
        order = [n if self._rows[n] in live else spare.pop() for n in range(len(places))]
        self._rows = [self._rows[place] for place in order]
        assert self._cache
        self._cache.keep(kept := order or [0])
        self._tokens, self._on_device = self._tokens[kept], self._on_device[kept]


def draw(logits: Tensor, uniforms: Tensor, sampling: Sampling) -> Tensor:
    """The first token at which each row's cumulative distribution reaches its number."""
    if not sampling.temperature:
        return logits.argmax(1)
    logits = logits.float() / sampling.temperature
    if sampling.top_k and sampling.top_k < logits.shape[1]:
        logits = logits.masked_fill(logits < logits.topk(sampling.top_k).values[:, -1:], -math.inf)
    shares = (logits.softmax(1) * WHOLE_SHARE).round().int()
    if sampling.top_p < 1:
        ranked = shares.sort(1, descending=True).values
        needed = (ranked.cumsum(1) < int(sampling.top_p * WHOLE_SHARE)).sum(1, keepdim=True)
        shares = shares * (shares >= ranked.gather(1, needed.clamp(max=ranked.shape[1] - 1)))
    sums = shares.cumsum(1, dtype=torch.int32)
    reached = (uniforms[:, None] * sums[:, -1:]).ceil().int().minimum(sums[:, -1:])
    return torch.searchsorted(sums, reached)[:, 0].clamp(max=sums.shape[1] - 1)
