"""Finds the device to run on, by name or by what is there, and says what it can do."""

import contextlib
import importlib
import math
import os
from collections.abc import Callable
from typing import Any

import numpy as np
import psutil
import torch
from accelerate import utils as accelerate

from remotetune.accelerators import Kind
from remotetune.env_vars import SIMULATED_DEVICES, local_rank_and_size
from remotetune.errors import ConfigError
from remotetune.recipes.config.tuning_config import TuningConfig
from remotetune.recipes.distributed.chip_speeds import family_named
from remotetune.recipes.distributed.hardware import USABLE, DeviceSpec, Hardware, dtype_for
from remotetune.recipes.distributed.process_group import ProcessGroup
from remotetune.recipes.engines import base
from remotetune.recipes.messages.error_text import first_line
from remotetune.recipes.models.model_info import Model
from remotetune.recipes.models.tensors import Tensor


def find(name: str) -> torch.device:
    """Each process of a launch takes the device of its local rank."""
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    kind = name.partition(":")[0]
    with contextlib.suppress(ImportError):  # Such a plug-in teaches torch the name.
        importlib.import_module(f"torch_{kind}")
    # accelerate loads the plug-ins of the devices that it knows.
    is_available = getattr(accelerate, f"is_{kind}_available", lambda: True)
    try:
        if not is_available():
            raise RuntimeError("accelerate finds none")
        device = torch.device(name)
        if kind not in ("cpu", "mps") and device.index is None:
            device = torch.device(kind, _own_index(kind))
        accelerate.send_to_device(torch.zeros(1), device).item()
    except Exception as error:  # Each back end has errors of its own.
        raise ConfigError(
            f"torch cannot use the device {name!r} here: {first_line(error)}\n"
            "  Install that device's build of torch or its plug-in, or leave device out."
        ) from None
    if device.index is not None and hasattr(torch.get_device_module(device), "set_device"):
        torch.get_device_module(device).set_device(device)
    return device


def count(name: str) -> int:
    """How many devices the name covers on this host."""
    if name in ("auto", "cuda") and torch.cuda.is_available():
        return int(torch.cuda.device_count())
    return int(os.environ.get(SIMULATED_DEVICES, "1")) if name in ("auto", "cpu") else 1


def describe(device: torch.device) -> base.Device:
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else device.type
    return base.Device(name, device.type == "cpu", count(device.type))


def device_spec(model: Model, config: TuningConfig, process_group: ProcessGroup) -> DeviceSpec:
    device = find(config.device)
    # A launcher may start other numbers of processes on other hosts.
    on_host = math.gcd(process_group.broadcast(local_rank_and_size()[1]), process_group.size)
    kind: Kind = "cpu" if device.type == "cpu" else "gpu"
    limit = memory(device).limit_bytes
    # Processes on a CPU share the host's memory.
    room = limit and int(limit / on_host if kind == "cpu" else limit * USABLE["gpu", "torch"])
    return DeviceSpec(
        "this machine" if kind == "cpu" else describe(device).name,
        kind,
        Hardware(process_group.size // on_host, on_host),
        choose_dtype(model, device),
        process_group.broadcast(room),
        process_group.broadcast(family_named(describe(device).name)),
    )


def choose_dtype(model: Model, device: torch.device) -> str:
    is_cuda = device.type == "cuda"
    bfloat16 = is_cuda and torch.cuda.is_bf16_supported(including_emulation=False)
    # NVIDIA's chips have tensor cores from compute capability 7.
    float16 = is_cuda and torch.cuda.get_device_capability(device) >= (7, 0)
    return dtype_for(model, bfloat16=bfloat16, float16=float16)


def memory(device: torch.device) -> base.DeviceMemory:
    backend = torch.get_device_module(device)
    if not hasattr(backend, "max_memory_allocated"):
        used = psutil.Process().memory_info().rss
        peak = max(used, base.process_peak_bytes())
        return base.DeviceMemory(str(device), used, peak, psutil.virtual_memory().total)
    is_cuda = device.type == "cuda"
    return base.DeviceMemory(
        str(device),
        int(backend.memory_allocated(device)),
        int(backend.max_memory_allocated(device)),
        torch.cuda.get_device_properties(device).total_memory if is_cuda else None,
    )


def send(array: Any, device: torch.device) -> torch.Tensor:
    """Whole numbers arrive as int64. From pinned memory, the host need not wait for the GPU."""
    tensor = torch.from_numpy(array.astype(np.float32 if array.dtype.kind == "f" else np.int64))
    is_cuda = device.type == "cuda"
    return (tensor.pin_memory() if is_cuda else tensor).to(device, non_blocking=is_cuda)


def fetch(tensor: torch.Tensor) -> Callable[[], Any]:
    """What it returns waits for this tensor's array, and not for the work queued after it."""
    if not tensor.is_cuda:
        return lambda: tensor.cpu().numpy()
    copy, copied = tensor.to("cpu", non_blocking=True), torch.cuda.Event()
    copied.record()

    def wait() -> Any:
        copied.synchronize()
        return copy.numpy()

    return wait


def as_numpy(tensor: torch.Tensor) -> Tensor:
    """A copy in the host's memory."""
    copied = tensor.detach().to("cpu", copy=True)
    array: Tensor = (copied.float() if copied.is_floating_point() else copied).numpy()
    return array


def _own_index(kind: str) -> int:
    if "LOCAL_RANK" in os.environ:
        return int(os.environ["LOCAL_RANK"])
    return int(getattr(torch.get_device_module(kind), "current_device", int)())
