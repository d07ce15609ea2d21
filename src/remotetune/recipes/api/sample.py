"""A model's answers to prompts."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal

from remotetune.errors import ConfigError, ModelError
from remotetune.recipes.api.inference import Inference, Location, Section
from remotetune.recipes.config.tuning_config import EngineChoice, TuningConfig
from remotetune.recipes.engines import generation
from remotetune.recipes.engines.base import Sampling
from remotetune.recipes.messages.library_logs import quietly
from remotetune.recipes.messages.oom import explaining_memory_errors

# Logits that are divided by less may overflow.
_GREEDY = 1e-6


@quietly
def sample(
    model: Section,
    prompts: Sequence[str],
    *,
    adapter: Location | None = None,
    engine: EngineChoice = "auto",
    device: str = "auto",
    system: str | None = None,
    template: bool | None = None,
    chat_template_kwargs: Mapping[str, Any] | None = None,
    returns: Literal["text", "raw"] = "text",
    max_new_tokens: int = 256,
    temperature: float = 0.0,
    top_p: float = 1.0,
    top_k: int | None = None,
    seed: int = 0,
) -> list[str]:
    """Generate an answer to each prompt, and return the answers in order.

    Args:
        model: A name, a folder or the `model` section of the settings. `{}` is the adapter's own.
        prompts: The user's messages.
        adapter: An adapter or a run's output: a folder, Hub name, URL or `.tar.gz`.
        engine: As in the settings.
        device: As in the settings.
        system: The system prompt. The default is the run's, and `""` is none.
        template: False continues each prompt with no chat template. The default is the run's.
        chat_template_kwargs: The template's arguments, over those of the run.
        returns: `text` is the answer alone. `raw` keeps its reasoning and special tokens.
        max_new_tokens: The longest answer.
        temperature: 0 is greedy.
        top_p: Draw from the likeliest tokens that together have this probability.
        top_k: Draw from this many of the likeliest tokens.
        seed: The same seed gives the same answers on the same engine.

    Raises:
        ModelError: The model or the adapter cannot be loaded, or is a classifier.
    """
    if returns not in ("text", "raw"):
        raise ConfigError(f"returns is {returns!r}.\n  Choose text or raw.")
    if max_new_tokens < 1 or not temperature >= 0 or not 0 < top_p <= 1 or (top_k or 0) < 0:
        raise ConfigError(
            "sample() needs max_new_tokens >= 1, temperature >= 0, 0 < top_p <= 1 and top_k >= 0, "
            f"not {max_new_tokens}, {temperature}, {top_p} and {top_k}."
        )
    config = TuningConfig(
        model=model,
        engine=engine,
        device=device,
        samples=prompts,
        seed=seed,
        data={"system": system, "chat_template_kwargs": chat_template_kwargs or {}},
    )
    inference = Inference.open(config, adapter)
    if inference.labels:
        raise ModelError("This is a classifier, which writes no text.\n  Use predict.")
    data = inference.config.data
    encoder = inference.model.load_encoder(None, data.chat_template_kwargs)
    form = inference.notes.prompt_format
    if template is not None or (form == "text" and (system or chat_template_kwargs)):
        form = "text" if template is False else "chat"
    system = (inference.notes.prompt_system or data.system) if system is None else system
    asked = generation.given(
        config.samples or (), encoder, generation.PromptStyle(form, system, {})
    )
    temperature = float(temperature) if temperature > _GREEDY else 0.0
    sampling = Sampling(max_new_tokens, encoder.end_tokens, temperature, top_p, top_k, seed)
    with explaining_memory_errors():
        loaded = inference.load_engine()
        return generation.answers(loaded, encoder, asked, sampling, raw=returns == "raw")
