"""What can be done with a checkpoint that is published quantized."""

from collections.abc import Iterable, Mapping
from importlib.util import find_spec
from typing import Any

from remotetune.errors import ConfigError, ModelError
from remotetune.recipes.config.tuning_config import EngineName, TuningConfig
from remotetune.recipes.models.model_info import Model
from remotetune.recipes.models.quantization import QUANTIZED_BYTES

_DEQUANTIZED = ("fp8", "mxfp4")
# Those whose layers PEFT adapts as they are, and the library that transformers loads each with.
_LIBRARIES = {
    "bitsandbytes": "bitsandbytes",
    "gptq": "gptqmodel",
    "awq": "gptqmodel",
    "aqlm": "aqlm",
    "eetq": "kernels",
    "hqq": "hqq",
    "quanto": "optimum",
    "sinq": "sinq",
    "torchao": "torchao",
    "compressed-tensors": "compressed_tensors",
}


def settings(config: Mapping[str, Any]) -> Mapping[str, Any]:
    """From config.json."""
    sections = (config, config.get("text_config") or {})
    return next(filter(None, (section.get("quantization_config") for section in sections)), {})


def method(config: Mapping[str, Any]) -> str | None:
    if not (stored := settings(config)):
        return None
    if stored.get("load_in_4bit") or stored.get("load_in_8bit"):
        return "bitsandbytes"
    name = str(stored.get("quant_method") or "an unnamed method").lower()
    # AutoFP8 has the same name and other scales, which transformers would leave out.
    return "autofp8" if name == "fp8" and "weight_block_size" not in stored else name


def is_dequantized(config: Mapping[str, Any]) -> bool:
    """Whether it becomes a plain model as it loads."""
    return method(config) in _DEQUANTIZED


def stays_quantized(config: Mapping[str, Any]) -> bool:
    return method(config) not in (None, *_DEQUANTIZED)


def bytes_per_weight(config: Mapping[str, Any], *, is_expert: bool, plain: float) -> float:
    """In the files, of a layer's matrix that would take `plain` unquantized."""
    name, stored = method(config), settings(config)
    if name == "mxfp4":
        return 0.5 + 1 / 32 if is_expert else plain
    if name is None or (name == "bitsandbytes" and is_expert):  # It takes linear modules only.
        return plain
    groups = (stored.get("config_groups") or {}).values()
    bits = [stored.get("bits"), *((group.get("weights") or {}).get("num_bits") for group in groups)]
    has_bytes = name == "fp8" or stored.get("load_in_8bit") or 8 in bits
    return QUANTIZED_BYTES["int8" if has_bytes else "nf4"]


def check_trainable(
    model: Model, config: TuningConfig, engine: EngineName, *, installed: bool = True
) -> None:
    """Without `installed`, the run is for a host, whose libraries are not known."""
    if not stays_quantized(model.config):
        return
    library = _LIBRARIES.get(name := str(method(model.config)))
    if not library:
        raise refusal(model, "which cannot be trained")
    if engine == "jax":
        raise refusal(model, "which the JAX engine cannot read", "Or pass engine='torch'.")
    if not config.lora.rank:
        raise refusal(model, "so only an adapter can be trained", "Or leave lora.rank out.")
    if model.settings.quantize != "none" and name != "bitsandbytes":
        raise ConfigError(
            f"model.quantize is {model.settings.quantize!r}, and {model.settings.name} is stored "
            f"quantized with {name}.\n  Leave model.quantize out, or use the unquantized model."
        )
    if installed and not find_spec(library):
        raise refusal(model, f"and {library} is not installed", f"Or install {library}.")


def check_stackable(model: Model, tensor_names: Iterable[str]) -> None:
    """transformers 4 and Unsloth quantize each expert, which transformers 5 stacks as raw bytes."""
    if any(".experts." in name and name.endswith((".absmax", ".SCB")) for name in tensor_names):
        raise refusal(model, "and transformers cannot load experts in that form")


def refusal(model: Model, why: str, other_remedy: str = "") -> ModelError:
    return ModelError(
        f"{model.settings.name} is stored quantized with {method(model.config)}, {why}.\n"
        "  Use the unquantized model that it was made from, with model.quantize='nf4' if memory "
        f"is short. {other_remedy}".rstrip()
    )
