"""Decodes any causal model with the cache that it makes for itself, such as a recurrent one's."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from remotetune.recipes.engines.torch.devices import send


class TransformersCache:
    """Rows that are alike are prefilled once. Without a cache, each step reads its rows whole."""

    def __init__(
        self,
        network: Any,
        run: Callable[..., Any],
        device: torch.device,
        prompts: Sequence[list[int]],
    ) -> None:
        self._network, self._run = network, run
        self._takes = inspect.signature(network.forward).parameters
        self._name = "cache_params" if "cache_params" in self._takes else "past_key_values"
        lengths = np.array([len(prompt) - 1 for prompt in prompts])
        ids = [[0] * (lengths.max() + 1 - len(prompt)) + prompt[:-1] for prompt in prompts]
        self._ids = send(np.array(ids, np.int64), device)
        self._mask = send(np.arange(lengths.max())[::-1] < lengths[:, None], device)
        self._cache: Any = None
        self._can_reorder = True
        config = network.config.get_text_config()
        # Past this length, such a rope turns the earlier keys otherwise too.
        self._stale_at = "longrope" in rope_kinds(config) and config.rope_parameters.get(
            "original_max_position_embeddings"
        )

    def logits(self, tokens: Tensor) -> Tensor:
        if self._ids.shape[1] == self._stale_at:
            self._cache = None
        self._ids = torch.cat([self._ids, tokens[:, None]], 1)
        self._mask = torch.cat([self._mask, torch.ones_like(tokens)[:, None]], 1)
        if self._cache is not None or not self._can_reorder:
            return self._forward(self._ids, self._mask)
        distinct, of_row = torch.cat([self._ids, self._mask], 1).unique(dim=0, return_inverse=True)
        logits = self._forward(*distinct.chunk(2, 1))
        self._reorder(of_row)
        return logits[of_row]

    def keep(self, rows: Sequence[int]) -> None:
        kept = send(np.array(rows), self._ids.device)
        self._ids, self._mask = self._ids[kept], self._mask[kept]
        self._reorder(kept)

    def _reorder(self, rows: Tensor) -> None:
        self._can_reorder = hasattr(self._cache, "reorder_cache")
        if self._can_reorder:
            self._cache.reorder_cache(rows)
        else:
            self._cache = None

    def _forward(self, ids: Tensor, mask: Tensor) -> Tensor:
        new = slice(None) if self._cache is None else slice(-1, None)
        inputs = {
            "input_ids": ids[:, new],
            # Mamba multiplies its input by the mask.
            "attention_mask": mask[:, new] if self._name == "cache_params" else mask,
            "use_cache": True,
        }
        optional = {
            self._name: self._cache,
            "position_ids": (mask.cumsum(1) - 1).clamp(min=0)[:, new],
            "logits_to_keep": 1,
        }
        inputs |= {name: value for name, value in optional.items() if name in self._takes}
        output = self._run(lambda: self._network(**inputs))
        self._cache = getattr(output, self._name, None) if self._name in self._takes else None
        logits: Tensor = output.logits[:, -1]
        return logits


def rope_kinds(config: Any) -> set[str]:
    """A model has one rope, or one for each kind of layer."""
    given = getattr(config, "rope_parameters", None) or {}
    ropes = (one for one in (given, *given.values()) if isinstance(one, dict))
    return {rope["rope_type"] for rope in ropes if "rope_type" in rope}
