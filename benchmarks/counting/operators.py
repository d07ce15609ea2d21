"""What each of torch's operators costs on a GPU."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from counting.roofline import Launch

ALLOCATIONS = {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided"}
# Views that their schemas do not declare, and what only concerns the host.
_NO_KERNEL = {"_unsafe_view", "unsafe_split", "unsafe_split_with_sizes", "set_", "is_pinned"}
_PRODUCTS = {"mm", "bmm", "addmm", "addmm_", "baddbmm", "baddbmm_"}
# These fill their result with zeros first.
_TWO_KERNELS = {"nll_loss_backward", "slice_backward", "select_backward"}
# These read as much of their first argument as they return.
_LOOKUPS = {"embedding", "index", "index_select", "gather", "nll_loss_forward"}
# These change as much of their first argument as they are given.
_SCATTERS = {"scatter_", "scatter_add_", "index_add_", "index_copy_", "index_put_"}
_OVERWRITES = {"copy_", "fill_", "zero_", "_foreach_copy_", "_foreach_zero_"}
# What a rank receives in a ring, in units of the largest tensor less its own part of that.
_COLLECTIVES = {"allgather": 1, "reducescatter": 1, "allreduce": 2}


def name_of(operator: Any) -> str:
    return operator.overloadpacket.__name__


def tensors_in(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, list | tuple | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from tensors_in(item)


def bytes_of(value: Any) -> int:
    """What is broadcast is read once."""
    return sum(
        x.itemsize * math.prod(n for n, step in zip(x.shape, x.stride(), strict=True) if step)
        for x in tensors_in(value)
    )


def is_free(operator: Any) -> bool:
    """Whether it leaves every value as it is."""
    is_view = operator.is_view or torch.Tag.inplace_view in operator.tags
    is_named = name_of(operator) in _NO_KERNEL or name_of(operator) in ALLOCATIONS
    return is_view or is_named or operator.namespace in ("profiler", "prim")


def mutated(operator: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
    """The arguments that it writes to."""
    declared = operator._schema.arguments
    given = dict(zip((x.name for x in declared), args, strict=False)) | dict(kwargs)
    return [given.get(x.name) for x in declared if x.alias_info and x.alias_info.is_write]


def launch_of(
    operator: Any, args: Sequence[Any], kwargs: Mapping[str, Any], written: Sequence[Tensor]
) -> Launch:
    name = name_of(operator)
    read, wrote = (
        bytes_of((args, [x for key, x in kwargs.items() if key != "out"])),
        bytes_of(written),
    )
    if name in _LOOKUPS:
        read += wrote - bytes_of(args[0])
    elif name in _SCATTERS:
        read = wrote = read - bytes_of(args[0])
    elif name in _OVERWRITES or name.startswith("new_") or name.endswith("_like"):
        read -= bytes_of(args[0])
    if name not in _PRODUCTS:
        kernels = (1 + (name in _TWO_KERNELS)) * any(x.numel() for x in written)
        return Launch(name, kernels, read + wrote)
    *added, first, _ = tensors_in(args)
    # cuBLAS adds a vector itself, and a matrix only where the result already holds that.
    is_copied = any(x.ndim > 1 and x.data_ptr() != written[0].data_ptr() for x in added)
    flops = 2 * written[0].numel() * first.shape[-1]
    moved = read + wrote * (1 + 2 * is_copied) - bytes_of(added) * (kwargs.get("beta") == 0)
    return Launch(name, 1 + is_copied, moved, flops, first.dtype == torch.float32)


def received_bytes(operator: Any, args: Sequence[Any]) -> int:
    """By one rank, in one of `torch.distributed`'s collectives."""
    name = name_of(operator).replace("_", "")
    passes = next((count for kind, count in _COLLECTIVES.items() if kind in name), None)
    if passes is None:
        raise NotImplementedError(f"The bytes of {operator} are not known.")
    group = next(x for x in args if isinstance(x, torch.ScriptObject))
    ranks = torch.distributed.ProcessGroup.unbox(group).size()
    return passes * max(map(bytes_of, args)) * (ranks - 1) // ranks
