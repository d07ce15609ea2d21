"""The peak memory of a run on one device, by part. benchmarks/planning.py checks it."""

import math
from dataclasses import dataclass
from functools import cached_property

from remotetune.recipes.data.packing import Shape, padded_length, rounded
from remotetune.recipes.distributed.hardware import DeviceSpec
from remotetune.recipes.distributed.mesh import OPTIMIZER_BYTES, Meshes, MeshSizes, splits_heads
from remotetune.recipes.engines.base import head_chunk
from remotetune.recipes.models.dimensions import Dimensions
from remotetune.recipes.models.lora_targets import Shapes
from remotetune.recipes.planning.run_spec import RunSpec
from remotetune.recipes.tasks import task_class

# Measured on Linux. A CPU's memory also holds the libraries, and JAX's compiler.
_RUNTIME = {"torch": 600 * 2**20, "jax": 1150 * 2**20}
_TO_COMPILE_RECURRENCE = 650 * 2**20
# Also measured. malloc seldom finds a use for the gaps between the tensors that torch keeps.
_GAPS_ON_CPU = 0.75
# Counted: the float32 tensors of the delta rule, in units of its result in the mean layer.
_RECURRENCE = 32


@dataclass(frozen=True)
class MemoryEstimate:
    run: RunSpec
    meshes: Meshes
    device: DeviceSpec
    mesh: MeshSizes
    # The microbatch that takes the most.
    largest: Shape

    def parts(self) -> dict[str, int]:
        config, trained = self.meshes.config, self._trained
        weights = 4 * trained
        if config.lora.rank:
            weights += self.meshes.held_bytes(self.mesh, self.device.dtype)
        parts = {
            "weights": weights + self._working_weights,
            # JAX makes a microbatch's gradient whole before it adds that to the step's.
            "gradients": 4 * trained * (2 if self._is_jax else 1),
            "optimizer": OPTIMIZER_BYTES[config.train.optimizer] * trained,
            "activations": self._jax_activations if self._is_jax else self._torch_activations,
            "logits": self._logits,
            "runtime": self._runtime,
        }
        return {name: int(count) for name, count in parts.items()}

    @property
    def _is_jax(self) -> bool:
        return self.run.engine == "jax"

    @property
    def _sizes(self) -> Dimensions:
        return self.run.dimensions

    @property
    def _bytes(self) -> int:
        """Of a number that the model computes."""
        return 4 if self.device.dtype == "float32" else 2

    @cached_property
    def _microbatch(self) -> Shape:
        rows, length, labels = self.largest
        padded = padded_length(length, on_cpu=self.device.kind == "cpu")
        return Shape(rounded(rows, 1), padded, labels) if self._is_jax else self.largest

    @cached_property
    def _adapted(self) -> Shapes:
        return self.run.adapted(self.meshes.config)

    @property
    def _trained(self) -> float:
        """The parameters on one device."""
        if not (rank := self.meshes.config.lora.rank):
            return sum(self.meshes.held_parameters(self.mesh))
        rank = self.run.parent.rank if self.run.parent else rank
        # JAX splits the experts' adapters as it does the experts. All others are whole.
        split = self.mesh.fsdp * self.mesh.tp if self._is_jax else 1
        sides = (sum(x[-2:]) * (x[0] / split if x[2:] else 1) for x in self._adapted.values())
        matrices = rank * sum(sides) / self.mesh.pp
        return matrices + len(self.run.labels) * self._sizes.width

    @property
    def _working_weights(self) -> float:
        """Those that are gathered, dequantized or narrowed, to compute with."""
        config, sizes = self.meshes.config, self._sizes
        layer = sum(map(math.prod, sizes.linears.values())) / sizes.layers
        table = sizes.vocabulary * sizes.width
        table += sizes.table_parameters
        copies = layer * (config.model.quantize != "none")
        if self.mesh.fsdp > 1:  # The next layer arrives while this one computes.
            copies += 2 * layer / self.mesh.tp + table
        if not config.lora.rank and self._bytes < 4:
            copies += sum(self.meshes.held_parameters(self.mesh))
        return copies * self._bytes + self._widened

    @property
    def _widened(self) -> float:
        """On a CPU, XLA copies all layers' nf4 to whole bytes and their bfloat16 to float32."""
        if not self._is_jax or self.device.kind != "cpu":
            return 0
        each = {"nf4": 1, "none": 4 * (self._bytes < 4)}.get(self.meshes.config.model.quantize, 0)
        return each * self.meshes.held_parameters(self.mesh)[0]

    @property
    def _heads(self) -> float:
        """On one device."""
        tp = self.mesh.tp
        return self._sizes.heads / (tp if splits_heads(self.run.model, tp) else 1)

    @property
    def _attention_width(self) -> float:
        """Of the queries on one device, in the mean layer."""
        sizes = self._sizes
        whole = sizes.inputs_of("self_attn.o_proj") or sizes.heads * sizes.head_dim
        return whole * self._heads / sizes.heads

    @property
    def _torch_activations(self) -> float:
        sizes, (rows, length, _) = self._sizes, self._microbatch
        layer = self._torch_norms + self._torch_attention + self._torch_mlp
        kept = sizes.layers * layer
        gaps = _GAPS_ON_CPU * (kept + self._passing) * (self.device.kind == "cpu")
        if self.meshes.config.train.gradient_checkpointing:
            kept = sizes.layers * sizes.width * self._bytes + layer
        mask = length * (2 + self._bytes)
        return rows * length * (kept + gaps + layer + self._passing + mask)

    # The next three are what the mean layer keeps of a token on torch.

    @property
    def _torch_norms(self) -> float:
        """A norm keeps its output. As they come, they keep their input too, in float32."""
        of_input = 4 if not self._is_fused else 0 if self.device.kind == "cpu" else self._bytes
        sizes, family = self._sizes, self.run.model.family
        # Gemma 4 keeps more for its experts, and for each layer's own input.
        count = family.layer_norms + 4 * bool(sizes.inputs_of("router.proj"))
        count += 2 * bool(sizes.inputs_of("per_layer_projection"))
        by_head = self._attention_width * (1 + sizes.kv_heads / sizes.heads)
        by_head *= bool(family.jax and family.jax.has_qk_norm)
        return (count * sizes.width + by_head) * (self._bytes + of_input)

    @property
    def _torch_attention(self) -> float:
        sizes, model, (rows, length, _) = self._sizes, self.run.model, self._microbatch
        recurrent = sizes.inputs_of("linear_attn.out_proj")
        # Queries, keys, values and the result. Only a CPU is sure to repeat none of them.
        is_lean = self.device.kind == "cpu" and rows == 1
        copies = 2 + 2 * sizes.kv_heads / sizes.heads if is_lean else 5
        kept = self._bytes * (copies * self._attention_width + 4 * recurrent)
        # No fused kernel has a cap or sinks, so the scores are kept.
        if model.text_settings.get("attn_logit_softcapping"):
            kept += self._heads * length * (4 + 3 * self._bytes)
        elif model.family.jax and model.family.jax.has_sinks:
            kept += self._heads * length * self._bytes * (1 + 3 / sizes.layers)
        return kept

    @property
    def _torch_mlp(self) -> float:
        sizes, config = self._sizes, self.meshes.config
        experts = sizes.inputs_of("experts.down_proj")
        dense = (sizes.inputs_of("down_proj") or self.run.model.text_config.mlp_width) - experts
        is_plain = config.model.quantize == "none" and not config.lora.dropout
        kept = (2 if self._is_fused and is_plain else 4) * dense / self.mesh.tp
        if config.lora.rank:
            return self._bytes * (kept + 2 * experts)
        return self._bytes * (kept + 4 * experts + 2 * sizes.inputs_of("experts.gate_up_proj"))

    @property
    def _is_fused(self) -> bool:
        family, rank = self.run.model.family, self.meshes.config.lora.rank
        return bool(family.fused_prefix and rank and self.mesh.tp == 1)

    @property
    def _passing(self) -> float:
        """What a token takes only while its recurrence or its experts are differentiated."""
        sizes = self._sizes
        experts = sizes.inputs_of("experts.gate_up_proj", "experts.down_proj")
        return max(
            4 * _RECURRENCE * sizes.inputs_of("linear_attn.out_proj"), 4 * self._bytes * experts
        )

    @property
    def _jax_activations(self) -> float:
        sizes, (rows, length, _) = self._sizes, self._microbatch
        dense = (x for x in (*sizes.linears.values(), *self._adapted.values()) if len(x) == 2)
        # Of experts, the gate's input for each that is chosen, and the sum of their results.
        experts = sizes.inputs_of("experts.down_proj")
        outputs = sum(x[1] for x in dense) / self.mesh.tp
        outputs = self._bytes * (
            outputs + sizes.layers * (2 * experts + bool(experts) * sizes.width)
        )
        kept = float(self._bytes * sizes.layers * sizes.width)
        attended = self._bytes * sizes.layers * self._attention_width
        kept += (outputs + attended) * (not self.meshes.config.train.gradient_checkpointing)
        # The layer that is being differentiated, with every score of an attention that is whole.
        in_tiles = self.device.kind == "cpu" and self.mesh.devices == 1 and rows == 1
        layer = 4 * outputs / sizes.layers + 3 * 4 * self._heads * length * (not in_tiles)
        return rows * length * (kept + layer + self._passing)

    @property
    def _logits(self) -> float:
        """A chunk of them, their softmax and their gradient, in float32."""
        if task_class(self.meshes.config.task).is_classifier:
            return 0
        chunk = head_chunk(on_cpu=self.device.kind == "cpu")
        rows = chunk if self._is_jax else min(chunk, self._microbatch.labels)
        return 3 * 4 * rows * self._sizes.vocabulary / (self.mesh.tp if self._is_jax else 1)

    @property
    def _runtime(self) -> float:
        if self.device.kind != "cpu":
            return 0
        sharers = self.device.hardware.devices_per_host if self._is_jax else 1
        # An adapter is held as it began, and once more while it is saved.
        copies = 2 * 4 * self._trained * bool(self.meshes.config.lora.rank)
        is_hybrid = self._is_jax and bool(self._sizes.inputs_of("linear_attn.out_proj"))
        return (_RUNTIME[self.run.engine] + _TO_COMPILE_RECURRENCE * is_hybrid) / sharers + copies
