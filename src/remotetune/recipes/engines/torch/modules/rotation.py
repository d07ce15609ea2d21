"""Llama's rotation of queries and keys, as one pass."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from remotetune.recipes.engines.torch.modules.kernels import Kernel

Rotate = Callable[..., tuple[Tensor, Tensor]]


def replacing(theirs: Rotate) -> Rotate:
    """Ours, if that gives what a family's `apply_rotary_pos_emb` gives."""

    def ours(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, **options: Any) -> Any:
        if options or cos.shape[-1] != q.shape[-1]:  # Some turn only a part of each head.
            return theirs(q, k, cos, sin, **options)
        return _Rotation.apply(q, k, cos, sin)

    draw = torch.Generator().manual_seed(0)
    inputs = *torch.randn(2, 1, 2, 3, 8, generator=draw), *torch.randn(2, 1, 3, 8, generator=draw)
    try:
        pairs = zip(theirs(*inputs), ours(*inputs), strict=True)
        return ours if all(torch.allclose(x, y, atol=1e-5) for x, y in pairs) else theirs
    except (RuntimeError, TypeError):  # It takes other arguments, or angles of another shape.
        return theirs


class _Rotation(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, ...]:
        ctx.angles = [
            x.expand(len(q), -1, -1).reshape(-1, 1, 2, x.shape[-1] // 2) for x in (cos, sin)
        ]
        return _by_token(q, k, ctx.angles, False)

    @staticmethod
    def backward(ctx: Any, grad_q: Tensor, grad_k: Tensor) -> tuple[Tensor | None, ...]:
        return *_by_token(grad_q, grad_k, ctx.angles, True), None, None


def _by_token(q: Tensor, k: Tensor, angles: list[Tensor], is_back: bool) -> tuple[Tensor, ...]:
    """They come as [rows, heads, length, width], and lie in memory with the length first."""
    rows, _, length, width = q.shape
    parts = (x.transpose(1, 2).reshape(rows * length, -1, 2, width // 2) for x in (q, k))
    turned = _ROTATION(*parts, *angles, is_back)
    return tuple(x.view(rows, length, -1, width).transpose(1, 2).detach() for x in turned)


def _rotation(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, is_back: bool) -> tuple[Tensor, ...]:
    signed = sin * (2 * torch.arange(2, device=sin.device)[:, None] - 1)
    signed = signed.flip(2) if is_back else signed
    return tuple(x.flip(2).mul_(signed).addcmul_(x, cos) for x in (q, k))


_ROTATION = Kernel(_rotation, launches=2)
