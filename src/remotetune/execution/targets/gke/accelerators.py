"""What Kinetic makes of the catalogue's accelerators."""

import functools
import math
from dataclasses import dataclass
from typing import Any

from remotetune import accelerators
from remotetune.accelerators import Accelerator
from remotetune.errors import TargetError
from remotetune.execution.targets.gke.kinetic_imports import kinetic

SPOT = "cloud.google.com/gke-spot"
_TPU_LABEL = "cloud.google.com/gke-tpu-accelerator"


@dataclass(frozen=True)
class Shape:
    accelerator: Accelerator
    # Kinetic counts chips where Google's names count cores, so a slice goes by its topology.
    kinetic_name: str
    # Kinetic builds v6e-8 from two hosts.
    hosts: int
    # A TPU's machine type, or a GPU's type, as a node pool states it.
    hardware: str

    def pod_fields(self, spot: bool) -> dict[str, Any]:
        """Kinetic's node selector, resources and tolerations."""
        fields = dict(kinetic("backend.k8s_utils").parse_accelerator(self.kinetic_name, spot=spot))
        if self.accelerator.family == "v3":  # No node has Kinetic's label, tpu-v3-podslice.
            label = "tpu-v3-slice" if self.hosts > 1 else "tpu-v3-device"
            fields["node_selector"][_TPU_LABEL] = label
        return fields


@functools.cache
def offered() -> list[Shape]:
    """All of the catalogue that Kinetic provides, the newest hardware first."""
    registry = kinetic("core.accelerators")
    shapes = []
    for family in registry.PREFERRED_GPUS:
        spec = registry.GPUS[family]
        for count in spec.counts:
            entry = accelerators.lookup(f"{family}x{count}")
            shapes.append(Shape(entry, f"gpu-{entry.name}", 1, spec.gke_label))
    slices = {(entry.family, entry.topology): entry for entry in accelerators.catalogue()}
    for family in registry.PREFERRED_TPUS:
        for spec in registry.TPUS[family].topologies.values():
            if known := slices.get((accelerators.lookup(family).family, spec.topology)):
                name = f"tpu-{family}-{spec.topology}"
                shapes.append(Shape(known, name, spec.num_nodes, spec.machine_type))
    return shapes


def shape_of(accelerator: Accelerator) -> Shape:
    if accelerator.kind == "cpu":
        return Shape(accelerator, "cpu", 1, "")
    alike = {s.accelerator: s for s in offered() if s.accelerator.kind == accelerator.kind}
    if accelerator in alike:
        return alike[accelerator]
    nearest = sorted(alike, key=lambda other: _distance(accelerator, other))[:3]
    raise TargetError(
        f"The job asks for {accelerator.name}, which Kinetic cannot provide on GKE.\n"
        f"  The nearest that it can: {', '.join(other.name for other in nearest)}"
    )


def _distance(one: Accelerator, other: Accelerator) -> float:
    assert one.memory_bytes and other.memory_bytes
    ratios = (one.chips / other.chips, one.memory_bytes / other.memory_bytes)
    return sum(abs(math.log(ratio)) for ratio in ratios) + 1.2 * (one.family != other.family)
