"""What a run puts on its first host's disk."""

import math

from remotetune.recipes.distributed.mesh import OPTIMIZER_BYTES
from remotetune.recipes.models.stored_quantization import bytes_per_weight
from remotetune.recipes.planning.run_spec import RunSpec


def disk_bytes(run: RunSpec) -> int:
    """The model's files, and what the run writes."""
    config, stored = run.config, run.model.config
    dtype = stored.get("dtype") or stored.get("torch_dtype")
    each: float = 4 if dtype == "float32" else 2
    sizes = run.dimensions
    saved = sum(
        math.prod(shape) * (each - bytes_per_weight(stored, is_expert=len(shape) == 3, plain=each))
        for shape in sizes.linears.values()
    )
    # A checkpoint is written before the oldest is removed, and the result after that.
    written = (config.train.keep + 1) * (4 + OPTIMIZER_BYTES[config.train.optimizer])
    if not config.lora.rank:
        return int(sizes.parameters * (each + written) - saved)
    adapter = sum(math.prod(x[:-2]) * sum(x[-2:]) for x in run.adapted(config).values())
    adapter *= run.parent.rank if run.parent else config.lora.rank
    return int(sizes.parameters * (each + 4 * config.merge) - saved + adapter * written)
