"""Experts' adapters as PEFT stores them for `target_parameters`.

PEFT wraps the module of the experts once for each parameter, so a name says how deep a wrapper
lies and not which parameter it has. It joins all the experts' matrices into one A and one B.
"""

from collections.abc import Callable, Collection, Mapping

from remotetune.recipes.models.tensors import Tensor

# A and B, by their module's name.
Pairs = dict[str, tuple[Tensor, Tensor]]

# From the outermost wrapper inward.
PROJECTIONS = ("down_proj", "gate_up_proj")
_INNER = ".base_layer"


def packed(weights: Mapping[str, tuple[Tensor, Tensor]]) -> Pairs:
    stored = {}
    for name, (a, b) in weights.items():
        if a.ndim == 3:
            module = name.rpartition(".")[0]
            wrappers = [f"{module}.{x}" for x in PROJECTIONS if f"{module}.{x}" in weights]
            name = module + _INNER * wrappers.index(name)
            # A's rows go by expert and then by rank, and B's columns the other way round.
            a, b = a.reshape(-1, a.shape[2]), b.transpose(1, 2, 0).reshape(b.shape[1], -1)
        stored[name] = (a, b)
    return stored


def unpacked(stored: Pairs, targets: Collection[str], rank_of: Callable[[str], int]) -> Pairs:
    """What is no expert's stays as it is, for the model to take or refuse."""
    weights = {}
    for name, (a, b) in stored.items():
        module = name.replace(_INNER, "")
        known = (f"{module}.{projection}" for projection in PROJECTIONS)
        wrappers = [x for x in known if any(f".{x}".endswith(f".{end}") for end in targets)]
        # A target may be as short as `down_proj`, so only the size shows a stack.
        depth, is_stack = name.count(_INNER), len(a) != rank_of(module)
        if is_stack and depth < len(wrappers) and len(a) % (rank := rank_of(wrappers[depth])) == 0:
            name = wrappers[depth]
            a, b = a.reshape(-1, rank, a.shape[1]), b.reshape(len(b), rank, -1).transpose(2, 0, 1)
        weights[name] = (a, b)
    return weights
