"""Our own key-value cache, for models whose layers mix tokens only through our attention.

What all rows open with is computed and stored once, and the rest of a prompt is computed once for
all its rows. A row's keys lie at their positions with no padding between, and nothing changes its
shape, so on a GPU a step is one CUDA graph.
"""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from remotetune.recipes.engines.memory_budget import usual_tokens
from remotetune.recipes.engines.prefixes import Prefixes
from remotetune.recipes.engines.torch import cuda_graphs
from remotetune.recipes.engines.torch.device_mesh import RankMesh
from remotetune.recipes.engines.torch.devices import send
from remotetune.recipes.engines.torch.modules import attention, linear_attention
from remotetune.recipes.engines.torch.transformers_cache import rope_kinds

# Capturing a graph takes about as long as a few steps without one.
_FEWEST_STEPS_FOR_A_GRAPH = 8


def suits(network: Any) -> bool:
    """Some ropes change with the length so far, which only transformers' own cache follows."""
    changes = rope_kinds(network.config.get_text_config()) & {"dynamic", "longrope"}
    return attention.passes_mask_on(network) and not (changes or linear_attention.layers(network))


class KvCache:
    def __init__(
        self,
        network: Any,
        run: Callable[..., Any],
        ranks: RankMesh,
        prompts: Sequence[list[int]],
        steps: int,
        in_step: Sequence[Sequence[list[int]]],
    ) -> None:
        """`in_step` has the prompts of the ranks that have to make as many passes as this one."""
        self._network, self._run, self._device = network, run, ranks.device
        self._most = usual_tokens(on_cpu=ranks.device.type == "cpu")
        # By layer: keys and values, as [2, rows, heads, length, width].
        self._own: dict[int, Tensor] = {}
        self._common: dict[int, Tensor] = {}
        self._offset, self._steps_left = 0, steps
        parts = Prefixes.of(prompts)
        for _ in range(max(map(self._passes, in_step), default=0) - self._passes(prompts)):
            run(functools.partial(network, self._send([[0]]), use_cache=False))

        self._prefill([parts.common], 1, len(parts.common))
        self._common, self._own, self._offset = self._own, {}, len(parts.common)
        filled = len(parts.suffixes[0]) - 1
        self._prefill([suffix[:-1] for suffix in parts.suffixes], len(prompts), filled + steps)
        self._copy(parts.of_row, filled)
        self._used, self._rows = filled, len(prompts)
        self._tokens = self._send([[0]] * len(prompts))
        self._slots = self._send([[len(parts.suffixes[number]) - 1] for number in parts.of_row])
        self._may_capture = not ranks.sizes.splits_weights and cuda_graphs.suits(network)
        self._graph: tuple[int, Callable[[], Tensor]] | None = None

    def logits(self, tokens: Tensor) -> Tensor:
        self._tokens[: self._rows, 0] = tokens
        self._used += 1
        self._steps_left -= 1
        replay = self._captured()
        logits = replay() if replay else self._run(self._step, self._rows, self._used)
        self._slots += 1
        result: Tensor = logits[: self._rows]
        return result

    def keep(self, rows: Sequence[int]) -> None:
        self._copy(rows, self._used)
        self._rows = len(rows)
        self._slots[: len(rows)] = self._slots[list(rows)]

    def _captured(self) -> Callable[[], Tensor] | None:
        """A graph serves until half its rows have ended. It computes those too, to no effect."""
        is_stale = not self._graph or 2 * self._rows <= self._graph[0]
        if is_stale and self._may_capture and self._steps_left >= _FEWEST_STEPS_FOR_A_GRAPH:
            self._graph, step = None, functools.partial(self._step, self._rows, self._shape[1])
            if replay := self._run(cuda_graphs.captured, self._network, step):
                self._graph = self._rows, replay
            self._may_capture = bool(replay)
        return self._graph[1] if self._graph else None

    def _step(self, rows: int, seen: int) -> Tensor:
        """Doing it twice changes nothing more."""
        return self._forward(self._tokens[:rows], self._slots[:rows], seen)

    def _passes(self, prompts: Sequence[list[int]]) -> int:
        parts = Prefixes.of(prompts)
        lengths = [len(parts.common)], [len(suffix) - 1 for suffix in parts.suffixes]
        return sum(len(list(_chunks(some, self._most))) for some in lengths)

    def _prefill(self, lines: Sequence[list[int]], rows: int, size: int) -> None:
        """The longest line comes first. What a shorter one is padded with is written over later."""
        self._shape = rows, size
        padded = self._send([line + [0] * (len(lines[0]) - len(line)) for line in lines])
        for count, start, stop in _chunks(list(map(len, lines)), self._most):
            slots = torch.arange(start, stop, device=self._device).expand(count, -1)
            self._run(self._forward, padded[:count, start:stop], slots, stop)

    def _copy(self, sources: Sequence[int], length: int) -> None:
        if moves := [(row, source) for row, source in enumerate(sources) if row != source]:
            to, away = self._send(moves).T
            for stored in self._own.values():
                stored[:, to, :, :length] = stored[:, away, :, :length]

    def _forward(self, tokens: Tensor, slots: Tensor, seen: int) -> Tensor:
        """The logits after each row's last token. `seen` bounds the slots that are in use."""
        positions = slots + self._offset
        distances = positions[..., None] - torch.arange(self._offset + seen, device=self._device)

        def mask(window: int | None) -> Tensor:
            hidden = (distances < 0) | (distances >= window) if window else distances < 0
            attend = functools.partial(self._attend, slots, seen, hidden)
            return attention.standing_for(attend, tokens)

        masks = attention.by_layer_type(self._network.config.get_text_config(), mask)
        inputs = {"input_ids": tokens, "position_ids": positions, "attention_mask": masks}
        # Given a number, transformers 5.27 cuts Gemma 4's masks, which loses what they carry.
        last = tokens.new_full((1,), tokens.shape[1] - 1)
        logits: Tensor = self._network(**inputs, use_cache=False, logits_to_keep=last).logits[:, 0]
        return logits

    def _attend(
        self,
        slots: Tensor,
        seen: int,
        hidden: Tensor,
        module: Any,
        queries: Tensor,
        keys: Tensor,
        values: Tensor,
        scale: float,
    ) -> Tensor:
        rows, heads, length, width = keys.shape
        if (layer := module.layer_idx) not in self._own:
            self._own[layer] = values.new_zeros(2, self._shape[0], heads, self._shape[1], width)
        own, common = self._own[layer][:, :rows], self._common.get(layer)
        places = slots[None, :, None, :, None].expand(2, -1, heads, -1, width)
        own.scatter_(3, places, torch.stack([keys, values]))
        # The heads that share keys count as further queries, so that no key is repeated.
        grouped = queries.reshape(rows, heads, -1, width)
        attend = _one_token if length == 1 and common is not None else _many_tokens
        mixed = attend(grouped, own[..., :seen, :], common, hidden, scale)
        return mixed.reshape(queries.shape).transpose(1, 2)

    def _send(self, values: Any) -> Tensor:
        return send(np.array(values, np.int64), self._device)


def _many_tokens(
    queries: Tensor, own: Tensor, common: Tensor | None, hidden: Tensor, scale: float
) -> Tensor:
    if common is not None:
        own = torch.cat([common.expand(-1, len(queries), -1, -1, -1), own], 3)
    allowed = ~hidden.repeat(1, queries.shape[2] // hidden.shape[1], 1)[:, None]
    with attention.without_cudnn(queries):
        return functional.scaled_dot_product_attention(
            queries, own[0], own[1], attn_mask=allowed, scale=scale
        )


def _one_token(queries: Tensor, own: Tensor, common: Any, hidden: Tensor, scale: float) -> Tensor:
    """The common keys and values are read once for all the rows."""

    def times(by_row: Tensor, shared: Tensor) -> Tensor:
        product = by_row.transpose(0, 1).flatten(1, 2) @ shared
        return product.unflatten(1, (len(by_row), -1)).transpose(0, 1)

    queries, cut = queries * scale, common.shape[3]
    scores = torch.cat([times(queries, common[0, 0].mT), queries @ own[0].mT], 3)
    weights = scores.masked_fill_(hidden[:, None], -math.inf).float().softmax(3).to(own.dtype)
    return times(weights[..., :cut], common[1, 0]) + weights[..., cut:] @ own[1]


def _chunks(lengths: Sequence[int], most: int) -> Iterator[tuple[int, int, int]]:
    """For each pass of about `most` tokens: how many of the lines it has, and from where to where.

    It ends with its shortest line, unless that would leave it little to do.
    """
    start = 0
    while count := sum(length > start for length in lengths):
        widest = max(1, most // count)
        stop = min(start + min(max(lengths[count - 1] - start, widest // 4), widest), lengths[0])
        yield count, start, stop
        start = stop
