"""The peak memory of a run on one device, by part.

benchmarks/planning.py checks it on a CPU, and benchmarks/full_size.py against counts for GPUs.
"""

import math
from dataclasses import dataclass
from functools import cached_property

from remotetune.recipes.data.packing import Shape
from remotetune.recipes.distributed.mesh import OPTIMIZER_BYTES
from remotetune.recipes.engines.base import head_chunk
from remotetune.recipes.planning.device_share import DeviceShare
from remotetune.recipes.tasks import task_class

# Measured on Linux. A CPU's memory also holds the libraries, and JAX's compiler.
RUNTIME_BYTES = {"torch": 600 * 2**20, "jax": 1150 * 2**20}
_TO_COMPILE_RECURRENCE = 650 * 2**20
# Also measured. malloc seldom finds a use for the gaps between the tensors that torch keeps.
_GAPS_ON_CPU = 0.75
# Counted: the float32 tensors of the delta rule, in units of its result in the mean layer.
_RECURRENCE = 32
# For a pair of tokens: the tree's mask and a window's, and the forms that a kernel reads them in.
_JAX_MASK_BYTES = 10


@dataclass(frozen=True)
class MemoryEstimate:
    share: DeviceShare

    def parts(
        self, largest: Shape, *, checkpointing: bool, cached_tokens: int = 0
    ) -> dict[str, int]:
        """`largest` is the microbatch that takes the most."""
        share, shape = self.share, self.share.padded(largest)
        activations = self._jax_activations if share.is_jax else self._torch_activations
        held, logits = activations(shape, checkpointing), self._logits(shape)
        # By the time that the tables' gradients are summed, the passes have let go of the rest.
        beyond = max(
            0, self._summing - self._working_weights - held - logits - self._whole_gradients
        )
        # Sampling has let go of the cache by the time that the passes begin.
        cache = cached_tokens * self._per_cached_token
        parts = {
            "weights": self._weights + self._working_weights,
            "gradients": 4 * share.trained + self._whole_gradients + beyond,
            "optimizer": OPTIMIZER_BYTES[share.config.train.optimizer] * share.trained,
            **({"cache": cache} if cache else {}),
            "activations": max(0, held - cache),
            "logits": logits,
            "runtime": self._runtime,
        }
        return {name: int(count) for name, count in parts.items()}

    @cached_property
    def _weights(self) -> float:
        share, (linears, others) = self.share, self.share.parameters
        frozen = linears * share.stored_bytes + others * share.number_bytes
        copies = 1 + task_class(share.config.task).holds_reference(share.config)
        return 4 * share.trained * copies + frozen * bool(share.config.lora.rank)

    @cached_property
    def _per_cached_token(self) -> float:
        """A step of JAX's makes its new cache beside the old."""
        share, sizes = self.share, self.share.sizes
        whole = 2 * sizes.layers * sizes.kv_heads * sizes.head_dim * share.number_bytes
        return whole * (2 if share.is_jax else share.heads / sizes.heads / share.mesh.pp)

    @cached_property
    def _layer(self) -> float:
        """The mean layer's parameters, as a device computes with them."""
        sizes = self.share.sizes
        return sum(n * math.prod(x) for _, x, n in sizes.kinds) / sizes.layers / self.share.mesh.tp

    @property
    def _table(self) -> int:
        return self.share.sizes.vocabulary * self.share.sizes.width

    @property
    def _tables(self) -> int:
        return self.share.sizes.tables * self._table + self.share.sizes.table_parameters

    @cached_property
    def _working_weights(self) -> float:
        """Those that are gathered, dequantized or narrowed, to compute with."""
        share, sizes, each = self.share, self.share.sizes, self.share.number_bytes
        is_split, found = share.mesh.fsdp > 1, 0.0
        if share.config.model.quantize != "none" or share.is_quantized:
            matrix = max(math.prod(shape) for _, shape, _ in sizes.kinds)
            found += each * (self._layer if share.is_jax or share.is_cpu else matrix)
        if is_split and share.is_jax:  # The next layer arrives while this one computes.
            found += 2 * self._layer * share.stored_bytes
            found += each * (self._table + sizes.table_parameters) / share.mesh.tp
        elif is_split:  # torch copies it out of what arrives, and gathers all else at the start.
            found += 3 * self._layer * share.stored_bytes
            found += each * (self._tables + sizes.tower_parameters)
        is_gathered_narrow = is_split and not share.is_jax and not share.config.lora.rank
        return found + each * share.trained * (each < 4 and not is_gathered_narrow)

    @cached_property
    def _whole_gradients(self) -> float:
        """Those of a microbatch, before they are added to the step's."""
        share = self.share
        if share.is_jax:
            return 4 * share.trained
        if share.config.lora.rank:
            return 0
        # A chunk's for the head and its copy, or a layer's on their way to the other ranks.
        each = share.number_bytes + 4
        return each * (self._table + self._layer * (share.mesh.fsdp > 1))

    @property
    def _summing(self) -> float:
        """torch's FSDP has the tables' whole gradients, and copies them to send in float32."""
        share = self.share
        is_so = not share.is_jax and share.mesh.fsdp > 1 and not share.config.lora.rank
        return is_so * self._tables * (share.number_bytes + 4 + 4 / share.mesh.fsdp)

    def _torch_activations(self, shape: Shape, checkpointing: bool) -> float:
        share, sizes = self.share, self.share.sizes
        layer = self._torch_norms + self._torch_attention(shape) + self._torch_mlp
        kept = sizes.layers * layer
        gaps = _GAPS_ON_CPU * (kept + self._passing) * share.is_cpu
        if checkpointing:
            # Trained embeddings give float32, and the layers add to that.
            between = share.number_bytes if share.config.lora.rank else 4
            kept = sizes.layers * sizes.width * between + layer
        # What passes between an adapter's two matrices stays, also with checkpointing.
        dense = sum(count for x, count in share.adapted.items() if len(x) == 2)
        kept += dense * share.config.lora.rank * share.number_bytes
        is_unbuilt = not share.is_cpu and share.skips_masked(shape) and share.family.fused_prefix
        mask = 0 if is_unbuilt else shape.length * (2 + share.number_bytes)
        return shape.tokens * (kept + gaps + layer + self._passing + mask)

    # The next three are what the mean layer keeps of a token on torch.

    @cached_property
    def _torch_norms(self) -> float:
        """A norm keeps its output. As they come, they keep their input too, in float32."""
        share, sizes, family = self.share, self.share.sizes, self.share.family
        of_input = 0 if self._is_fused else 4
        # Gemma 4 keeps more for its experts, and for each layer's own input.
        count = family.layer_norms + 4 * bool(sizes.inputs_of("router.proj"))
        count += 2 * bool(sizes.inputs_of("per_layer_projection"))
        by_head = share.attention_width * (1 + sizes.kv_heads / sizes.heads)
        by_head *= bool(family.jax and family.jax.has_qk_norm)
        if share.config.lora.rank:
            return (count * sizes.width + by_head) * (share.number_bytes + of_input)
        # A trained weight needs what it scales, and autocast narrows the output for each product.
        narrowed = 3 * sizes.width * share.number_bytes * (share.number_bytes < 4)
        return (count * sizes.width + by_head) * (share.number_bytes + of_input + 4) + narrowed

    def _torch_attention(self, shape: Shape) -> float:
        share, sizes, each = self.share, self.share.sizes, self.share.number_bytes
        # Queries, keys, values and the result. Plain attention repeats them for a group's heads.
        is_lean = shape.rows == 1 if share.is_cpu else share.skips_masked(shape)
        copies = 2 + 2 * sizes.kv_heads / sizes.heads if is_lean else 5
        kept = each * (copies * share.attention_width + 4 * self._recurrent)
        # No fused kernel has a cap or sinks, so the scores are kept.
        if share.caps_scores:
            kept += share.heads * shape.length * (4 + 3 * each)
        elif share.has_sinks:
            kept += share.heads * shape.length * each * (1 + 3 / sizes.layers)
        return kept

    @cached_property
    def _torch_mlp(self) -> float:
        share, sizes, config = self.share, self.share.sizes, self.share.config
        experts = sizes.inputs_of("experts.down_proj")
        dense = (sizes.inputs_of("down_proj") or share.run.model.text_config.mlp_width) - experts
        kept = (
            (2 if self._is_fused and config.model.quantize != "int8" else 4) * dense / share.mesh.tp
        )
        if config.lora.rank:
            return share.number_bytes * (kept + 2 * experts)
        inputs = sizes.inputs_of("experts.gate_up_proj")
        return share.number_bytes * (kept + 4 * experts + 2 * inputs)

    @property
    def _is_fused(self) -> bool:
        share = self.share
        return bool(share.family.fused_prefix and share.config.lora.rank and share.mesh.tp == 1)

    @cached_property
    def _recurrent(self) -> float:
        return self.share.sizes.inputs_of("linear_attn.out_proj")

    @cached_property
    def _passing(self) -> float:
        """What a token takes only while its recurrence or its experts are differentiated."""
        experts = self.share.sizes.inputs_of("experts.gate_up_proj", "experts.down_proj")
        return max(4 * _RECURRENCE * self._recurrent, 4 * self.share.number_bytes * experts)

    def _jax_activations(self, shape: Shape, checkpointing: bool) -> float:
        share, sizes, outputs = self.share, self.share.sizes, self._jax_outputs
        kept = float(share.number_bytes * sizes.layers * sizes.width)
        attended = share.number_bytes * sizes.layers * share.attention_width
        kept += (outputs + attended) * (not checkpointing)
        # The layer that is being differentiated, with every score of an attention that is whole.
        scores = 3 * 4 * share.heads * shape.length * (not share.skips_masked(shape))
        masks = _JAX_MASK_BYTES * shape.length * (not share.is_cpu)
        return shape.tokens * (kept + 4 * outputs / sizes.layers + scores + masks + self._passing)

    @cached_property
    def _jax_outputs(self) -> float:
        """What all the layers keep of a token's products."""
        share, sizes = self.share, self.share.sizes

        def own(name: str) -> float:
            """`tp` sums the last product of a block, so each device has that whole."""
            if name.endswith("down_proj") and share.family.layer_norms == 2:
                return 0  # No gradient needs it, unless a norm follows.
            if name.endswith(("o_proj", "out_proj", "down_proj")):
                return 1
            return share.heads / sizes.heads if "attn" in name else 1 / share.mesh.tp

        dense = sum(n * x[1] * own(name) for name, x, n in sizes.kinds if len(x) == 2)
        # Of experts, the gate's input for each that is chosen, and the sum of their results.
        experts = sizes.inputs_of("experts.down_proj")
        routed = sizes.layers * (2 * experts + bool(experts) * sizes.width)
        return share.number_bytes * (dense + routed)

    def _logits(self, shape: Shape) -> float:
        """A chunk of them, their softmax and their gradient, in float32."""
        share, chunk = self.share, head_chunk(on_cpu=self.share.is_cpu)
        if share.is_jax or share.is_cpu or not share.config.lora.rank:
            return (
                3 * 4 * (chunk if share.is_jax else min(chunk, shape.labels)) * share.head_columns
            )
        # A GPU's kernel makes the gradient from the logits as they are. A cap keeps two more.
        copies = 4 if share.run.model.text_settings.get("final_logit_softcapping") else 2
        # Each token may have its state and its gradient, in chunks and joined.
        vectors = 4 * shape.tokens * share.sizes.width * bool(share.head_columns)
        return share.number_bytes * (
            copies * min(chunk, shape.labels) * share.head_columns + vectors
        )

    @cached_property
    def _runtime(self) -> float:
        share = self.share
        if not share.is_cpu:
            return 0
        sharers = share.device.hardware.devices_per_host if share.is_jax else 1
        # An adapter is held as it began, and once more while it is saved.
        copies = 2 * 4 * share.trained * bool(share.config.lora.rank)
        compiling = _TO_COMPILE_RECURRENCE * (share.is_jax and bool(self._recurrent))
        return (RUNTIME_BYTES[share.run.engine] + compiling) / sharers + copies
