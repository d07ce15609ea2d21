"""What can be known of a model without its weights."""

import contextlib
import datetime
import sys
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self

from remotetune.errors import ModelError
from remotetune.recipes.config.sections import ModelConfig
from remotetune.recipes.data.tokenize import ChatEncoder
from remotetune.recipes.files.hub import Repository
from remotetune.recipes.messages.error_text import in_one_line
from remotetune.recipes.messages.notices import notice
from remotetune.recipes.messages.oom import is_out_of_memory
from remotetune.recipes.models import fingerprints, template_files, transformers_version
from remotetune.recipes.models.families import family_of
from remotetune.recipes.models.families.base import Family
from remotetune.recipes.models.lora import CONFIG_FILE
from remotetune.recipes.models.notes import Notes
from remotetune.recipes.models.template_files import TOKENIZER_CONFIG, ChatTemplate
from remotetune.recipes.models.text_config import TextConfig


@dataclass(frozen=True)
class Model:
    settings: ModelConfig
    repository: Repository
    # config.json as it is written.
    config: dict[str, Any]
    # Where the tokenizer is.
    vocabulary: Repository
    # The model as the user knows it, which `repository` may be a copy of.
    base: Repository
    # In place of the tokenizer's own.
    chat_template: ChatTemplate | None = None
    # Those at which an adapter's run stopped.
    end_tokens: tuple[int, ...] = ()
    # If not, quantization is transformers' own: of the linear modules alone, routers among them.
    quantizes_experts: bool = True
    # What the chat template takes for today.
    template_date: str = field(default_factory=lambda: datetime.date.today().isoformat())

    @classmethod
    def open(
        cls,
        settings: ModelConfig,
        adapter: str | None = None,
        *,
        folder: Path | None = None,
        tokenizer: Path | None = None,
        chat_template: ChatTemplate | None = None,
        notes: Notes | None = None,
    ) -> Self:
        """The last four take the place of what `settings` name and `adapter` holds.

        With no model named, it is the adapter's own.
        """
        own = _base_of(adapter, settings) if adapter else None
        settings = own or settings
        try:
            repository = vocabulary = Repository.open(
                str(folder or settings.name), settings.revision, holding="config.json"
            )
        except ModelError as error:
            hint = "\n  This is the model that the adapter names. Name another as the model."
            raise ModelError(f"{error}{hint * bool(own)}") from None
        end_tokens: tuple[int, ...] = ()
        notes = notes or (Notes.of_adapter(adapter) if adapter else Notes())
        if settings.tokenizer:
            name = str(tokenizer or settings.tokenizer)
            vocabulary = Repository.open(name, None, holding=TOKENIZER_CONFIG)
        elif adapter:
            # An adapter's own tokenizer has the template that it was trained with.
            tuned = Repository.open(adapter, None, holding=CONFIG_FILE)
            vocabulary = tuned if tuned.file(TOKENIZER_CONFIG) else repository
            end_tokens = notes.end_tokens
        base = Repository(settings.name, settings.revision) if folder else repository
        notes.check_base(settings, base, repository)
        if settings.chat_template and not chat_template:
            chat_template = template_files.named(settings.chat_template)
        config = repository.json("config.json")
        model = cls(settings, repository, config, vocabulary, base, chat_template, end_tokens)
        return replace(model, quantizes_experts=notes.quantizes_experts or notes.quantize == "none")

    def dated(self, date: str | None) -> Self:
        is_same = date in (None, self.template_date)
        return self if is_same else replace(self, template_date=str(date))

    @property
    def notes(self) -> dict[str, Any]:
        """What an adapter has to know of the model that it is trained on, as fields of `Notes`."""
        return {
            "quantize": self.settings.quantize,
            "quantizes_experts": self.quantizes_experts,
            "dtype": self.settings.dtype,
            "base_model": self.base.name,
            "base_revision": self.base.revision,
            "base_weights": fingerprints.of_weights(self.repository),
        }

    @property
    def type(self) -> str:
        return str(self.config.get("model_type"))

    @property
    def family(self) -> Family:
        return family_of(self.config)

    @property
    def is_encoder(self) -> bool:
        if self.family.is_encoder:
            return not self.config.get("is_decoder")
        return any(kind.endswith("ForMaskedLM") for kind in self.config.get("architectures") or ())

    @property
    def is_multimodal(self) -> bool:
        """Whether the checkpoint is of the class that holds a language model beside encoders."""
        # Without torch, `from transformers.models.auto import modeling_auto` gives a placeholder.
        from transformers.models.auto.modeling_auto import (
            MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
        )

        known = MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
        is_named = known.get(self.type) in (self.config.get("architectures") or ())
        return is_named or "language_model" in self.family.layers_path

    @property
    def width(self) -> int | None:
        return self.size("hidden_size", "n_embd", "d_model", "dim")

    @property
    def text_settings(self) -> dict[str, Any]:
        """What config.json says of the language model."""
        return {**self.family.defaults, **(self.config.get("text_config") or self.config)}

    @property
    def text_config(self) -> TextConfig:
        return TextConfig(self.text_settings)

    def size(self, *keys: str) -> int | None:
        """The first of these that config.json gives for the language model."""
        return self.text_config.size(*keys) or None

    def load_config(self) -> Any:
        """transformers' view of config.json, with the family's defaults filled in."""
        from transformers import AutoConfig

        return self.load_with(AutoConfig, "configuration")

    @property
    def labels(self) -> tuple[str, ...]:
        """Empty unless the model is a classifier already."""
        kinds = self.config.get("architectures") or ()
        if not any(kind.endswith("ForSequenceClassification") for kind in kinds):
            return ()
        # transformers leaves its default out of the file.
        count = self.config.get("num_labels", 2)
        names = self.config.get("id2label") or {str(n): f"LABEL_{n}" for n in range(count)}
        return tuple(str(names[number]) for number in sorted(names, key=int))

    @cached_property
    def tokenizer(self) -> Any:
        from tokenizers import AddedToken

        tokenizer = self._load_tokenizer(self.vocabulary)
        added = [AddedToken(text, normalized=False) for text in self.settings.add_tokens]
        tokenizer.add_tokens(added)
        tokenizer.chat_template = self.chat_template or tokenizer.chat_template
        return tokenizer

    @cached_property
    def new_tokens(self) -> range:
        """The tokens that the tokenizer has and the model's own has not."""
        if self.vocabulary == self.repository and not self.settings.add_tokens:
            return range(0)
        known = self._loaded_config.vocab_size
        if self.repository.file(TOKENIZER_CONFIG):
            own = self._load_tokenizer(self.repository).get_vocab()
            ours = self.tokenizer.get_vocab()
            known = len(own)
            if moved := sum(ours.get(token) != number for token, number in own.items()):
                notice(
                    f"The tokenizer lacks or renumbers {moved:,} of the model's own {known:,} "
                    "tokens. Only lora.rank=0 trains their embeddings."
                )
        # A table may have spare rows, or, as Gemma's does, lack the tokenizer's last token.
        size = len(self.tokenizer)
        return range(min(known, self._loaded_config.vocab_size), size) if size > known else range(0)

    @property
    def embeddings(self) -> int:
        """The rows of the embedding table, once it has room for the new tokens."""
        return int(max(self._loaded_config.vocab_size, self.new_tokens.stop))

    @property
    def context(self) -> int:
        return getattr(self._loaded_config, "max_position_embeddings", None) or sys.maxsize

    def ensure_padding(self) -> None:
        """Trainers and transformers' classifiers need a pad token to batch."""
        if self.tokenizer.pad_token is None:
            self.tokenizer.pad_token = self.tokenizer.eos_token

    def load_encoder(
        self, max_length: int | None, template_kwargs: Mapping[str, Any] | None = None
    ) -> ChatEncoder:
        """The tokenizer, with what it needs to know of the model."""
        tokenizer = self.tokenizer
        generation = self.repository.json("generation_config.json")
        ends = generation.get("eos_token_id", getattr(self._loaded_config, "eos_token_id", None))
        return ChatEncoder(
            tokenizer,
            end_tokens=[*([ends] if isinstance(ends, int) else ends or []), *self.end_tokens],
            max_length=max_length,
            context=self.context,
            embeddings=self.embeddings,
            new_tokens=self.new_tokens,
            template_kwargs=template_kwargs,
            template_date=self.template_date,
        )

    @cached_property
    def _loaded_config(self) -> Any:
        return self.load_config().get_text_config()

    def _load_tokenizer(self, source: Repository) -> Any:
        from transformers import AutoTokenizer

        # transformers goes on without any of these that the hub fails to give.
        settings = source.json(TOKENIZER_CONFIG)
        source.file("special_tokens_map.json", needed="eos_token" not in settings)
        source.file("added_tokens.json", needed=not source.file("tokenizer.json"))
        template = template_files.of_repository(source)
        tokenizer = self.load_with(AutoTokenizer, "tokenizer", source)
        tokenizer.chat_template = tokenizer.chat_template or template
        # With no tokenizer files, transformers makes an empty tokenizer of the model's class.
        if set(tokenizer.encode("a", add_special_tokens=False)) <= set(tokenizer.all_special_ids):
            raise ModelError(f"{source.name} has no tokenizer.\n  Name one in model.tokenizer.")
        return tokenizer

    def load_with(
        self, loader: Any, what: str, source: Repository | None = None, **arguments: Any
    ) -> Any:
        """Call one of transformers' `from_pretrained` methods."""
        source = source or self.repository
        arguments["trust_remote_code"] = self.settings.trust_remote_code
        try:
            # By name, transformers would ask a silent hub for each optional file for 23 seconds,
            # some of them despite `local_files_only`.
            if copy := source.offline_copy():
                with contextlib.suppress(OSError):
                    loaded = loader.from_pretrained(copy, **arguments)
                    # The weights come with a report. PEFT names an adapter's base by this.
                    (loaded[0] if isinstance(loaded, tuple) else loaded).name_or_path = source.name
                    return loaded
            return loader.from_pretrained(source.name, **source.loading_arguments(), **arguments)
        except Exception as error:  # Each library on the way has errors of its own.
            if is_out_of_memory(error):
                raise
            transformers_version.check_cause(error, self.base.name, self.config)
            advice = (
                "If you trust its authors, set model.trust_remote_code."
                if "trust_remote_code" in str(error)
                else "It has to be a complete model that transformers can load."
            )
            advice += " If the hub is failing, try again later." * (not source.is_local)
            raise ModelError(
                f"Cannot load the {what} of {source.name}: {in_one_line(error)}\n  {advice}"
            ) from error


def _base_of(adapter: str, settings: ModelConfig) -> ModelConfig | None:
    if "name" in settings.model_fields_set:
        return None
    stored = Repository.open(adapter, None, holding=CONFIG_FILE).json(CONFIG_FILE)
    name, revision = stored.get("base_model_name_or_path"), stored.get("revision")
    base = {"name": name, "revision": settings.revision or revision}
    return settings.model_copy(update=base) if name else None
