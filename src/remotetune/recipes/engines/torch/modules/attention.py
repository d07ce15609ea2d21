"""Attention over a tree that skips what the tree masks.

A model is given the whole mask, with the faster way attached to it. One that makes another mask
of it loses the attachment, and is slower but right. On a GPU, a known family gets a mask that takes
no memory, and the whole one is made only if the kernel cannot run.
"""

import contextlib
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import transformers
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

from remotetune.recipes.data import block_mask
from remotetune.recipes.data.packing import Microbatch
from remotetune.recipes.engines.torch.devices import send
from remotetune.recipes.engines.torch.modules import flex_attention, kernels
from remotetune.recipes.models.families import known_families

# Takes queries, keys and values as [1, heads, length, width], and the scale. Its result has the
# length before the heads, and is None if it cannot take these.
Attend = Callable[[Tensor, Tensor, Tensor, float], Tensor | None]

_NAME = "remotetune_tree"
# From Hopper on torch prefers cuDNN, which builds a graph for each new length.
_WITHOUT_CUDNN = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


def install(network: Any) -> None:
    config = network.config.get_text_config()
    if config._attn_implementation == "sdpa" and network.is_backend_compatible():
        transformers.AttentionInterface.register(_NAME, _attention)
        transformers.AttentionMaskInterface.register(_NAME, sdpa_mask)
        config._attn_implementation = _NAME


def passes_mask_on(network: Any) -> bool:
    """Whether a mask is known to reach `_attention` as it is."""
    config = network.config.get_text_config()
    family = known_families().get(config.model_type)
    is_own_code = not type(network).__module__.startswith("transformers.models.")
    return bool(
        family and family.fused_prefix and not is_own_code and config._attn_implementation == _NAME
    )


def tree_mask(
    batch: Microbatch,
    window: int | None,
    dtype: torch.dtype,
    device: torch.device,
    *,
    is_passed_on: bool = False,
) -> Tensor:
    whole = functools.partial(_whole_mask, batch, window, dtype, device)
    empty = torch.empty(1, 1, 1, 1, dtype=dtype, device=device)
    is_gpu, length = kernels.on_gpu(empty), batch.tokens.shape[1]
    if is_gpu and is_passed_on:
        mask = empty.fill_(torch.nan).expand(1, 1, length, length)
        mask.whole = functools.cache(whole)
    else:
        mask = whole()
    attend: Attend | None = None
    if is_gpu:
        attend = flex_attention.over(batch, window, device)
    elif device.type == "cpu":
        attend = functools.partial(_InBlocks.apply, _blocks(batch, window, mask))
    mask.attend = attend
    return mask


def standing_for(attend: Callable[..., Tensor], tokens: Tensor) -> Tensor:
    """A mask that only carries `attend`, which takes the module and then what `Attend` does.

    It has no keys, so that a model which makes another mask of it fails, and is not wrong.
    """
    mask = torch.empty(len(tokens), 1, tokens.shape[1], 0, device=tokens.device)
    mask.with_cache = attend
    return mask


def by_layer_type(config: Any, mask: Callable[[int | None], Tensor]) -> Any:
    """What to give a model as its mask. `mask` makes the one for a window, or for none."""
    window = getattr(config, "sliding_window", None)
    kinds = set(getattr(config, "layer_types", None) or ["sliding_attention"])
    if not window or "sliding_attention" not in kinds:
        return mask(None)
    # A model that is given a mask no longer applies its window.
    if kinds == {"sliding_attention"}:
        return mask(window)  # Models with one kind of layer fail on a dictionary.
    return {"full_attention": mask(None), "sliding_attention": mask(window)}


def without_cudnn(queries: Tensor) -> contextlib.AbstractContextManager[object]:
    return sdpa_kernel(_WITHOUT_CUDNN) if queries.is_cuda else contextlib.nullcontext()


def _whole_mask(
    batch: Microbatch, window: int | None, dtype: torch.dtype, device: torch.device
) -> Tensor:
    """It is additive, since eager attention would add a boolean one and be silently wrong."""
    subtree_end = send(batch.subtree_end[0], device)
    index = torch.arange(len(subtree_end), device=device)
    allowed = (index <= index[:, None]) & (index[:, None] < subtree_end)
    if window:
        positions = send(batch.positions[0], device)
        allowed &= positions[:, None] - window < positions
    mask = torch.zeros(1, 1, *allowed.shape, dtype=dtype, device=device)
    return mask.masked_fill_(~allowed, torch.finfo(dtype).min)


def _attention(
    module: Any, queries: Tensor, keys: Tensor, values: Tensor, mask: Any, **options: Any
) -> tuple[Tensor, None]:
    scale = options.get("scaling") or queries.shape[-1] ** -0.5
    if attend := getattr(mask, "with_cache", None):
        return attend(module, queries.to(values.dtype), keys.to(values.dtype), values, scale), None
    attend = getattr(mask, "attend", None)
    if attend and not options.get("dropout") and queries.shape[2:] == values.shape[2:]:
        # Under autocast, rotation may have widened the first two.
        mixed = attend(queries.to(values.dtype), keys.to(values.dtype), values, scale)
        if mixed is not None:
            return mixed, None
    mask = mask.whole() if hasattr(mask, "whole") else mask
    with without_cudnn(queries):
        whole: tuple[Tensor, None] = sdpa_attention_forward(
            module, queries, keys, values, mask, **options
        )
    return whole


class _Block(NamedTuple):
    queries: slice
    # The keys that any of them sees, and the mask between the two.
    keys: Tensor
    mask: Tensor


def _blocks(batch: Microbatch, window: int | None, mask: Tensor) -> list[_Block]:
    found = []
    for queries in block_mask.query_chunks(batch.subtree_end[0]):
        keys = torch.from_numpy(block_mask.visible_keys(batch, queries, window))
        found.append(_Block(queries, keys, mask[0, 0, queries, keys].float()))
    return found


class _InBlocks(torch.autograd.Function):
    """For a CPU. No block's scores are kept, and keys are not repeated for the heads of a group."""

    @staticmethod
    def forward(
        ctx: Any, blocks: list[_Block], queries: Tensor, keys: Tensor, values: Tensor, scale: float
    ) -> Tensor:
        mixed = queries.new_empty(queries.transpose(1, 2).shape)
        with torch.autocast("cpu", enabled=False):
            for block in blocks:
                _, _, v, weights = _weigh(block, queries, keys, values, scale)
                _put(mixed.transpose(1, 2), block, weights @ v)
        ctx.save_for_backward(queries, keys, values)
        ctx.blocks, ctx.scale = blocks, scale
        return mixed

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        queries, keys, values = ctx.saved_tensors
        grad_q = torch.empty_like(queries)
        grad_k, grad_v = torch.zeros(2, *keys.shape)
        for block in ctx.blocks:
            q, k, v, weights = _weigh(block, queries, keys, values, ctx.scale)
            grad_mixed = _take(grad_output.transpose(1, 2), block, len(v))
            grad_v[0].index_add_(1, block.keys, weights.mT @ grad_mixed)
            grad_scores = (grad_mixed @ v.mT).mul_(weights)
            grad_scores.addcmul_(weights, grad_scores.sum(-1, keepdim=True), value=-1)
            grad_k[0].index_add_(1, block.keys, grad_scores.mT @ q)
            _put(grad_q, block, (grad_scores @ k).mul_(ctx.scale))
        return None, grad_q, grad_k, grad_v, None


def _weigh(
    block: _Block, queries: Tensor, keys: Tensor, values: Tensor, scale: float
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The block's scaled queries, keys and values in float32, by group, and its weights."""
    k, v = (x[0].index_select(1, block.keys).float() for x in (keys, values))
    q = _take(queries, block, len(v)) * scale
    scores = q @ k.mT
    scores.view(-1, *block.mask.shape).add_(block.mask)
    return q, k, v, scores.softmax(-1)


def _take(by_head: Tensor, block: _Block, groups: int) -> Tensor:
    return by_head[0, :, block.queries].reshape(groups, -1, by_head.shape[-1]).float()


def _put(by_head: Tensor, block: _Block, by_group: Tensor) -> None:
    by_head[0, :, block.queries] = by_group.view(by_head.shape[1], -1, by_head.shape[-1])
