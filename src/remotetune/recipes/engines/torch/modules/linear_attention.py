"""Qwen3.5's gated delta rule over a tree.

Projections run once for each node. The convolution and the recurrence need a row's order, so
they gather their inputs along the rows. Any other input takes transformers' own pass.
"""

import functools
import weakref
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from remotetune.recipes.data.chunks import SIZE, chunks_of, predecessors
from remotetune.recipes.data.packing import Microbatch
from remotetune.recipes.engines.torch.devices import send

_CLASSES = ("Qwen3_5GatedDeltaNet", "Qwen3_5MoeGatedDeltaNet")


@dataclass(frozen=True)
class Tree:
    """See `Chunks`. Where there is no node, an index is that of a last row of zeros."""

    before: Tensor
    nodes: Tensor
    places: Tensor
    levels: tuple[int, ...]
    # For each level after the first: the chunks that it continues, counted within their level.
    parents: tuple[Tensor, ...]

    @classmethod
    def of(cls, batch: Microbatch, device: torch.device) -> Self:
        positions = batch.positions[0]
        chunks, count = chunks_of(positions, SIZE), len(positions) + 1
        starts = np.cumsum([0, 0, *chunks.levels[:-1]])[:-1]
        parents = send(chunks.parents - np.repeat(starts, chunks.levels), device)
        return cls(
            send(np.append(predecessors(positions), -1) % count, device),
            send(chunks.nodes.ravel() % count, device),
            send(chunks.places, device),
            chunks.levels,
            parents.split(chunks.levels)[1:],
        )


def layers(network: torch.nn.Module) -> list[Any]:
    """Those that take a tree. A model's own code may give another class the same name."""
    named = (module for module in network.modules() if type(module).__name__ in _CLASSES)
    own = (module for module in named if type(module).__module__.startswith("transformers.models."))
    return [module for module in own if module.activation == "silu"]


def install(network: torch.nn.Module) -> None:
    for module in layers(network):
        module.forward = functools.partial(_forward, weakref.ref(module))


def _forward(own: Any, hidden_states: Tensor, tree: Tree | None = None, **options: Any) -> Tensor:
    module = own()
    if tree is None:
        return type(module).forward(module, hidden_states, **options)
    projections = module.in_proj_qkv, module.in_proj_z, module.in_proj_a, module.in_proj_b
    inputs = [project(hidden_states[0]) for project in projections]
    # Its float32 steps would be most of what a layer keeps.
    mixed = checkpoint(_mix, module, tree, *inputs, use_reentrant=False, preserve_rng_state=False)
    return module.out_proj(mixed[None])


def _mix(module: Any, tree: Tree, qkv: Tensor, gate: Tensor, a: Tensor, b: Tensor) -> Tensor:
    with torch.autocast(qkv.device.type, enabled=False):
        convolved = functional.silu(_convolve(qkv, module.conv1d.weight[:, 0].T, tree.before))
        log_decay = -module.A_log.float().exp() * functional.softplus(a.float() + module.dt_bias)
        by_chunk = functional.pad(torch.cat([log_decay, b.float().sigmoid()], 1), (0, 0, 0, 1))
        log_decay, beta = _in_chunks(by_chunk, tree, 1).chunk(2, 1)
        qk, values = convolved.split([2 * module.key_dim, module.value_dim], 1)
        qk = _in_chunks(qk, tree, module.head_k_dim)
        queries, keys = (qk * (qk.square().sum(3, keepdim=True) + 1e-6).rsqrt()).chunk(2, 1)
        values = _in_chunks(values, tree, module.head_v_dim)
        mixed = _delta_rule(queries * module.head_k_dim**-0.5, keys, values, log_decay, beta, tree)
        mixed = mixed.transpose(1, 2).flatten(0, 1).index_select(0, tree.places).to(gate.dtype)
    by_head = (x.reshape(-1, module.head_v_dim) for x in (mixed, gate))
    return module.norm(*by_head).view(gate.shape)


def _convolve(x: Tensor, taps: Tensor, before: Tensor) -> Tensor:
    """Causal, for each channel. The result keeps the last row of zeros."""
    x, taps = functional.pad(x.float(), (0, 0, 0, 1)), taps.float().contiguous()
    total = x * taps[-1]
    for tap in reversed(range(len(taps) - 1)):
        x = x.index_select(0, before)
        total = total.addcmul(x, taps[tap])
    return total


def _in_chunks(by_node: Tensor, tree: Tree, width: int) -> Tensor:
    """As [chunks, heads, chunk size, width]."""
    gathered = by_node.index_select(0, tree.nodes)
    return gathered.view(sum(tree.levels), SIZE, -1, width).transpose(1, 2).contiguous()


def _delta_rule(
    queries: Tensor, keys: Tensor, values: Tensor, log_decay: Tensor, beta: Tensor, tree: Tree
) -> Tensor:
    """Each token decays a head's state, and moves what that holds for its key toward its value.

    Within a chunk, those moves are the solution of one triangular system. So only the states at
    the cuts are ever formed, a level of the tree at a time.
    """
    total = log_decay.cumsum(2)
    decays = (total - total.mT).tril().exp().tril()
    parts = [keys @ keys.mT, queries @ keys.mT, queries, keys]
    if (repeats := values.shape[1] // keys.shape[1]) > 1:
        parts = [part.repeat_interleave(repeats, 1) for part in parts]
    overlaps, scores, queries, keys = parts
    solver = torch.linalg.solve_triangular(
        overlaps * decays * beta, torch.diag_embed(beta[..., 0]), upper=False, unitriangular=True
    )
    every = queries, keys, values, total, solver, scores * decays
    by_level = zip(*(x.split(tree.levels) for x in every), (*tree.parents, None), strict=True)
    state, results = None, []
    for queries, keys, values, total, solver, scores, continued in by_level:
        if state is None:
            moves = solver @ values
            results.append(scores @ moves)
        else:
            kept = total.exp()
            moves = solver @ values.addcmul(kept, keys @ state, value=-1)
            results.append((scores @ moves).addcmul(kept, queries @ state))
        if continued is not None:
            keys, moves, total = (x.index_select(0, continued) for x in (keys, moves, total))
            last = total[:, :, -1:]
            added = (keys * (last - total).exp()).mT @ moves
            state = added if state is None else added.addcmul(state[continued], last.exp())
    return torch.cat(results)
