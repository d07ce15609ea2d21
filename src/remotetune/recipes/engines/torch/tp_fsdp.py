"""Splits a model's weights over processes, with torch's tensor parallelism and FSDP2."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch.distributed.tensor import DTensor

from remotetune.recipes.engines.torch.device_mesh import RankMesh

T = TypeVar("T")

# A block's first products are split by their outputs, and its last by the inputs that they give.
_BLOCKS = {
    "self_attn": (("q_proj", "k_proj", "v_proj"), "o_proj"),
    "mlp": (("gate_proj", "up_proj"), "down_proj"),
}


class Root(torch.nn.Module):
    """FSDP gathers weights only within a module's call, and we use the head after the model's."""

    def __init__(self, network: Any) -> None:
        super().__init__()
        self.network = network

    def forward(self, work: Callable[[], T]) -> T:
        return work()


def split_products(layer: Any, rank_mesh: RankMesh, *, attention: bool) -> None:
    from torch.distributed.tensor import parallel

    def split(projection: Any, style: Any, matrix: str) -> None:
        names = ["base_layer", f"{matrix}.default"] if hasattr(projection, matrix) else [""]
        for module in map(projection.get_submodule, names):
            # Every process has loaded the weights, so none has to be sent.
            parallel.parallelize_module(module, rank_mesh.mesh["tp"], style(), src_data_rank=None)
            module.register_forward_hook(_wait)

    for name, (firsts, last) in _BLOCKS.items():
        if attention or name == "mlp":
            block = layer.get_submodule(name)
            for first in firsts:
                split(getattr(block, first), parallel.ColwiseParallel, "lora_B")
            split(getattr(block, last), parallel.RowwiseParallel, "lora_A")


def shard_weights(
    unit: torch.nn.Module, rank_mesh: RankMesh, dtype: torch.dtype, *, trained_too: bool
) -> None:
    """Those of `unit` that are not sharded yet. `dtype` is the type that the model computes in."""
    from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard

    # Frozen weights are stored as they are used, and a cast would ruin nf4's bytes and scales.
    policy = MixedPrecisionPolicy()
    whole = {p for p in unit.parameters() if p.requires_grad and not trained_too}
    if trained_too and dtype != torch.float32:
        # Autocast's own copies would outlive resharding. As on one device, the norms and the
        # hidden state between layers stay in float32.
        policy = MixedPrecisionPolicy(dtype, torch.float32, cast_forward_inputs=False)
        whole = {p for p in unit.parameters() if p.ndim < 2}
        for module in unit.modules() if isinstance(unit, Root) else ():
            if isinstance(module, torch.nn.Embedding):
                module.register_forward_hook(widen_embeddings)
    fully_shard(
        unit,
        mesh=rank_mesh.mesh["fsdp"],
        # The head is needed again as soon as the backward pass begins.
        reshard_after_forward=not isinstance(unit, Root),
        mp_policy=policy,
        ignored_params=whole,
    )
    assert isinstance(unit, FSDPModule)
    # Each dp rank's loss is already its share of the whole batch's.
    unit.set_gradient_divide_factor(1.0)
    unit.set_force_sum_reduction_for_comms(True)


def move(unit: torch.nn.Module, device: torch.device) -> None:
    """torch moves only a parameter's data, and an int8 weight has two more tensors."""
    unit.to(device)
    for weight in unit.parameters():
        if getattr(weight, "SCB", None) is not None:
            vars(weight).update(CB=weight.data, SCB=vars(weight)["SCB"].to(device))


def local(tensor: torch.Tensor) -> torch.Tensor:
    """This process's part, in the same memory."""
    return tensor.detach().to_local() if isinstance(tensor, DTensor) else tensor


def widen_embeddings(table: Any, inputs: Any, embedded: torch.Tensor) -> torch.Tensor:
    """Gemma rounds its scale to the table's type, which would shift every value alike."""
    if isinstance(scale := getattr(table, "embed_scale", None), torch.Tensor):
        return embedded.float() * (scale / scale.to(embedded.dtype))
    return embedded.float()


def _wait(module: Any, inputs: Any, output: Any) -> None:
    """torch keeps a sum that nothing has read for ever, and a recomputed layer leaves such sums."""
    if hasattr(output, "wait"):
        output.wait()  # What this returns has no gradient.


def layers(network: Any) -> list[torch.nn.Module]:
    """The modules in a model's outermost lists, without the empty ones of other stages."""
    lists: list[Any] = []
    for name, module in network.named_modules():
        is_inner = any(name.startswith(f"{outer}.") for outer, _ in lists)
        if isinstance(module, torch.nn.ModuleList) and not is_inner:
            lists.append((name, module))
    return [layer for _, modules in lists for layer in modules if list(layer.parameters())]


def expose_scales(module: Any) -> None:
    """bitsandbytes keeps a ninth of an nf4 matrix, its scales, where FSDP would not find them."""
    if (state := getattr(module, "quant_state", None)) is None or hasattr(module, "scales"):
        return
    module.scales = torch.nn.Parameter(state.absmax, requires_grad=False)
    state.absmax = state.absmax.new_empty(0)
    module.register_forward_pre_hook(lambda own, _: setattr(state, "absmax", own.scales))
