"""The log-probabilities of a bin's labels from any causal model, with the head in chunks."""

from typing import Any

import numpy as np
import torch
from torch.utils.checkpoint import checkpoint

from remotetune.recipes.data.pack import Bin


class Scorer:
    def __init__(self, network: Any, chunk: int) -> None:
        self._network = network
        self._config = network.config.get_text_config()
        self._head = network.get_output_embeddings()
        self._dtype = network.get_input_embeddings().weight.dtype
        self._chunk = chunk
        self.chunked = self._head is not None

    @property
    def window(self) -> int | None:
        return getattr(self._config, "sliding_window", None) or None

    def log_probabilities(self, batch: Bin) -> torch.Tensor:
        nodes, targets = self._tensor(batch.nodes), self._tensor(batch.targets)
        if not self.chunked:
            logits = self._network(**self._inputs(batch)).logits
            return _scores(logits.flatten(0, 1)[nodes], targets)
        hidden = self.hidden(batch).flatten(0, 1)[nodes]
        if hidden.requires_grad and any(p.requires_grad for p in self._head.parameters()):
            # A head that is trained needs its logits again in the backward pass.
            parts = zip(hidden.split(self._chunk), targets.split(self._chunk), strict=True)
            return torch.cat(
                [checkpoint(self._chunk_scores, *part, use_reentrant=False) for part in parts]
            )
        chunks = zip(hidden.detach().split(self._chunk), targets.split(self._chunk), strict=True)
        if not hidden.requires_grad:
            return torch.cat([self._chunk_scores(*part) for part in chunks])
        # A label depends on one hidden state alone, so its gradient is a vector. Taking that while
        # the chunk's logits exist means that they are neither kept nor computed twice.
        scores, slopes = [], []
        for states, wanted in chunks:
            part = self._chunk_scores(states.requires_grad_(), wanted)
            slopes.append(torch.autograd.grad(part.sum(), states)[0])
            scores.append(part.detach())
        # Adds zero, with the right gradient.
        return torch.cat(scores) + ((hidden - hidden.detach()) * torch.cat(slopes)).sum(1)

    def signature(self, batch: Bin) -> torch.Tensor:
        """Something for each label that shows what its node has seen."""
        return self.log_probabilities(batch)

    def hidden(self, batch: Bin) -> torch.Tensor:
        """What the model gives its head, whatever it does to get there."""
        caught = []

        def catch(module: torch.nn.Module, arguments: tuple[torch.Tensor]) -> tuple[torch.Tensor]:
            caught.append(arguments[0])
            return (arguments[0][:, :1].detach(),)  # Leaves the head next to nothing to do.

        with self._head.register_forward_pre_hook(catch):
            self._network(**self._inputs(batch))
        return caught[0]

    def logits(self, hidden: torch.Tensor) -> torch.Tensor:
        """The head, and what model families are known to do after it. The probe checks this."""
        logits = self._head(hidden)
        if scale := getattr(self._config, "logit_scale", None):
            logits = logits * scale
        if divisor := getattr(self._config, "logits_scaling", None):
            logits = logits / divisor
        if cap := getattr(self._config, "final_logit_softcapping", None):
            logits = torch.tanh(logits / cap) * cap
        return logits

    def _chunk_scores(self, hidden: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        return _scores(self.logits(hidden), targets)

    def _inputs(self, batch: Bin) -> dict[str, Any]:
        inputs = {"input_ids": self._tensor(batch.tokens), "use_cache": False}
        if batch.lengths is not None:
            return inputs | {
                "attention_mask": self._tensor(batch.positions < batch.lengths[:, None])
            }
        positions = self._tensor(batch.positions)
        return inputs | {
            "position_ids": positions,
            "attention_mask": self._tree_mask(batch, positions[0]),
        }

    def _tree_mask(self, batch: Bin, positions: torch.Tensor) -> Any:
        index = torch.arange(len(positions), device=positions.device)
        query, key = index[:, None], index[None, :]
        allowed = (key <= query) & (query < self._tensor(batch.subtree_end))
        kinds = set(getattr(self._config, "layer_types", None) or ["sliding_attention"])
        if not self.window or "sliding_attention" not in kinds:
            return self._additive(allowed)
        # A model that is given a mask no longer applies its window.
        near = self._additive(allowed & (positions[:, None] - positions[None, :] < self.window))
        if kinds == {"sliding_attention"}:
            return near  # Models with one kind of layer fail on a dictionary.
        return {"full_attention": self._additive(allowed), "sliding_attention": near}

    def _additive(self, allowed: torch.Tensor) -> torch.Tensor:
        """Eager attention would add a boolean mask to its scores, and be silently wrong."""
        dtype = self._dtype
        return torch.zeros_like(allowed, dtype=dtype).masked_fill_(
            ~allowed, torch.finfo(dtype).min
        )[None, None]

    def _tensor(self, array: Any) -> torch.Tensor:
        return torch.from_numpy(array.astype(np.int64)).to(self._network.device)


def _scores(logits: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
    return -torch.nn.functional.cross_entropy(logits.float(), targets, reduction="none")
