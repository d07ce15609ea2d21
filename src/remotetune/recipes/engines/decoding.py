"""How prompts are put to a tuned model and its answers drawn, for `sample` and for a chat."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar, get_args

from remotetune.errors import ConfigError, ModelError
from remotetune.recipes.data.schemas.row_schemas import Row
from remotetune.recipes.data.tokenize import ChatEncoder
from remotetune.recipes.engines import prompts
from remotetune.recipes.engines.base import Sampling
from remotetune.recipes.engines.generation import Reader, Returns
from remotetune.recipes.messages.notices import notice
from remotetune.recipes.models.tuned import Tuned

T = TypeVar("T")

# Logits that are divided by less may overflow.
_GREEDY = 1e-6


@dataclass(frozen=True, kw_only=True)
class Decoding:
    """The arguments of `sample` that have these names."""

    system: str | None = None
    template: bool | None = None
    chat_template_kwargs: Mapping[str, Any] | None = None
    returns: Returns = "text"
    max_new_tokens: int = 256
    temperature: float = 0.0
    top_p: float = 1.0
    top_k: int | None = None
    seed: int = 0
    stop: str | Sequence[str] | None = None

    def __post_init__(self) -> None:
        if self.returns not in get_args(Returns):
            raise ConfigError(f"returns is {self.returns!r}.\n  Choose text, raw or message.")
        tokens, heat, top_p, top_k = self.max_new_tokens, self.temperature, self.top_p, self.top_k
        if tokens < 1 or not heat >= 0 or not 0 < top_p <= 1 or (top_k or 0) < 0:
            raise ConfigError(
                "sample() needs max_new_tokens >= 1, temperature >= 0, 0 < top_p <= 1 and "
                f"top_k >= 0, not {tokens}, {heat}, {top_p} and {top_k}."
            )
        if not all(text and isinstance(text, str) for text in self.stops):
            raise ConfigError(f"stop is {self.stop!r}.\n  Give texts that are not empty.")

    @property
    def settings(self) -> dict[str, Any]:
        """Those that an adapter has defaults for, or that `TuningConfig` checks."""
        data = {"system": self.system, "chat_template_kwargs": self.chat_template_kwargs or {}}
        return {"seed": self.seed, "data": data}

    def reader(self, tuned: Tuned) -> Reader:
        if tuned.labels:
            raise ModelError("This is a classifier, which writes no text.\n  Use predict.")
        encoder = tuned.model.load_encoder(None, tuned.config.data.chat_template_kwargs)
        return Reader(encoder, self.returns, self.stops)

    def prompts(
        self, rows: Sequence[Row], tuned: Tuned, encoder: ChatEncoder
    ) -> list[prompts.Prompt]:
        notes, system, form = tuned.notes, self.system, tuned.notes.prompt_format
        if self.template is not None or (form == "text" and (system or self.chat_template_kwargs)):
            form = "text" if self.template is False else "chat"
        system = (notes.prompt_system or tuned.config.data.system) if system is None else system
        found = prompts.given(rows, encoder, prompts.PromptStyle(form, system, {}))
        if self.template is False and any(prompt.is_chat for prompt in found):
            raise ConfigError(
                "Messages and tools need the chat template, and template is False.\n"
                "  Leave it out, or give each prompt as text alone."
            )
        return found

    def repeated(self, prompts: Sequence[T], n: int) -> list[T]:
        """Each of them once for every answer that it is to get."""
        if not isinstance(n, int) or n < 1:
            raise ConfigError(f"n is {n!r}.\n  Ask for 1 answer or more.")
        if n > 1 and not self.temperature:
            notice("Warning: greedy answers to one prompt are all alike. Set a temperature.")
        return [prompt for prompt in prompts for _ in range(n)]

    def sampling(self, encoder: ChatEncoder) -> Sampling:
        temperature = float(self.temperature) if self.temperature > _GREEDY else 0.0
        ends = encoder.end_tokens
        return Sampling(ends, temperature, self.top_p, self.top_k, self.seed)

    @property
    def stops(self) -> tuple[str, ...]:
        return (self.stop,) if isinstance(self.stop, str | int) else tuple(self.stop or ())
