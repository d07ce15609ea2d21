"""The building blocks on torch: transformers' and PEFT's own objects."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import peft
import torch
from torch.distributed.device_mesh import init_device_mesh

from remotetune.env_vars import rank_and_world_size
from remotetune.errors import ModelError
from remotetune.recipes.config.sections import MeshConfig
from remotetune.recipes.distributed import mesh as meshes
from remotetune.recipes.distributed.hardware import Hardware
from remotetune.recipes.engines.base import DeviceMemory
from remotetune.recipes.engines.torch import devices, loading, lora, process_group
from remotetune.recipes.models import peft_experts
from remotetune.recipes.models.lora import Adapter
from remotetune.recipes.models.lora_targets import LoraTargets
from remotetune.recipes.models.model_info import Model


def build_mesh(settings: MeshConfig) -> Any:
    sizes = meshes.fit(settings, Hardware(1, rank_and_world_size()[1]))[-1]
    device = devices.find("auto")
    process_group.start(device)
    return init_device_mesh(device.type, sizes[: len(meshes.AXES)], mesh_dim_names=meshes.AXES)


def load_model(model: Model, mesh: None) -> Any:
    device = devices.find("auto")
    dtype = devices.choose_dtype(model, device)
    network = loading.load_model(model, device, getattr(torch, dtype))
    # With no adapter, a trainer trains every weight.
    return network if getattr(network, "is_quantized", False) else network.requires_grad_()


def apply_lora(
    network: Any, model: Model, make: Callable[[LoraTargets], Adapter], dropout: float
) -> Any:
    if hasattr(network, "peft_config"):
        raise ModelError("This model has an adapter already.\n  Load it again for another.")
    adapter = make(lora.lora_targets(network, (), model.new_tokens))
    # PEFT refuses dropout together with experts, so the linear modules get theirs afterwards.
    config = lora.peft_config(network, adapter, 0.0 if adapter.experts else dropout)
    config.target_parameters = adapter.experts or None
    with lora.explaining_refusal():
        adapted = peft.get_peft_model(network, config, revision=model.base.revision)
    for name in adapter.modules if dropout else ():
        network.get_submodule(name).lora_dropout["default"] = torch.nn.Dropout(dropout)
    as_peft = replace(adapter, weights=peft_experts.packed(adapter.weights))
    lora.fill(lora.peft_parameters(network, as_peft), as_peft.tensors())
    head = network.get_output_embeddings()
    if adapter.rows and not hasattr(head, "bias"):
        # TRL reads the head's bias, which PEFT's wrapper for new tokens does not pass on.
        vars(head)["bias"] = head.token_adapter.base_layer.bias
    return adapted


def save_adapter(network: Any, model: Model, folder: Path) -> None:
    if not isinstance(network, peft.PeftModel):
        raise ModelError("This model has no adapter.\n  Pass the one that apply_lora() returned.")
    # New tokens' rows are in the adapter. PEFT would add the whole of both tables.
    network.save_pretrained(folder, save_embedding_layers=False)


def memory_usage() -> list[DeviceMemory]:
    if not torch.cuda.is_available():
        return [devices.memory(torch.device("cpu"))]
    return [devices.memory(torch.device("cuda", n)) for n in range(torch.cuda.device_count())]
