"""The logprobs of a microbatch's labels from any causal model, with the head in chunks."""

import copy
from collections.abc import Callable
from typing import Any, Self

import torch
from torch.utils.checkpoint import checkpoint

from remotetune.recipes.data.packing import Microbatch
from remotetune.recipes.engines.torch.devices import send
from remotetune.recipes.engines.torch.modules import (
    attention,
    flex_attention,
    kernels,
    last_layer,
    linear_attention,
)
from remotetune.recipes.engines.torch.modules.token_rows import input_table


class TokenHead:
    def __init__(self, network: Any, chunk: int) -> None:
        self._network = network
        self._config = network.config.get_text_config()
        self._head = network.get_output_embeddings()
        self._dtype = input_table(network).dtype
        self._chunk, self._temperature = chunk, 1.0
        self.is_recurrent = bool(linear_attention.layers(network))
        self.chunked = self._head is not None
        self._is_mask_passed_on = attention.passes_mask_on(network)
        # The stages of a pipeline expect a microbatch at its own length.
        self.may_pad = self._is_mask_passed_on
        self._picks_tokens = last_layer.is_installed(network)

    @property
    def window(self) -> int | None:
        return getattr(self._config, "sliding_window", None) or None

    def at(self, temperature: float) -> Self:
        """The same head, with its logits divided by this."""
        head = copy.copy(self)
        head._temperature = temperature
        return head

    def logprobs(self, batch: Microbatch) -> torch.Tensor:
        nodes, targets = self._tensor(batch.nodes), self._tensor(batch.targets)
        if not self.chunked:
            logits = self._network(**self._inputs(batch)).logits
            return _logprobs(self._cooled(logits.flatten(0, 1)[nodes]), targets)
        picked = last_layer.arguments(batch, self._network.device) if self._picks_tokens else {}
        hidden = self.hidden(batch, **picked).flatten(0, 1)[nodes]
        if hidden.requires_grad and any(p.requires_grad for p in self._head.parameters()):
            # A head that is trained needs its logits again in the backward pass.
            parts = zip(hidden.split(self._chunk), targets.split(self._chunk), strict=True)
            return torch.cat(
                [checkpoint(self._chunk_logprobs, *part, use_reentrant=False) for part in parts]
            )
        chunks = zip(hidden.detach().split(self._chunk), targets.split(self._chunk), strict=True)
        if not hidden.requires_grad:
            return torch.cat([_softmax(self.logits(x), wanted)[0] for x, wanted in chunks])
        # A label depends on one hidden state alone, so its gradient is a vector. Taking that while
        # the chunk's logits exist means that they are neither kept nor computed twice.
        logps, grads = zip(*(self._with_grads(*part) for part in chunks), strict=True)
        # Adds zero, with the right gradient.
        return torch.cat(logps) + ((hidden - hidden.detach()) * torch.cat(grads)).sum(1)

    def signature(self, batch: Microbatch) -> torch.Tensor:
        """Something for each label that shows what its node has seen."""
        return self.logprobs(batch)

    def hidden(self, batch: Microbatch, **picked: torch.Tensor) -> torch.Tensor:
        """What the model gives its head, whatever it does to get there."""
        caught = []

        def catch(module: torch.nn.Module, arguments: tuple[torch.Tensor]) -> tuple[torch.Tensor]:
            caught.append(arguments[0])
            return (arguments[0][:, :1].detach(),)  # Leaves the head next to nothing to do.

        with self._head.register_forward_pre_hook(catch):
            self._network(**self._inputs(batch), **picked)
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
        return self._cooled(logits)

    def _cooled(self, logits: torch.Tensor) -> torch.Tensor:
        return logits if self._temperature == 1 else logits.float() / self._temperature

    def _chunk_logprobs(self, hidden: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        return _logprobs(self.logits(hidden), targets)

    def _with_grads(
        self, hidden: torch.Tensor, targets: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor]:
        logits = self.logits(hidden.requires_grad_())
        logps, gradient = _softmax(logits, targets)
        return logps, -torch.autograd.grad(logits, hidden, gradient())[0]

    def _inputs(self, batch: Microbatch) -> dict[str, Any]:
        if self._pads(batch):
            batch = flex_attention.in_whole_blocks(batch)
        inputs = {"input_ids": self._tensor(batch.tokens), "use_cache": False}
        if batch.lengths is not None:
            is_token = batch.positions < batch.lengths[:, None]
            return inputs | {"attention_mask": self._tensor(is_token)}
        if self.is_recurrent:  # transformers hands it down to the layers.
            inputs["tree"] = linear_attention.Tree.of(batch, self._network.device)
        positions = self._tensor(batch.positions)
        return inputs | {"position_ids": positions, "attention_mask": self._tree_mask(batch)}

    def _pads(self, batch: Microbatch) -> bool:
        device = self._network.device
        is_gpu = kernels.on_gpu(torch.empty(0, device=device))
        return self.may_pad and is_gpu and flex_attention.is_of_use(batch, device)

    def _tree_mask(self, batch: Microbatch) -> Any:
        def mask(window: int | None) -> torch.Tensor:
            where = self._dtype, self._network.device
            return attention.tree_mask(batch, window, *where, is_passed_on=self._is_mask_passed_on)

        return attention.by_layer_type(self._config, mask)

    def _tensor(self, array: Any) -> torch.Tensor:
        return send(array, self._network.device)


def _softmax(
    logits: torch.Tensor, targets: torch.Tensor
) -> tuple[torch.Tensor, Callable[[], torch.Tensor]]:
    """The logprobs, and what gives the gradient of their negatives. It may overwrite the logits.

    Training and scoring have to round alike, or DPO's first margins would not be zero.
    """
    logits, targets = logits.detach(), targets[:, None]
    if kernels.on_gpu(logits):
        log_total = _LOG_TOTAL(logits)
        logps = logits.gather(1, targets) - log_total
        return logps[:, 0], lambda: _LOSS_GRADIENT(logits, log_total, targets)
    every = logits.float()  # autograd would copy them three times.
    logps = every.sub_(every.amax(1, keepdim=True)).gather(1, targets)
    total = every.exp_().sum(1, keepdim=True)
    logps -= total.log()

    def gradient() -> torch.Tensor:
        return every.div_(total).scatter_(1, targets, logps.expm1()).to(logits.dtype)

    return logps[:, 0], gradient


def _log_total(logits: torch.Tensor) -> torch.Tensor:
    return logits.float().logsumexp(1, keepdim=True)


def _loss_gradient(
    logits: torch.Tensor, log_total: torch.Tensor, targets: torch.Tensor
) -> torch.Tensor:
    is_target = torch.arange(logits.shape[1], device=logits.device) == targets
    return ((logits - log_total).exp_() - is_target.float()).to(logits.dtype)


_LOG_TOTAL, _LOSS_GRADIENT = kernels.Kernel(_log_total), kernels.Kernel(_loss_gradient)


def _logprobs(logits: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
    return -torch.nn.functional.cross_entropy(logits.float(), targets, reduction="none")
