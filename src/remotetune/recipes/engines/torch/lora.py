"""Puts an `Adapter` on a transformers model with PEFT, and finds what is trained."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import peft
import torch
from peft.utils.constants import DUMMY_TARGET_MODULES
from transformers.pytorch_utils import Conv1D

from remotetune.errors import ConfigError
from remotetune.recipes.engines.torch.devices import as_numpy
from remotetune.recipes.engines.torch.loading import head_parameters
from remotetune.recipes.engines.torch.modules import expert_weights, experts
from remotetune.recipes.models.lora import Adapter, head_key, matrix_key, rows_key
from remotetune.recipes.models.lora_targets import LoraTargets, Shapes
from remotetune.recipes.models.peft_experts import PROJECTIONS
from remotetune.recipes.models.tensors import Tensors

Parameters = dict[str, torch.Tensor]


def lora_targets(network: Any, labels: tuple[str, ...], new_tokens: Sequence[int]) -> LoraTargets:
    head = head_parameters(network) if labels else {}
    embeddings, output = network.get_input_embeddings(), network.get_output_embeddings()
    is_apart = not labels and output is not None and output.weight is not embeddings.weight
    names = {module: name for name, module in network.named_modules()}
    tables = [names[table] for table in [embeddings, *[output] * is_apart]]

    def rows(tokens: Sequence[int]) -> Tensors:
        return {name: as_numpy(network.get_submodule(name).weight[list(tokens)]) for name in tables}

    inner = {k: v for k, v in linears(network).items() if f"{k}.weight" not in head}
    initial = {name: as_numpy(parameter) for name, parameter in head.items()}
    # Llama 3.2 Vision reads a few tokens that it cannot write.
    size = min(len(network.get_submodule(name).weight) for name in tables)
    return LoraTargets(inner, labels, initial, size, new_tokens, rows)


def attach(network: Any, adapter: Adapter, dropout: float) -> Parameters:
    """Add the adapter in place, and return its float32 parameters under PEFT's names."""
    config = peft_config(network, adapter, dropout)
    if not config.target_modules:  # PEFT refuses that, and may still have tokens to add.
        config.target_modules = DUMMY_TARGET_MODULES
    with explaining_refusal():
        peft.inject_adapter_in_model(config, network)
    parameters = peft_parameters(network, adapter)
    for name in adapter.experts:
        path, _, projection = name.rpartition(".")
        scale = adapter.alpha / adapter.rank
        pair = experts.add_adapter(network.get_submodule(path), projection, scale)
        parameters |= zip((matrix_key(name, letter) for letter in "AB"), pair, strict=True)
    fill(parameters, adapter.tensors())
    return parameters


def peft_config(network: Any, adapter: Adapter, dropout: float) -> Any:
    """For all of the adapter but its experts."""
    return peft.LoraConfig(
        task_type=None if adapter.labels else "CAUSAL_LM",
        r=adapter.rank,
        lora_alpha=adapter.alpha,
        lora_dropout=dropout,
        target_modules=adapter.modules,
        fan_in_fan_out=any(
            isinstance(network.get_submodule(name), Conv1D) for name in adapter.modules
        ),
        trainable_token_indices={name: list(adapter.tokens) for name in adapter.rows} or None,
    )


@contextlib.contextmanager
def explaining_refusal() -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise ConfigError(
            f"PEFT cannot adapt this model: {error}\n  Name other modules in lora.targets."
        ) from None


def peft_parameters(network: Any, adapter: Adapter) -> Parameters:
    """Those of the adapter that `peft_config` has added."""
    parameters = {head_key(name): network.get_parameter(name) for name in adapter.head}
    for name in adapter.modules:
        layer = network.get_submodule(name)
        parameters[matrix_key(name, "A")] = layer.lora_A["default"].weight
        parameters[matrix_key(name, "B")] = layer.lora_B["default"].weight
    for name in adapter.rows:
        tokens = network.get_submodule(name).token_adapter
        parameters[rows_key(name)] = tokens.trainable_tokens_delta["default"]
    return parameters


def fill(parameters: Parameters, values: Tensors) -> None:
    for name, value in values.items():
        parameters[name].data = torch.tensor(value, device=parameters[name].device).contiguous()
        parameters[name].requires_grad_()


def every_weight(network: Any) -> Parameters:
    """Without an image encoder, which text never reaches."""
    named = dict(network.named_parameters())
    if any(".language_model." in name for name in named):
        named = {
            name: parameter
            for name, parameter in named.items()
            if ".language_model." in name or not name.startswith("model.")
        }
    return {name: parameter.requires_grad_() for name, parameter in named.items()}


def paths(network: Any, parameters: Parameters) -> dict[str, str]:
    known = {parameter: path for path, parameter in network.named_parameters()}
    return {name: known[parameter] for name, parameter in parameters.items()}


def linears(network: Any) -> Shapes:
    """The language model's linear modules and experts, without the head or an image encoder."""
    inside = set(network.get_decoder().modules()) - {network.get_output_embeddings()}
    # A Mamba mixer's fused kernel reads this weight past its adapter, so PEFT refuses it.
    inside -= {getattr(m, "out_proj", None) for m in inside if type(m).__name__.endswith("Mixer")}
    # Some routers are linear modules that return more than their product.
    inside -= {module for module in inside if type(module).__name__.endswith("Router")}
    shapes: dict[str, tuple[int, ...]] = {}
    for name, module in network.named_modules():
        if module in inside and isinstance(module, torch.nn.Linear):
            shapes[name] = (module.in_features, module.out_features)
        elif module in inside and isinstance(module, Conv1D):
            shapes[name] = (module.nx, module.nf)
        elif module in inside and expert_weights.holds_experts(module):
            shapes |= {f"{name}.{x}": expert_weights.shape_of(module, x) for x in PROJECTIONS}
    return shapes
