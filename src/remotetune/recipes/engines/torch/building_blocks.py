"""The building blocks on torch: transformers' and PEFT's own objects."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import peft
import torch
from torch.distributed.device_mesh import init_device_mesh

from remotetune.errors import ModelError
from remotetune.recipes import mesh as meshes
from remotetune.recipes.adapter import Adapter
from remotetune.recipes.engines.base import DeviceMemory
from remotetune.recipes.engines.torch import adapters, devices, loading, processes
from remotetune.recipes.models import Model
from remotetune.recipes.outline import Outline
from remotetune.recipes.sections import MeshConfig
from remotetune.recipes.sites import Hardware
from remotetune.recipes.team import place_in_launch


def build_mesh(settings: MeshConfig) -> Any:
    sizes = meshes.fit(settings, Hardware(1, place_in_launch()[1]))[-1]
    device = devices.find("auto")
    processes.start(device)
    return init_device_mesh(device.type, sizes[: len(meshes.AXES)], mesh_dim_names=meshes.AXES)


def load_model(model: Model, mesh: None) -> Any:
    device = devices.find("auto")
    dtype = devices.choose_dtype(model.settings.dtype, device)
    network = loading.load_model(model, device, getattr(torch, dtype))
    # With no adapter, a trainer trains every weight.
    return network if getattr(network, "is_quantized", False) else network.requires_grad_()


def apply_lora(
    network: Any, model: Model, make: Callable[[Outline], Adapter], dropout: float
) -> Any:
    if hasattr(network, "peft_config"):
        raise ModelError("This model has an adapter already.\n  Load it again for another.")
    adapter = make(adapters.outline(network, (), model.new_tokens))
    made = []

    def wrap(config: Any) -> None:
        made.append(peft.get_peft_model(network, config, revision=model.base.revision))

    adapters.attach(network, adapter, dropout, wrap)
    head = network.get_output_embeddings()
    if adapter.rows and not hasattr(head, "bias"):
        # TRL reads the head's bias, which PEFT's wrapper for new tokens does not pass on.
        vars(head)["bias"] = head.token_adapter.base_layer.bias
    return made[0]


def save_adapter(network: Any, model: Model, folder: Path) -> None:
    if not isinstance(network, peft.PeftModel):
        raise ModelError("This model has no adapter.\n  Pass the one that apply_lora() returned.")
    # New tokens' rows are in the adapter. PEFT would add the whole of both tables.
    network.save_pretrained(folder, save_embedding_layers=False)


def memory_usage() -> list[DeviceMemory]:
    if not torch.cuda.is_available():
        return [devices.memory(torch.device("cpu"))]
    return [
        devices.memory(torch.device("cuda", index)) for index in range(torch.cuda.device_count())
    ]
