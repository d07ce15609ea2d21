"""The devices that a run has, or is planned for."""

from dataclasses import dataclass
from typing import Self

from remotetune.accelerators import Accelerator, Kind
from remotetune.recipes.config.tuning_config import EngineName
from remotetune.recipes.models.model_info import Model

# What is left for arrays. CUDA keeps some for itself, and JAX takes three quarters of a GPU.
USABLE = {("gpu", "torch"): 0.92, ("gpu", "jax"): 0.75}
_WITHOUT_BFLOAT16 = ("p4", "p100", "t4", "v100")
_WITH_FAST_FLOAT16 = ("t4", "v100")


@dataclass(frozen=True)
class Hardware:
    hosts: int
    devices_per_host: int

    @property
    def devices(self) -> int:
        return self.hosts * self.devices_per_host

    def __str__(self) -> str:
        each = f" on each of {self.hosts} hosts" * (self.hosts > 1)
        return f"{self.devices_per_host} device(s){each}"


@dataclass(frozen=True)
class DeviceSpec:
    name: str
    kind: Kind
    hardware: Hardware
    # What the model computes in there.
    dtype: str
    # What a run may use of one device, if that is known.
    memory: int | None
    # The catalogue's name for its chips, or the framework's for those that it lacks.
    family: str

    @classmethod
    def of(cls, accelerator: Accelerator, hosts: int, engine: EngineName, model: Model) -> Self:
        kind, family, memory = accelerator.kind, accelerator.family, accelerator.memory_bytes
        has_bfloat16 = kind != "cpu" and family not in _WITHOUT_BFLOAT16
        return cls(
            accelerator.name,
            kind,
            Hardware(hosts, accelerator.devices_per_host),
            dtype_for(model, bfloat16=has_bfloat16, float16=family in _WITH_FAST_FLOAT16),
            memory and int(memory // accelerator.devices_per_chip * USABLE.get((kind, engine), 1)),
            family,
        )

    @property
    def has_bfloat16(self) -> bool:
        return self.kind != "cpu" and self.family not in _WITHOUT_BFLOAT16


def dtype_for(model: Model, *, bfloat16: bool, float16: bool) -> str:
    """What a model computes in, on a device that has matrix units for these types."""
    if model.settings.dtype != "auto":
        return model.settings.dtype
    if bfloat16:
        return "bfloat16"
    return "float16" if float16 and model.family.bears_float16 else "float32"
