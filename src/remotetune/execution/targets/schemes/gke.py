"""The `gke://` target: Kinetic's workloads, on a cluster that `kinetic up` has made."""

from importlib.util import find_spec

from remotetune.errors import missing_extra

if not (find_spec("kinetic") and find_spec("kubernetes")):
    raise missing_extra("gke", "Kinetic, which a gke:// target or KINETIC_PROJECT asks for,")

from remotetune.execution.targets.gke.target import GkeTarget

make = GkeTarget
