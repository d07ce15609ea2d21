"""Gradient checkpointing that can be switched in a run, and that leaves a model's dropout off."""

import functools
import weakref
from collections.abc import Callable
from typing import Any

from torch.utils.checkpoint import checkpoint
from transformers.modeling_layers import GradientCheckpointingLayer


def prepare(network: Any) -> list[Any]:
    """The modules that transformers computes again in the backward pass, while in training mode."""
    if not network.supports_gradient_checkpointing:
        return []
    network.gradient_checkpointing_enable({"use_reentrant": False})
    # That makes the embeddings need a gradient, which only reentrant checkpointing has a use for.
    network.disable_input_require_grads()
    marked = [x for x in network.modules() if getattr(x, "gradient_checkpointing", False)]
    layers = [x for x in marked if isinstance(x, GradientCheckpointingLayer)]
    for layer in layers:
        layer._gradient_checkpointing_func = functools.partial(_checkpoint, weakref.ref(layer))
    # In an older model, the module that holds the layers decides.
    return layers or marked


def _checkpoint(own: Callable[[], Any], forward: Callable[..., Any], *inputs: Any) -> Any:
    """Some layers, such as OPT's, drop out by their own mode."""

    def without_dropout(*inputs: Any) -> Any:
        own().training = False
        try:
            return forward(*inputs)
        finally:
            own().training = True

    return checkpoint(without_dropout, *inputs, use_reentrant=False)
