"""Whether a model that is only to be run fits its devices. Batches shrink to what is left."""

from dataclasses import dataclass, replace
from functools import cached_property

from remotetune.display.text import size
from remotetune.errors import ConfigError
from remotetune.recipes.config.tuning_config import EngineName, TuningConfig
from remotetune.recipes.distributed.hardware import DeviceSpec
from remotetune.recipes.distributed.mesh import Meshes
from remotetune.recipes.engines.dimensions import dimensions_of
from remotetune.recipes.models.model_info import Model
from remotetune.recipes.planning.fit import other_devices, refusal
from remotetune.recipes.planning.memory_estimate import RUNTIME_BYTES


@dataclass(frozen=True)
class InferenceFit:
    engine: EngineName
    model: Model
    config: TuningConfig
    device: DeviceSpec
    # Of the longest prompt with its answer. 0 if nothing is generated.
    tokens: int

    @cached_property
    def parts(self) -> dict[str, int]:
        """The least that one device needs."""
        device, sizes = self.device, dimensions_of(self.model)
        meshes = Meshes(self.engine, self.model, self.config, device.hardware, dimensions_of)
        mesh = meshes.choose(device.dtype, device.memory)
        each = 4 if device.dtype == "float32" else 2
        cache = 2 * sizes.layers * sizes.kv_heads * sizes.head_dim * each / (mesh.tp * mesh.pp)
        return {
            "weights": int(meshes.held_bytes(mesh, device.dtype)),
            "cache": int(self.tokens * cache),
            "runtime": RUNTIME_BYTES[self.engine]
            // device.hardware.devices_per_host
            * (device.kind == "cpu"),
        }

    @property
    def total(self) -> int:
        return sum(self.parts.values())

    def has_room(self, share: float = 1) -> bool:
        try:
            return self.total <= share * (self.device.memory or self.total)
        except ConfigError:  # The mesh that is named cannot be used there.
            return False

    def check(self) -> None:
        parts, memory = self.parts, self.device.memory
        if (
            not memory
            or self.has_room()
            or self.config.force
            or dimensions_of(self.model).source == "guessed"
        ):
            return
        nf4 = replace(self, config=self.config.changed({"model.quantize": "nf4"}))
        remedies = [f"--model.quantize nf4 ({size(nf4.total)})"] if nf4.has_room() else []
        others = (
            replace(self, device=x) for x in other_devices(self.device, self.engine, self.model)
        )
        if larger := next(filter(InferenceFit.has_room, others), None):
            remedies.append(f"--accelerator {larger.device.name} ({size(larger.total)})")
        raise refusal(self.device.name, parts, memory, remedies, ())
