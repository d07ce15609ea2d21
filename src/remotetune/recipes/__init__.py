"""Recipes run in the calling process, inside a `@remote` function or not."""

from typing import TYPE_CHECKING

from remotetune.lazy_names import loader

if TYPE_CHECKING:
    from remotetune.recipes.api.building_blocks import (
        apply_lora,
        build_mesh,
        load_model,
        load_tokenizer,
        memory_usage,
        save_adapter,
    )
    from remotetune.recipes.api.evaluate import evaluate
    from remotetune.recipes.api.export import export
    from remotetune.recipes.api.merge import merge
    from remotetune.recipes.api.predict import Prediction, predict
    from remotetune.recipes.api.sample import sample
    from remotetune.recipes.api.tune import classify, dpo, grpo, kto, sft
    from remotetune.recipes.engines.base import DeviceMemory
    from remotetune.recipes.output.push import push
    from remotetune.recipes.training.trainer import Trainer

__all__ = [
    "DeviceMemory",
    "Prediction",
    "Trainer",
    "apply_lora",
    "build_mesh",
    "classify",
    "dpo",
    "evaluate",
    "export",
    "grpo",
    "kto",
    "load_model",
    "load_tokenizer",
    "memory_usage",
    "merge",
    "predict",
    "push",
    "sample",
    "save_adapter",
    "sft",
]

_HOMES = {
    "DeviceMemory": "engines.base",
    "Prediction": "api.predict",
    "Trainer": "training.trainer",
    "apply_lora": "api.building_blocks",
    "build_mesh": "api.building_blocks",
    "classify": "api.tune",
    "dpo": "api.tune",
    "evaluate": "api.evaluate",
    "export": "api.export",
    "grpo": "api.tune",
    "kto": "api.tune",
    "load_model": "api.building_blocks",
    "load_tokenizer": "api.building_blocks",
    "memory_usage": "api.building_blocks",
    "merge": "api.merge",
    "predict": "api.predict",
    "push": "output.push",
    "sample": "api.sample",
    "save_adapter": "api.building_blocks",
    "sft": "api.tune",
}

if not TYPE_CHECKING:
    __getattr__ = loader(__name__, _HOMES, __all__)


def __dir__() -> list[str]:
    return list(__all__)
