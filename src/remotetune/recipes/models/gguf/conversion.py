"""Puts a GGUF file together from a model, its adapter and the notes of its run."""

import contextlib
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from remotetune.recipes.messages.notices import notice
from remotetune.recipes.models.export import Change
from remotetune.recipes.models.gguf import dtypes, prompting, weights, writer
from remotetune.recipes.models.gguf.architecture import Architecture
from remotetune.recipes.models.gguf.prompting import TEMPLATE_KEY, Prompting
from remotetune.recipes.models.gguf.sidecar import with_flags
from remotetune.recipes.models.gguf.vocabulary import Vocabulary
from remotetune.recipes.models.lora import Adapter
from remotetune.recipes.models.merge import merging
from remotetune.recipes.models.model_info import Model
from remotetune.recipes.models.notes import Notes


@dataclass(frozen=True)
class Conversion:
    """Made without the weights, so that whatever is refused is refused before they are fetched."""

    model: Model
    architecture: Architecture
    vocabulary: Vocabulary
    prompting: Prompting

    @classmethod
    def of(cls, model: Model, notes: Notes) -> Self:
        model = model.dated(notes.template_date)
        architecture, kwargs = Architecture.of(model), notes.chat_template_kwargs
        encoder = model.load_encoder(None, kwargs)
        # A whole model does not take these from its notes, and another tokenizer has other ids.
        ends = sorted(
            {*encoder.end_tokens, *(() if model.settings.tokenizer else notes.end_tokens)}
        )
        vocabulary = Vocabulary(encoder.tokenizer, architecture.vocabulary, ends)
        if notes.prompt_format == "text":
            return cls(model, architecture, vocabulary, prompting.for_text(encoder, vocabulary))
        system = notes.prompt_system or notes.system
        chat = prompting.for_chat(encoder, vocabulary, system, kwargs)
        return cls(model, architecture, vocabulary, chat)

    def write_model(self, adapter: Adapter | None, dtype: str, path: Path) -> None:
        """With the adapter merged in. It may put a second file beside `path` for a while."""
        metadata = {
            "general.type": "model",
            "general.sampling.temp": 0.0,  # As `sample` has it. A request may set another.
            **self.architecture.metadata,
            **self.vocabulary.metadata,
            **self.prompting.metadata,
        }
        self._report_omissions()
        is_direct = dtype in dtypes.DIRECT
        first = path if is_direct else path.with_name(f"{path.name}.f16")
        unchanged: contextlib.nullcontext[Mapping[str, Change]] = contextlib.nullcontext({})
        with merging(self.model, adapter, "float32") if adapter else unchanged as changes:
            tensors = weights.of_model(self.model, self.architecture, changes)
            name = self.architecture.support.architecture
            writer.write(first, name, metadata, tensors, dtype if is_direct else "f16")
        if not is_direct:
            dtypes.quantize(first, path, dtype)
            first.unlink()

    def write_adapter(self, adapter: Adapter, dtype: str, path: Path) -> None:
        tensors = weights.of_adapter(self.model, self.architecture, adapter)
        metadata = {
            "general.type": "adapter",
            # Before any number, where `header` finds it.
            TEMPLATE_KEY: with_flags(self.prompting.template, self._overrides()),
            "adapter.type": "lora",
            "adapter.lora.alpha": float(adapter.alpha),
        }
        writer.write(path, self.architecture.support.architecture, metadata, tensors, dtype)

    def _overrides(self) -> dict[str, Any]:
        """The metadata in which the base model's file may differ from a merged one."""
        vocabulary, values = self.vocabulary, dict[str, Any]()
        if vocabulary.adds_bos and not self.prompting.adds_bos:
            values["add_bos_token"] = False
        if vocabulary.pre_tokenizer.adds_space:
            values["add_space_prefix"] = self.prompting.adds_space
        ends = vocabulary.end_keys.items()
        values |= {key: token for key, token in ends if token in vocabulary.unknown_ends}
        return {f"tokenizer.ggml.{key}": value for key, value in values.items()}

    def _report_omissions(self) -> None:
        if window := self.architecture.missing_window:
            notice(
                f"llama.cpp has no sliding window for {self.architecture.support.name}, so the "
                f"export's context is the window's {window:,} tokens."
            )
        if "vision_config" in self.model.config:
            notice("The export has the language model alone, and reads no images.")
