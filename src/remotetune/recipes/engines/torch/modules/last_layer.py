"""After the last layer's attention, only the tokens that predict a label matter."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from remotetune.recipes.data.packing import Microbatch
from remotetune.recipes.engines.torch.devices import send

# With more of the tokens, picking them out costs what it saves.
_MOST = 0.9


def install(network: Any) -> None:
    """For a known family, whose layers take any keyword and mix tokens only in attention."""
    network.picks_tokens = True
    layer = network.get_decoder().layers[-1]
    chosen: list[Tensor | None] = [None]

    def choose(_: Any, inputs: Any, named: dict[str, Any]) -> None:
        # As a hook of the layer, it runs again when checkpointing repeats that.
        chosen[0] = named.get("learned")

    layer.register_forward_pre_hook(choose, with_kwargs=True)
    for module in (getattr(getattr(layer, "self_attn", None), "o_proj", None), layer.mlp):
        if module is not None and "forward" in vars(module):  # It is fused.
            module.forward = _at(chosen, module.forward)


def is_installed(network: Any) -> bool:
    return hasattr(network, "picks_tokens")


def arguments(batch: Microbatch, device: torch.device) -> dict[str, Tensor]:
    """For the model's call."""
    nodes = np.unique(batch.nodes)
    return {"learned": send(nodes, device)} if len(nodes) < _MOST * batch.tokens.size else {}


def _at(chosen: list[Tensor | None], forward: Any) -> Any:
    def at_chosen(x: Tensor) -> Tensor:
        if (nodes := chosen[0]) is None:
            return forward(x)
        some = forward(x.flatten(0, 1).index_select(0, nodes))
        whole = some.new_zeros(x.shape[0] * x.shape[1], some.shape[1])
        return whole.index_put_((nodes,), some).unflatten(0, x.shape[:2])

    return at_chosen
