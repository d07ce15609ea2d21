"""The devices that a run has, or is planned for."""

from dataclasses import dataclass
from typing import Self

from remotetune.accelerators import Accelerator, Kind
from remotetune.recipes.config.tuning_config import EngineName, TuningConfig

# What is left for arrays. CUDA keeps some for itself, and JAX takes three quarters of a GPU.
USABLE = {("gpu", "torch"): 0.92, ("gpu", "jax"): 0.75}
_WITHOUT_BFLOAT16 = ("p4", "p100", "t4", "v100")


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

    @classmethod
    def of(
        cls, accelerator: Accelerator, hosts: int, engine: EngineName, config: TuningConfig
    ) -> Self:
        kind, memory = accelerator.kind, accelerator.memory_bytes
        is_wide = kind == "cpu" or accelerator.family in _WITHOUT_BFLOAT16
        by_default = "float32" if is_wide else "bfloat16"
        return cls(
            accelerator.name,
            kind,
            Hardware(hosts, accelerator.devices_per_host),
            by_default if config.model.dtype == "auto" else config.model.dtype,
            memory and int(memory // accelerator.devices_per_chip * USABLE.get((kind, engine), 1)),
        )
