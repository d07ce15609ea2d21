"""Chooses an engine and loads it. jax and torch are imported only inside their own folders."""

import os
from importlib.util import find_spec

from remotetune.errors import ModelError, missing_extra
from remotetune.recipes.config import EngineName
from remotetune.recipes.engines.base import Engine, EngineSetup
from remotetune.recipes.engines.jax.architecture import check_model_type
from remotetune.recipes.models import Model
from remotetune.recipes.team import ALONE, Team

_MODULES: dict[EngineName, tuple[str, ...]] = {
    "torch": ("torch", "transformers", "peft", "accelerate"),
    "jax": ("jax", "flax", "optax", "qwix", "tunix", "transformers"),
}


def choose(asked: str, *, on_tpu: bool | None = None, installed: bool = True) -> EngineName:
    """With `installed`, one that this Python has. With `on_tpu` unknown, this machine decides."""
    if on_tpu is None:
        on_tpu = bool(find_spec("libtpu")) and os.environ.get("JAX_PLATFORMS") != "cpu"
    wanted = "jax" if asked == "auto" and on_tpu else asked
    candidates = [name for name in _MODULES if wanted in (name, "auto")]
    for name in candidates:
        if not installed or all(map(find_spec, _MODULES[name])):
            return name
    raise missing_extra(candidates[0], f"The {candidates[0]} engine")


def check_supports(name: EngineName, model: Model, *, installed: bool = True) -> None:
    """Refuse what config.json alone shows that the engine cannot run."""
    if name == "jax":
        check_model_type(model)
    elif model.config.get("is_encoder_decoder"):
        raise ModelError(
            f"{model.settings.name} is an encoder-decoder ({model.type}).\n"
            "  Use a causal language model."
        )
    elif installed and model.settings.quantize != "none" and not find_spec("bitsandbytes"):
        raise missing_extra(name, f"bitsandbytes, which {model.settings.quantize} needs,")


def join(rank: int, size: int) -> Team:
    """Only the JAX engine runs on several hosts."""
    if size == 1:
        return ALONE
    from remotetune.recipes.engines.jax import hosts

    return hosts.join(rank, size)


def load(name: EngineName, setup: EngineSetup) -> Engine:
    if name == "jax":
        from remotetune.recipes.engines.jax.engine import JaxEngine

        return JaxEngine(setup)
    from remotetune.recipes.engines.torch.engine import TorchEngine

    return TorchEngine(setup)
