"""The building blocks on JAX: a mesh, and a decoder that Tunix's trainer and sampler can drive."""

import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
from jax.sharding import Mesh

from remotetune.errors import ConfigError, ModelError
from remotetune.recipes.config.sections import MeshConfig
from remotetune.recipes.distributed import mesh as meshes
from remotetune.recipes.distributed.hardware import Hardware
from remotetune.recipes.engines.base import DeviceMemory
from remotetune.recipes.engines.jax import devices, process_group, sharding, weights
from remotetune.recipes.engines.jax.architecture import Architecture
from remotetune.recipes.engines.jax.decoder import Decoder
from remotetune.recipes.models.lora import Adapter
from remotetune.recipes.models.lora_targets import LoraTargets
from remotetune.recipes.models.model_info import Model
from remotetune.recipes.models.tensors import Tensors

# The adapter that each decoder began with.
_adapters: weakref.WeakKeyDictionary[Decoder, Adapter] = weakref.WeakKeyDictionary()


def build_mesh(settings: MeshConfig) -> Mesh:
    process_group.start()
    sizes = meshes.fit(settings, Hardware(jax.process_count(), jax.local_device_count()))
    return sharding.make_mesh(sizes[-1], jax.devices())


def load_model(model: Model, mesh: Any) -> Decoder:
    process_group.start()
    if mesh is None:
        mesh = sharding.make_mesh(meshes.MeshSizes(), jax.local_devices())
    if not set(mesh.axis_names) <= set(meshes.AXES):
        raise ConfigError(
            f"The mesh has the axes {', '.join(mesh.axis_names)}.\n"
            "  Name them dp, fsdp and tp, or use build_mesh()."
        )
    # The same devices, with every axis that the weights are laid over.
    absent = [axis for axis in meshes.AXES if axis not in mesh.axis_names]
    mesh = Mesh(mesh.devices[(..., *[None] * len(absent))], (*mesh.axis_names, *absent))
    arch = Architecture.of(model, devices.choose_dtype(model))
    return weights.load_decoder(model, arch, mesh)


def apply_lora(
    decoder: Decoder, model: Model, make: Callable[[LoraTargets], Adapter], dropout: float
) -> Decoder:
    if decoder in _adapters:
        raise ModelError("This model has an adapter already.\n  Pass the one from load_model().")
    if dropout:
        raise ConfigError(
            "Qwix's dropout would stay on in evaluation and sampling.\n"
            "  Leave dropout out, or tune with recipes.sft(), which turns it off there."
        )
    adapter = make(weights.lora_targets(decoder, (), model.new_tokens))
    adapted = weights.with_adapter(decoder, adapter, 0)
    _adapters[adapted] = adapter
    return adapted


def save_adapter(decoder: Decoder, model: Model, folder: Path) -> None:
    if decoder not in _adapters:
        raise ModelError("This model has no adapter.\n  Pass the one that apply_lora() returned.")
    values: Tensors = {}
    for slot in decoder.slots:
        if slot.is_adapter:
            values |= slot.split(sharding.fetch(weights.array_at(decoder, slot)))
    lora_targets = weights.lora_targets(decoder, (), model.new_tokens)
    adapter = _adapters[decoder].with_values(values)
    adapter.save(folder, base=model.base, dropout=0, lora_targets=lora_targets)


def memory_usage() -> list[DeviceMemory]:
    process_group.start()
    return devices.memory()
