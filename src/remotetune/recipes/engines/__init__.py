"""Chooses an engine and loads it. jax and torch are imported only inside their own folders."""

import os
from importlib.util import find_spec
from pathlib import Path

from remotetune.env_vars import rank_and_world_size
from remotetune.errors import ConfigError, MissingExtraError, ModelError, missing_extra
from remotetune.recipes.config.sections import TORCH_OPTIMIZERS
from remotetune.recipes.config.tuning_config import EngineChoice, EngineName, TuningConfig
from remotetune.recipes.distributed import mesh
from remotetune.recipes.distributed.hardware import DeviceSpec, Hardware
from remotetune.recipes.distributed.process_group import SINGLE_PROCESS, ProcessGroup
from remotetune.recipes.engines.base import Blocks, Engine, EngineSetup
from remotetune.recipes.engines.dimensions import dimensions_of
from remotetune.recipes.engines.jax.architecture import check_supported
from remotetune.recipes.models import stored_quantization
from remotetune.recipes.models.lora_targets import experts
from remotetune.recipes.models.model_info import Model
from remotetune.recipes.models.sharded_weights import tensor_names

_MODULES: dict[EngineName, tuple[str, ...]] = {
    "torch": ("torch", "transformers", "peft", "accelerate"),
    "jax": ("jax", "flax", "optax", "qwix", "tunix", "transformers"),
}
_used: list[EngineName] = []


def choose(
    asked: EngineChoice, *, on_tpu: bool | None = None, installed: bool = True
) -> EngineName:
    """With `installed`, one that this Python has. With `on_tpu` unknown, this machine decides."""
    if on_tpu is None:
        on_tpu = bool(find_spec("libtpu")) and os.environ.get("JAX_PLATFORMS") != "cpu"
    wanted = "jax" if asked == "auto" and on_tpu else asked
    candidates = [name for name in _MODULES if wanted in (name, "auto")]
    for name in candidates:
        if not installed or is_installed(name):
            return name
    raise missing_extra(candidates[0], f"The {candidates[0]} engine")


def likely(asked: EngineChoice, *, on_tpu: bool | None) -> EngineName:
    """The one that a run here would take, or else the one to install for it."""
    try:
        return choose(asked, on_tpu=on_tpu)
    except MissingExtraError:
        return choose(asked, on_tpu=on_tpu, installed=False)


def is_installed(name: EngineName) -> bool:
    return all(map(find_spec, _MODULES[name]))


def last_used() -> EngineName | None:
    return _used[0] if _used else None


def check_supports(
    name: EngineName, model: Model, config: TuningConfig, *, installed: bool = True
) -> None:
    """Refuse what config.json and the settings alone show that the engine cannot run."""
    optimizer = config.train.optimizer
    needs_bitsandbytes = model.settings.quantize != "none" or optimizer in TORCH_OPTIMIZERS
    if not model.config.keys() & {"model_type", "auto_map"}:
        raise ModelError(
            f"The config.json of {model.settings.name} has no model_type.\n"
            "  Use a model as transformers saves it."
        )
    stored_quantization.check_trainable(model, config, name, installed=installed)
    is_bitsandbytes = stored_quantization.method(model.config) == "bitsandbytes"
    if is_bitsandbytes and experts(dimensions_of(model).linears):
        stored_quantization.check_stackable(model, tensor_names(model.repository))
    if name == "jax":
        check_supported(model)
        if optimizer in TORCH_OPTIMIZERS:
            raise ConfigError(
                f"{optimizer} comes from bitsandbytes, and the engine is JAX.\n"
                "  Use adamw or adafactor, or pass engine='torch'."
            )
        if config.device != "auto":
            raise ConfigError(
                f"device={config.device!r} is for the torch engine.\n"
                "  Leave it out, and choose JAX's platform with JAX_PLATFORMS."
            )
    elif model.config.get("is_encoder_decoder"):
        raise ModelError(
            f"{model.settings.name} is an encoder-decoder ({model.type}).\n"
            "  Use a causal language model, or for classify an encoder."
        )
    elif installed and needs_bitsandbytes and not find_spec("bitsandbytes"):
        raise missing_extra(name, "bitsandbytes, for quantization and its optimizers,")


def processes_on_host(name: EngineName, config: TuningConfig) -> int:
    """JAX drives a host's devices from one process, and torch needs a process for each."""
    if name == "jax":
        return 1
    from remotetune.recipes.engines.torch import process_group

    hardware = Hardware(rank_and_world_size()[1], process_group.unclaimed_devices(config.device))
    if hardware.devices_per_host == 1:
        return 1
    return mesh.fit(config.mesh, hardware)[0].devices // hardware.hosts


def join(name: EngineName, device: str, rendezvous: Path | None = None) -> ProcessGroup:
    """The processes that were launched together, which all have to call this."""
    rank, size = rank_and_world_size()
    if size == 1:
        return SINGLE_PROCESS
    if name == "jax":
        from remotetune.recipes.engines.jax import process_group as on_jax

        return on_jax.join(rank, size)
    from remotetune.recipes.engines.torch import process_group

    return process_group.join(device, rendezvous)


def device_spec(
    name: EngineName, model: Model, config: TuningConfig, process_group: ProcessGroup
) -> DeviceSpec:
    """The devices that the process group has."""
    if name == "jax":
        from remotetune.recipes.engines.jax import devices as on_jax

        return on_jax.device_spec(model, process_group)
    from remotetune.recipes.engines.torch import devices

    return devices.device_spec(model, config, process_group)


def load(name: EngineName, setup: EngineSetup) -> Engine:
    _used[:] = [name]
    if name == "jax":
        from remotetune.recipes.engines.jax.engine import JaxEngine

        return JaxEngine(setup)
    from remotetune.recipes.engines.torch.engine import TorchEngine

    return TorchEngine(setup)


def blocks(name: EngineName) -> Blocks:
    """The engine's side of the building blocks."""
    _used[:] = [name]
    if name == "jax":
        from remotetune.recipes.engines.jax import building_blocks as on_jax

        return on_jax
    from remotetune.recipes.engines.torch import building_blocks as on_torch

    return on_torch
