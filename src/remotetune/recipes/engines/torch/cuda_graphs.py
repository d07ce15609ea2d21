"""Records a step's kernels once, so that the GPU need not wait for Python to launch each."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from remotetune.recipes.engines import kernel_check
from remotetune.recipes.engines.torch.modules import kernels
from remotetune.recipes.engines.torch.modules.expert_weights import holds_experts

Step = Callable[[], Tensor]


def suits(network: Any) -> bool:
    """Experts and int8 read results on the host, to decide what to launch next."""
    if not kernels.on_gpu(torch.empty(0, device=network.device)) or hasattr(
        network, "has_no_graph"
    ):
        return False
    modules = network.modules()
    return not any(holds_experts(x) or type(x).__name__ == "Linear8bitLt" for x in modules)


def captured(network: Any, step: Step) -> Step | None:
    """`step` reads tensors that stay in their places. A failure holds for the network's life."""
    made: list[Step] = []

    def errors() -> Iterator[float]:
        plain = step().float()
        made.append(record(step))
        yield float((made[0]().float() - plain).norm() / plain.norm())

    kind = network.device.type
    autocast = torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind)
    # A graph would go on reading autocast's copies of the weights, after they have been freed.
    with torch.autocast(kind, *autocast, cache_enabled=False):
        if kernel_check.passes("The CUDA graph for decoding", errors):
            return made[0]
    network.has_no_graph = True
    return None


def record(step: Step) -> Step:
    graph = torch.cuda.CUDAGraph()
    # Another thread may be sending a microbatch, or watching NCCL.
    with torch.cuda.graph(graph, capture_error_mode="thread_local"):
        result = step()

    def replay() -> Tensor:
        graph.replay()
        return result

    return replay
