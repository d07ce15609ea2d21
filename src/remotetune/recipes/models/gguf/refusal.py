"""The error for what GGUF cannot hold faithfully."""

from remotetune.errors import ModelError

USE_MERGE = "Use `remotetune merge`, and serve its result with transformers or vLLM."


def refusal(cause: str, remedy: str = USE_MERGE) -> ModelError:
    return ModelError(f"Cannot export to GGUF: {cause}.\n  {remedy}")
