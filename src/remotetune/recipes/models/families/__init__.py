"""The models whose norms and MLPs `fused.py` knows. Imports no framework, for the plan's sake."""

from typing import NamedTuple


class Family(NamedTuple):
    # What the names of its classes in transformers begin with.
    prefix: str
    # What it adds to its norms' weights.
    offset: int = 0


# By `model_type`. All have the same gated MLP.
FUSED = {
    "llama": Family("Llama"),
    "mistral": Family("Mistral"),
    "qwen2": Family("Qwen2"),
    "qwen3": Family("Qwen3"),
    "gemma2": Family("Gemma2", offset=1),
    "gemma3": Family("Gemma3", offset=1),
    "gemma3_text": Family("Gemma3", offset=1),
}
