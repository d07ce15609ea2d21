"""The arithmetic that a step cannot do without, and the rate at which this machine multiplies."""

import statistics
import time
from collections.abc import Callable

from trainers.work import Work

from remotetune.recipes.config.sections import ModelConfig
from remotetune.recipes.data.packing import pack
from remotetune.recipes.engines.dimensions import dimensions_of
from remotetune.recipes.models.lora import Adapter
from remotetune.recipes.models.model_info import Model


def needed_per_step(work: Work) -> float:
    """Operations in products, with the step as one tree and nothing computed twice."""
    model = Model.open(ModelConfig(name=work.model))
    sizes = dimensions_of(model)
    frozen = sum(sizes.uses(x) * x[-2] * x[-1] for x in sizes.linears.values())
    adapter = Adapter.load(str(work.adapter))
    adapted = sum(sizes.uses(x) * adapter.rank * (x[-2] + x[-1]) for x in adapter.shapes.values())
    attending = sum(name.endswith("self_attn.o_proj") for name in sizes.linears)
    # A recurrent head reads its state for the key and for the query, and writes it.
    recurrent = [x[0] for name, x in sizes.linears.items() if name.endswith("linear_attn.out_proj")]
    states = 3 * sum(recurrent) * model.text_config.size("linear_key_head_dim")
    counts = []
    for examples in work.batches()[1:]:
        [tree] = pack(examples, "tree", 2**30, paired=work.task == "dpo")
        fixed = tree.tokens.size * frozen + len(tree.nodes) * sizes.vocabulary * sizes.width
        attention = 2 * attending * sizes.heads * sizes.head_dim * int(tree.positions.sum())
        attention += tree.tokens.size * states
        # A frozen matrix has a gradient for its input alone. The others have two.
        steps = 2 * fixed + 3 * (tree.tokens.size * adapted + attention)
        reference = (fixed + attention) * (work.task == "dpo")
        counts.append(2 * (steps + reference))
    return statistics.mean(counts)


def best_rate(engine: str) -> tuple[str, float]:
    """The device, and its operations per second on large square matrices at its best."""
    if engine == "jax":
        import jax

        device = jax.local_devices()[0]
        size, dtype = (2048, "float32") if device.platform == "cpu" else (8192, "bfloat16")
        x = jax.random.normal(jax.random.key(0), (size, size), dtype)
        return device.device_kind, _rate(lambda: (x @ x).block_until_ready(), size)
    import torch

    if torch.cuda.is_available():
        x = torch.randn(8192, 8192, dtype=torch.bfloat16, device="cuda")
        return torch.cuda.get_device_name(), _rate(lambda: (x @ x)[0, 0].item(), len(x))
    from remotetune.recipes.engines.torch.modules.matmul import times

    x = torch.randn(2048, 2048)
    return "cpu", max(_rate(lambda: x @ x, len(x)), _rate(lambda: times(x, x), len(x)))


def _rate(multiply: Callable[[], object], size: int) -> float:
    seconds = []
    for _ in range(15):
        started = time.perf_counter()
        multiply()
        seconds.append(time.perf_counter() - started)
    return 2 * size**3 / min(seconds)
