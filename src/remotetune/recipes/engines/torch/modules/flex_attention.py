"""torch's flex attention, with a block mask made from a tree."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.attention.flex_attention import BlockMask, flex_attention

from remotetune.recipes.data.block_mask import blocks
from remotetune.recipes.data.packing import Microbatch, pack
from remotetune.recipes.data.tokens import Example
from remotetune.recipes.engines import kernel_check
from remotetune.recipes.engines.torch.devices import send

BLOCK = 128
# A shorter microbatch has next to no block to skip.
_SHORTEST = 2 * BLOCK + 1

# How many the queries have, how many the keys, and their width.
_Heads = tuple[int, int, int]


def over(batch: Microbatch, window: int | None, device: torch.device) -> Callable[..., Any] | None:
    """Attention for this microbatch. It returns None for heads that the kernel cannot take."""
    if not is_of_use(batch, device):
        return None
    mask = block_mask(batch, window, device)

    def attend_if_able(queries: Tensor, keys: Tensor, values: Tensor, scale: float) -> Any:
        heads = queries.shape[1], keys.shape[1], keys.shape[3]
        kernel = _kernel(heads, scale, values.dtype, device) if values.itemsize == 2 else None
        return kernel and attend(kernel, mask, (queries, keys, values), scale)

    return attend_if_able


def in_whole_blocks(batch: Microbatch) -> Microbatch:
    """With padding that sees itself alone. That costs less than padding in each layer."""
    spare = (0, 0), (0, -batch.tokens.shape[1] % BLOCK)
    tokens, positions, ends = (
        np.pad(x, spare) for x in (batch.tokens, batch.positions, batch.subtree_end)
    )
    ends = np.maximum(ends, np.arange(1, ends.size + 1, dtype=ends.dtype))
    return dataclasses.replace(batch, tokens=tokens, positions=positions, subtree_end=ends)


def is_of_use(batch: Microbatch, device: torch.device) -> bool:
    """Before Ampere, Triton leaves the tensor cores idle, and torch's plain attention is faster."""
    is_old = device.type == "cuda" and torch.cuda.get_device_capability(device) < (8, 0)
    return batch.lengths is None and batch.tokens.shape[1] >= _SHORTEST and not is_old


def block_mask(batch: Microbatch, window: int | None, device: torch.device) -> BlockMask:
    batch = in_whole_blocks(batch)
    places, ends = batch.positions[0], batch.subtree_end[0]
    # A window becomes the first position that each query sees, so both kinds share a kernel.
    firsts = places - (window or len(places)) + 1
    some, every = blocks(places, ends, firsts, BLOCK)
    positions, subtree_end, first = (send(x, device) for x in (places, ends, firsts))

    def sees(row: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return (key <= query) & (query < subtree_end[key]) & (first[query] <= positions[key])

    def listed(chosen: Any) -> list[Tensor]:
        parts = chosen.sum(1), np.argsort(~chosen, 1, kind="stable")
        return [send(part, device).int()[None, None] for part in parts]

    return BlockMask.from_kv_blocks(*listed(some & ~every), *listed(every), BLOCK, sees)


def attend(kernel: Any, mask: BlockMask, parts: Sequence[Tensor], scale: float) -> Tensor:
    """`parts` are the queries, keys and values."""
    length = parts[0].shape[2]
    if spare := -length % BLOCK:
        parts = [functional.pad(x, (0, 0, 0, spare)) for x in parts]
    # As the projections give them. The result then lies as the next one takes it.
    parts = [x.transpose(1, 2).contiguous().transpose(1, 2) for x in parts]
    # A run takes up to seven compilations. After its limit of eight, torch would keep every score.
    often = torch._dynamo.config.patch(recompile_limit=64)
    with often, torch.autocast(parts[0].device.type, enabled=False):
        mixed = kernel(*parts, block_mask=mask, scale=scale, enable_gqa=True)
    return (mixed[:, :, :length] if spare else mixed).transpose(1, 2).contiguous()


@functools.cache
def _kernel(heads: _Heads, scale: float, dtype: torch.dtype, device: torch.device) -> Any:
    """It needs Triton, a C compiler and heads that suit the GPU, so it is tried before use."""
    kernel = torch.compile(flex_attention)
    # After a second length, torch compiles for every length.
    errors = (x for rows in (3, 4) for x in _compare(kernel, rows, heads, scale, dtype, device))
    # The first use may lie within a checkpointed layer, which must not see these tensors.
    hooks = torch.autograd.graph.saved_tensors_hooks(Tensor.detach, Tensor.detach)
    with torch.enable_grad(), hooks:
        return kernel if kernel_check.passes("Flex attention", lambda: errors) else None


def _compare(
    kernel: Any, rows: int, heads: _Heads, scale: float, dtype: torch.dtype, device: torch.device
) -> list[float]:
    """Rows end to end, against plain causal attention on each."""
    length = BLOCK - 9
    [batch] = pack([Example.of_ids([0] * (length + 1))] * rows, "concat", rows * length)
    draw = torch.Generator().manual_seed(0)
    *inputs, grad_output = (
        torch.randn(1, count, rows * length, heads[2], generator=draw).mul(0.5).to(device, dtype)
        for count in (heads[0], heads[1], heads[1], heads[0])
    )
    q, k, v = (x.requires_grad_()[0].unflatten(1, (rows, length)).transpose(0, 1) for x in inputs)
    plain = functional.scaled_dot_product_attention(
        q, k, v, is_causal=True, scale=scale, enable_gqa=True
    )
    ours = attend(kernel, block_mask(batch, None, device), inputs, scale)
    expected, found = (
        (mixed, *torch.autograd.grad(mixed, inputs, grad_output))
        for mixed in (plain.transpose(0, 1).flatten(1, 2)[None], ours.transpose(1, 2))
    )
    pairs = zip(expected, found, strict=True)
    return [((wanted - got).float().norm() / wanted.float().norm()).item() for wanted, got in pairs]
