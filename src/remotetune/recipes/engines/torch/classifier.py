"""The log-probabilities of a microbatch's classes, from a transformers classifier."""

from typing import Any

import torch

from remotetune.recipes.data.packing import Microbatch
from remotetune.recipes.engines.torch.logprobs import TokenHead


class ClassHead(TokenHead):
    def __init__(self, network: Any) -> None:
        super().__init__(network, chunk=0)
        # A decoder is read at a row's last token, through a head of this name.
        self.is_decoder = isinstance(getattr(network, "score", None), torch.nn.Linear)

    def logprobs(self, batch: Microbatch) -> torch.Tensor:
        return self.classes(batch).gather(1, self._tensor(batch.targets)[:, None])[:, 0]

    def classes(self, batch: Microbatch) -> torch.Tensor:
        if self.is_decoder:
            logits = self._network.score(self._last_states(batch))
        else:
            inputs = self._inputs(batch)
            del inputs["use_cache"]
            logits = self._network(**inputs).logits
        return logits.float().log_softmax(1)

    def signature(self, batch: Microbatch) -> torch.Tensor:
        """A new head is too small to show a leak, so the probe looks beneath it."""
        states = self._last_states(batch).float()
        return states / states.square().mean(1, keepdim=True).sqrt()

    def _last_states(self, batch: Microbatch) -> torch.Tensor:
        states = self._network.base_model(**self._inputs(batch))[0]
        return states.flatten(0, 1)[self._tensor(batch.nodes)]
