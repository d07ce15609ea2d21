"""PEFT's trainable tokens, without the copy of the whole table that it makes in every call.

For the head, that copy and its gradient would be made for each chunk of logits.
"""

import functools
from typing import Any

import torch
from peft.tuners.trainable_tokens import TrainableTokensLayer


def install(network: Any) -> None:
    for layer in network.modules():
        if isinstance(layer, TrainableTokensLayer):
            is_table = isinstance(layer.base_layer, torch.nn.Embedding)
            layer.forward = functools.partial(_embed if is_table else _logits, layer)


def input_table(network: Any) -> torch.Tensor:
    """The stored one. PEFT's `weight` is a merged copy, which it cannot make of FSDP's shards."""
    module = network.get_input_embeddings()
    stored = module.token_adapter.base_layer if hasattr(module, "token_adapter") else module
    return stored.weight


def _embed(layer: Any, ids: torch.Tensor) -> torch.Tensor:
    base, (tokens, rows) = layer.base_layer, _trained(layer)
    usual = base(ids)
    is_ours, places = (ids[..., None] == tokens).max(-1)
    own = torch.nn.functional.embedding(places, rows).to(usual.dtype)
    if (scale := getattr(base, "embed_scale", None)) is not None:  # Gemma's
        own = own * torch.as_tensor(scale).to(own.dtype)
    return torch.where(is_ours[..., None], own, usual)


def _logits(layer: Any, hidden: torch.Tensor) -> torch.Tensor:
    base, (tokens, rows) = layer.base_layer, _trained(layer)
    usual = base(hidden)
    bias = None if base.bias is None else base.bias[tokens]
    own = torch.nn.functional.linear(hidden, rows.to(hidden.dtype), bias)
    return usual.index_copy(-1, tokens, own.to(usual.dtype))


def _trained(layer: Any) -> tuple[torch.Tensor, torch.Tensor]:
    rows = layer.trainable_tokens_delta["default"]
    return _on_device(tuple(layer.token_indices["default"]), rows.device), rows


@functools.lru_cache(4)
def _on_device(tokens: tuple[int, ...], device: torch.device) -> torch.Tensor:
    """Sending them in every call would make the host wait for the device."""
    return torch.tensor(tokens, device=device)
