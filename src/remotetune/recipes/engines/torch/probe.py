"""Tries the chunked head and packing on the loaded model, since any model may be loaded.

Most recurrent layers ignore masks, ALiBi ignores positions, some windows count indices, and some
models change their logits after the head. None of that shows in a configuration for certain.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from remotetune.recipes.data.packing import pack
from remotetune.recipes.data.tokens import Example
from remotetune.recipes.engines.torch.logprobs import TokenHead
from remotetune.recipes.engines.torch.modules.expert_weights import holds_experts
from remotetune.recipes.engines.torch.modules.token_rows import input_table
from remotetune.recipes.messages.oom import is_out_of_memory

_PREFIX = 3
_ROW = 48
# What models raise for a mask or positions that they cannot take.
_MASK_ERRORS = (RuntimeError, ValueError, TypeError, IndexError, AttributeError, AssertionError)


def head_matches(network: Any, head: TokenHead) -> bool:
    ids = _random_ids(network, np.random.default_rng(0), 9)
    [batch] = pack([Example.of_ids(ids)], "none", len(ids))
    inputs = torch.tensor(ids[None, :-1], device=network.device).long()
    own = network(input_ids=inputs, use_cache=False).logits
    try:
        ours = head.logits(head.hidden(batch))
    except (IndexError, RuntimeError):  # The model does not call its head in the usual way.
        return False
    tolerance = 2 * torch.finfo(ours.dtype).eps + 1e-5
    return bool(ours.shape == own.shape and _distance(ours, own) < tolerance)


def packing_matches(
    network: Any, head: TokenHead, micro_batch_tokens: int, longest_row: int, tolerance: float
) -> bool:
    """Compare a row alone with itself at the end of a full microbatch, far from its prefix."""
    # A short convolution leaks into so few tokens that rounding could hide it.
    kinds = getattr(network.config.get_text_config(), "layer_types", None) or ()
    if set(kinds) - {
        "full_attention",
        "sliding_attention",
        *["linear_attention"] * head.is_recurrent,
    }:
        return False
    generator = np.random.default_rng(0)
    crosses_window = head.window and longest_row > head.window
    length = max(_PREFIX + 3, min(longest_row, (head.window or 0) * bool(crosses_window) + _ROW))
    prefix = _random_ids(network, generator, _PREFIX)
    count = max(2, micro_batch_tokens // length)
    suffixes = (_random_ids(network, generator, length - _PREFIX) for _ in range(count))
    rows = [Example.of_ids(np.concatenate([prefix, suffix])) for suffix in suffixes]
    [packed] = pack(rows, "tree", count * length)
    last = packed.sequence_ids == packed.sequence_ids[-1]
    [alone] = pack([rows[packed.sequence_ids[-1]]], "none", length)
    with _same_experts(network):
        try:
            together = head.signature(packed).cpu()[last]
        except _MASK_ERRORS as error:
            if is_out_of_memory(error):
                raise
            return False
        return float((together - head.signature(alone).cpu()).abs().mean()) < tolerance


@contextlib.contextmanager
def _same_experts(network: Any) -> Iterator[None]:
    """In 16 bits, rounding sends some tokens to other experts, which would pass for a leak."""

    def first_ones(module: Any, inputs: tuple[torch.Tensor, ...]) -> tuple[torch.Tensor, ...]:
        if len(inputs) != 3:
            return inputs
        hidden, chosen, weights = inputs
        first = torch.arange(chosen.shape[-1], device=chosen.device).expand_as(chosen)
        return hidden, first, weights.mean(-1, keepdim=True).expand_as(weights)

    with contextlib.ExitStack() as hooks:
        for module in filter(holds_experts, network.modules()):
            hooks.enter_context(module.register_forward_pre_hook(first_ones))
        yield


def _random_ids(network: Any, generator: np.random.Generator, count: int) -> Any:
    vocabulary = len(input_table(network))
    # The ends of a vocabulary hold special tokens, which a model may treat apart.
    return generator.integers(vocabulary // 8, vocabulary // 2, count, dtype=np.int32)


def _distance(first: torch.Tensor, second: torch.Tensor) -> float:
    return float((first.float() - second.float()).norm() / second.float().norm())
