"""What a run puts on its first host's disk."""

import math

from remotetune.recipes.distributed.mesh import OPTIMIZER_BYTES
from remotetune.recipes.models.stored_quantization import bytes_per_weight
from remotetune.recipes.planning.run_spec import RunSpec


def disk_bytes(run: RunSpec) -> int:
    """The model's files, and the whole copies that the run writes. An adapter is left out."""
    config, stored = run.config, run.model.config
    dtype = stored.get("dtype") or stored.get("torch_dtype")
    each: float = 4 if dtype == "float32" else 2
    sizes = run.dimensions
    saved = sum(
        math.prod(shape) * (each - bytes_per_weight(stored, is_expert=len(shape) == 3, plain=each))
        for shape in sizes.linears.values()
    )
    if not config.lora.rank:
        # A checkpoint is written before the oldest is removed.
        each += (config.train.keep + 1) * (4 + OPTIMIZER_BYTES[config.train.optimizer])
    elif config.merge:
        each += 4
    return int(sizes.parameters * each - saved)
