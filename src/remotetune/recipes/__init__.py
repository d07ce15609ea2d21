"""Recipes run in the calling process, inside a `@remote` function or not."""

from remotetune.recipes.evaluate import evaluate
from remotetune.recipes.sample import sample
from remotetune.recipes.sft import sft

__all__ = ["evaluate", "sample", "sft"]
