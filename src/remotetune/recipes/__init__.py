"""Recipes run in the calling process, inside a `@remote` function or not."""

from remotetune.recipes.api.building_blocks import (
    apply_lora,
    build_mesh,
    load_model,
    load_tokenizer,
    memory_usage,
    save_adapter,
)
from remotetune.recipes.api.evaluate import evaluate
from remotetune.recipes.api.merge import merge
from remotetune.recipes.api.predict import Prediction, predict
from remotetune.recipes.api.sample import sample
from remotetune.recipes.api.tune import classify, dpo, sft
from remotetune.recipes.engines.base import DeviceMemory
from remotetune.recipes.output.push import push

__all__ = [
    "DeviceMemory",
    "Prediction",
    "apply_lora",
    "build_mesh",
    "classify",
    "dpo",
    "evaluate",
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
