"""One device's share of a model on a mesh, which the estimates of memory and time both go by."""

from collections import Counter
from dataclasses import dataclass
from functools import cached_property

from remotetune.recipes.config.tuning_config import TuningConfig
from remotetune.recipes.data.packing import Shape, padded_length, rounded
from remotetune.recipes.distributed.hardware import DeviceSpec
from remotetune.recipes.distributed.mesh import Meshes, MeshSizes
from remotetune.recipes.models.dimensions import Dimensions
from remotetune.recipes.models.families.base import Family
from remotetune.recipes.planning.run_spec import RunSpec
from remotetune.recipes.tasks import task_class

_FLEX_BLOCK = 128
_FROM_HOPPER = ("h100", "h200", "b200")


@dataclass(frozen=True)
class DeviceShare:
    run: RunSpec
    meshes: Meshes
    device: DeviceSpec
    mesh: MeshSizes
    # How many modules of each shape get an adapter.
    adapted: Counter[tuple[int, ...]]

    @property
    def config(self) -> TuningConfig:
        return self.meshes.config

    @property
    def is_jax(self) -> bool:
        return self.run.engine == "jax"

    @property
    def is_cpu(self) -> bool:
        return self.device.kind == "cpu"

    @property
    def is_quantized(self) -> bool:
        return self.stored_bytes < self.number_bytes

    @cached_property
    def sizes(self) -> Dimensions:
        return self.run.dimensions

    @cached_property
    def family(self) -> Family:
        return self.run.model.family

    @property
    def number_bytes(self) -> int:
        """Of a number that the model computes."""
        return 4 if self.device.dtype == "float32" else 2

    @cached_property
    def stored_bytes(self) -> float:
        """Of the mean frozen weight of the layers."""
        return self.meshes.linear_bytes(self.device.dtype)

    @cached_property
    def parameters(self) -> tuple[float, float]:
        """Those of the layers' linear modules, and the others."""
        return self.meshes.held_parameters(self.mesh)

    @cached_property
    def trained(self) -> float:
        """How many parameters."""
        if not (rank := self.config.lora.rank):
            return sum(self.parameters)
        rank = self.run.parent.rank if self.run.parent else rank
        # JAX splits the experts' adapters as it does the experts. All others are whole.
        split = self.mesh.fsdp * self.mesh.tp if self.is_jax else 1
        sides = (n * sum(x[-2:]) * (x[0] / split if x[2:] else 1) for x, n in self.adapted.items())
        return rank * sum(sides) / self.mesh.pp + len(self.run.labels) * self.sizes.width

    @cached_property
    def heads(self) -> float:
        tp = self.mesh.tp
        return self.sizes.heads / (tp if tp in self.meshes.head_splits else 1)

    @cached_property
    def attention_width(self) -> float:
        """Of the queries, in the mean layer."""
        sizes = self.sizes
        whole = sizes.inputs_of("self_attn.o_proj") or sizes.heads * sizes.head_dim
        return whole * self.heads / sizes.heads

    @cached_property
    def head_columns(self) -> float:
        """The logits of a label. A classifier has next to none."""
        if task_class(self.config.task).is_classifier:
            return 0
        return self.sizes.vocabulary / (self.mesh.tp if self.is_jax else 1)

    @cached_property
    def caps_scores(self) -> bool:
        return bool(self.run.model.text_settings.get("attn_logit_softcapping"))

    @property
    def has_sinks(self) -> bool:
        return bool(self.family.jax and self.family.jax.has_sinks)

    def padded(self, shape: Shape) -> Shape:
        """A microbatch as the engine computes it."""
        if not self.is_jax:
            in_blocks = self.device.kind == "gpu" and self.skips_masked(shape)
            return shape._replace(length=shape.length + -shape.length % _FLEX_BLOCK * in_blocks)
        length = padded_length(shape.length, on_cpu=self.is_cpu)
        return Shape(rounded(shape.rows, 1), length, shape.labels)

    def skips_masked(self, shape: Shape) -> bool:
        """Whether attention goes block by block. Otherwise it computes every score."""
        if shape.rows > 1 or (not self.is_jax and (self.caps_scores or self.has_sinks)):
            return False
        if self.is_cpu:
            return not self.is_jax or self.mesh.devices == 1
        if self.device.kind == "tpu":
            return self.device.dtype == "bfloat16"
        widest = 256 if self.device.family in _FROM_HOPPER else 128  # Of a head, for cuDNN.
        if self.is_jax and self.sizes.head_dim > widest:
            return False
        # A GPU's kernels need a chip that has bfloat16.
        return self.number_bytes == 2 and self.device.has_bfloat16
