"""What JAX's devices can do, and what they hold."""

import collections
from typing import Any

import jax
import psutil

from remotetune.accelerators import Kind
from remotetune.recipes.distributed.chip_speeds import family_named
from remotetune.recipes.distributed.hardware import DeviceSpec, Hardware, dtype_for
from remotetune.recipes.distributed.process_group import ProcessGroup
from remotetune.recipes.engines import base
from remotetune.recipes.models.model_info import Model


def choose_dtype(model: Model) -> str:
    device = jax.local_devices()[0]
    # NVIDIA's chips have tensor cores from compute capability 7, and bfloat16 from 8.
    capability = str(getattr(device, "compute_capability", "8")).partition(".")[0]
    major = 0 if device.platform == "cpu" else int(capability) if capability.isdigit() else 8
    return dtype_for(model, bfloat16=major >= 8, float16=major >= 7)


def memory() -> list[base.DeviceMemory]:
    held: collections.Counter[Any] = collections.Counter()
    if jax.default_backend() == "cpu":  # It keeps no figures, so its arrays are counted.
        buffers = {
            (shard.device, shard.data.unsafe_buffer_pointer()): shard.data.nbytes
            for array in jax.live_arrays()
            if not jax.dtypes.issubdtype(array.dtype, jax.dtypes.extended)
            for shard in array.addressable_shards
        }
        for (device, _), count in buffers.items():
            held[device] += count
    usage = []
    for device in jax.local_devices():
        figures = device.memory_stats() or {"bytes_limit": psutil.virtual_memory().total}
        used = figures.get("bytes_in_use", held[device])
        peak = figures.get("peak_bytes_in_use") or base.process_peak_bytes()
        name = f"{device.platform}:{device.id}"
        usage.append(base.DeviceMemory(name, used, peak, figures.get("bytes_limit")))
    return usage


def device_spec(model: Model, process_group: ProcessGroup) -> DeviceSpec:
    local, limit = jax.local_devices(), memory()[0].limit_bytes
    kind: Kind = local[0].platform if local[0].platform in ("cpu", "tpu") else "gpu"
    return DeviceSpec(
        "this machine" if kind == "cpu" else local[0].device_kind,
        kind,
        Hardware(process_group.size, len(local)),
        choose_dtype(model),
        # Devices that simulate chips on a CPU share the host's memory.
        process_group.broadcast(limit and limit // (len(local) if kind == "cpu" else 1)),
        family_named(local[0].device_kind),
    )
