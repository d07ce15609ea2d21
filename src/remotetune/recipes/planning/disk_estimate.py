"""What a run puts on its first host's disk."""

import math

from remotetune.recipes.distributed.mesh import OPTIMIZER_BYTES
from remotetune.recipes.engines.dimensions import dimensions_of
from remotetune.recipes.models.model_info import Model
from remotetune.recipes.models.stored_quantization import bytes_per_weight
from remotetune.recipes.planning.run_spec import RunSpec


def model_bytes(model: Model) -> int:
    """Of its files."""
    stored, sizes = model.config, dimensions_of(model)
    dtype = stored.get("dtype") or stored.get("torch_dtype")
    each: float = 4 if dtype == "float32" else 2
    saved = sum(
        math.prod(shape) * (each - bytes_per_weight(stored, is_expert=len(shape) == 3, plain=each))
        for shape in sizes.linears.values()
    )
    return int(sizes.parameters * each - saved)


def converted_bytes(model: Model, dtype: str) -> int:
    """Of a merged or exported copy, at most."""
    return dimensions_of(model).parameters * (4 if dtype.lower() in ("float32", "f32") else 2)


def disk_bytes(run: RunSpec) -> int:
    """The model's files, and what the run writes."""
    config, parameters = run.config, run.dimensions.parameters
    # A checkpoint is written before the oldest is removed, and the result after that.
    written = (config.train.keep + 1) * (4 + OPTIMIZER_BYTES[config.train.optimizer])
    # Each of them may have another best step than the run has come to.
    written += 4 * (config.train.keep + 1) * bool(run.eval_rows)
    if not config.lora.rank:
        return model_bytes(run.model) + parameters * written
    adapter = sum(math.prod(x[:-2]) * sum(x[-2:]) for x in run.adapted(config).values())
    adapter *= run.parent.rank if run.parent else config.lora.rank
    merged = config.merge * converted_bytes(run.model, config.merge_dtype)
    return model_bytes(run.model) + merged + adapter * written
