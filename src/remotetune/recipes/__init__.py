"""Recipes run in the calling process, inside a `@remote` function or not."""

from remotetune.recipes.blocks import (
    apply_lora,
    build_mesh,
    load_model,
    load_tokenizer,
    memory_usage,
    save_adapter,
)
from remotetune.recipes.engines.base import DeviceMemory
from remotetune.recipes.evaluate import evaluate
from remotetune.recipes.merge import merge
from remotetune.recipes.predict import Prediction, predict
from remotetune.recipes.push import push
from remotetune.recipes.sample import sample
from remotetune.recipes.tune import classify, dpo, sft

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
