"""Which meshes a run can use on some devices, and which of them it takes. Imports no framework."""

import functools
import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from remotetune.errors import ConfigError
from remotetune.recipes.config.sections import MeshConfig
from remotetune.recipes.config.tuning_config import EngineName, TuningConfig
from remotetune.recipes.distributed.hardware import Hardware
from remotetune.recipes.models import stored_quantization
from remotetune.recipes.models.dimensions import Dimensions
from remotetune.recipes.models.families import known_families
from remotetune.recipes.models.model_info import Model
from remotetune.recipes.models.quantization import QUANTIZED_BYTES

# Those of the building blocks, and of JAX.
AXES = ("dp", "fsdp", "tp")

# The rest of a device is for activations.
_SHARE_FOR_WEIGHTS = 1 / 3
# For each parameter. Adafactor's are for each row and column, which is next to nothing.
OPTIMIZER_BYTES = {
    **dict.fromkeys(("adamw", "paged_adamw"), 8),
    **dict.fromkeys(("adamw_8bit", "paged_adamw_8bit"), 2),
    **dict.fromkeys(("adafactor", "sgd"), 0),
}
_MAX_SUGGESTED = 6
# The others keep state that spans a weight's rows or blocks.
_ELEMENTWISE_OPTIMIZERS = ("adamw", "paged_adamw", "sgd")


class MeshSizes(NamedTuple):
    dp: int = 1
    fsdp: int = 1
    tp: int = 1
    pp: int = 1

    @property
    def dp_size(self) -> int:
        """How many groups of devices take rows of their own."""
        return self.dp * self.fsdp

    @property
    def devices(self) -> int:
        return math.prod(self)

    @property
    def splits_weights(self) -> bool:
        return self.devices > self.dp

    def __str__(self) -> str:
        return f"dp={self.dp}, fsdp={self.fsdp}, tp={self.tp}" + f", pp={self.pp}" * (self.pp > 1)


def fit(mesh: MeshConfig, hardware: Hardware) -> list[MeshSizes]:
    """Those with the sizes that are named, least split first. dp and fsdp take what is left."""
    named = MeshSizes(*(size or 1 for _, size in mesh))
    rest, uneven = divmod(hardware.devices, named.devices)
    is_complete = mesh.dp and mesh.fsdp
    if uneven or (is_complete and named.devices % hardware.hosts):
        asked = ", ".join(f"{axis}={size}" for axis, size in mesh if size)
        rule = " and is a multiple of the hosts" * (hardware.hosts > 1)
        raise ConfigError(
            f"The mesh {asked} does not fit {hardware}.\n"
            f"  Choose sizes whose product divides the devices{rule}, or leave mesh out. "
            "A job with target='simulate' has an accelerator's devices on this machine."
        )
    if is_complete:
        return [named]
    shares = [1] if mesh.fsdp else [rest] if mesh.dp else _divisors(rest)
    return [named._replace(dp=named.dp * rest // n, fsdp=named.fsdp * n) for n in shares]


@dataclass(frozen=True)
class Meshes:
    """Goes by config.json and the settings alone, so it can refuse before a job is sent."""

    engine: EngineName
    model: Model
    config: TuningConfig
    hardware: Hardware
    # May have to build the model, so it is not called unless sizes matter.
    dimensions_of: Callable[[Model], Dimensions]

    def possible(self) -> list[MeshSizes]:
        if not any(size for _, size in self.config.mesh):
            return list(self._workable())
        fitting = fit(self.config.mesh, self.hardware)
        if found := [sizes for sizes in fitting if not self._problem(sizes)]:
            return found
        workable = sorted(self._workable(), key=lambda sizes: sizes[::-1])
        listed = "; ".join(map(_brief, workable[:_MAX_SUGGESTED]))
        raise ConfigError(
            f"The mesh {fitting[0]} cannot be used: {self._problem(fitting[0])}.\n"
            f"  Leave mesh out, or use one that works on {self.hardware}: {listed}"
        )

    def choose(self, dtype: str, memory: int | None) -> MeshSizes:
        """With no rows to count a step by: the least split that fits, or else the nearest."""
        possible = self.possible()
        if len(possible) == 1:
            return possible[0]
        room = memory * _SHARE_FOR_WEIGHTS if memory else math.inf

        def cost(sizes: MeshSizes) -> tuple[float, ...]:
            without_rows = max(0, sizes.dp_size - self.config.train.batch_size)
            held = max(room, self.held_bytes(sizes, dtype))
            return held, sizes.pp, without_rows, sizes.tp, sizes.fsdp

        return min(possible, key=cost)

    @functools.cached_property
    def head_splits(self) -> set[int]:
        """The sizes of `tp` that split attention too."""
        counts = _head_counts(self.model)
        return {tp for tp in _divisors(self.hardware.devices) if not any(n % tp for n in counts)}

    def held_parameters(self, sizes: MeshSizes) -> tuple[float, float]:
        """On one device: those of the layers' linear modules, and the others."""
        dims, is_jax = self.dimensions_of(self.model), self.engine == "jax"
        heads = sizes.tp if sizes.tp in self.head_splits else 1

        def share(shape: tuple[int, ...], tp: int) -> float:
            # torch pads what does not divide, and JAX leaves it whole.
            is_split = not is_jax or not all(size % sizes.fsdp for size in shape)
            return math.prod(shape) / tp / (sizes.fsdp if is_split else 1)

        linears = sum(
            count * share(matrix, heads if "attn" in name else sizes.tp) / sizes.pp
            for name, matrix, count in dims.kinds
        )
        columns = dims.tables * dims.width + dims.table_parameters // (dims.vocabulary or 1)
        tables = share((dims.vocabulary, columns), sizes.tp if is_jax else 1)
        if is_jax:  # It loads the language model alone.
            return linears, tables + dims.other_parameters
        return linears, tables + (dims.other_parameters + dims.tower_parameters) / sizes.fsdp

    def held_bytes(self, sizes: MeshSizes, dtype: str) -> float:
        """With the gradients and optimizer state, if every weight is trained."""
        linears, others = self.held_parameters(sizes)
        if not self.config.lora.rank:
            return (linears + others) * (8 + OPTIMIZER_BYTES[self.config.train.optimizer])
        return linears * self.linear_bytes(dtype) + others * (4 if dtype == "float32" else 2)

    def linear_bytes(self, dtype: str) -> float:
        """Of the mean frozen weight of the layers' linear modules and experts."""
        plain = 4 if dtype == "float32" else 2
        each = QUANTIZED_BYTES.get(self.config.model.quantize, plain)
        of_expert = each if self.model.quantizes_experts else plain
        if stored_quantization.stays_quantized(stored := self.model.config):
            size = functools.partial(stored_quantization.bytes_per_weight, stored, plain=plain)
            each, of_expert = size(is_expert=False), min(of_expert, size(is_expert=True))
        return each + self.dimensions_of(self.model).share_of_experts * (of_expert - each)

    def _workable(self) -> Iterator[MeshSizes]:
        """Those that use every device. tp stays within a host, whose links are the fast ones."""
        devices, per_host = self.hardware.devices, self.hardware.devices_per_host
        across = [n for n in _divisors(per_host) if n in self.head_splits]
        for fsdp, tp, pp in itertools.product(_divisors(devices), across, _divisors(devices)):
            dp, uneven = divmod(devices, fsdp * tp * pp)
            if not uneven and not self._problem(sizes := MeshSizes(dp, fsdp, tp, pp)):
                yield sizes

    def _problem(self, sizes: MeshSizes) -> str | None:
        width = self.model.size("intermediate_size")
        if self.engine == "torch" and (problem := self._torch_problem(sizes)):
            return problem
        if self.engine == "jax" and sizes.pp > 1:
            return "pipeline stages need engine='torch'"
        if width and width % sizes.tp:
            return f"tp does not divide the width of this model's MLP, {width}"
        return None

    def _torch_problem(self, sizes: MeshSizes) -> str | None:
        quantize, optimizer = self.config.model.quantize, self.config.train.optimizer
        layers = self.model.size("num_hidden_layers")
        splits_trained = sizes.tp > 1 or (sizes.fsdp > 1 and not self.config.lora.rank)
        if sizes.tp * sizes.pp > 1 and not self.model.family.supports_tp_pp:
            names = (name for name, family in known_families().items() if family.supports_tp_pp)
            return f"tp and pp take {', '.join(names)}, and not {self.model.type}"
        if layers and sizes.pp > layers:
            return f"the model has only {layers} layers for its stages"
        if quantize != "none" and sizes.tp > 1:
            return f"torch's tensor parallelism cannot split {quantize} weights"
        if quantize == "int8" and sizes.fsdp > 1:
            return "FSDP cannot split int8 weights, though it can split nf4"
        if splits_trained and optimizer not in _ELEMENTWISE_OPTIMIZERS:
            return f"on torch, {optimizer} cannot train weights that are split, though adamw can"
        return None


def splits_heads(model: Model, tp: int) -> bool:
    """Otherwise attention is whole on each of the `tp` devices, which split only the MLP."""
    return not any(count % tp for count in _head_counts(model))


def _head_counts(model: Model) -> set[int]:
    config, support = model.text_config, model.family.jax
    layers = (support.layer_config(config, n) if support else config for n in range(config.layers))
    keys = ("num_attention_heads", "num_key_value_heads")
    return {layer.size(key) for layer in layers for key in keys}


def _brief(sizes: MeshSizes) -> str:
    named = (f"{axis}={size}" for axis, size in sizes._asdict().items() if size > 1)
    return ", ".join(named) or "dp=1"


def _divisors(number: int) -> list[int]:
    return [n for n in range(1, number + 1) if number % n == 0]
