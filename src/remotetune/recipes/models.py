"""What can be known of a model without its weights."""

import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from remotetune.errors import ModelError
from remotetune.recipes.adapter import CONFIG_FILE
from remotetune.recipes.config import ModelConfig
from remotetune.recipes.data.tokenize import Codec
from remotetune.recipes.hub import Repository
from remotetune.recipes.memory import is_out_of_memory

_TOKENIZER_FILE = "tokenizer_config.json"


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

    @classmethod
    def open(
        cls,
        settings: ModelConfig,
        adapter: str | None = None,
        *,
        folder: Path | None = None,
        tokenizer: Path | None = None,
    ) -> Self:
        """`folder` and `tokenizer` stand in for the folders that `settings` name."""
        repository = vocabulary = Repository.open(
            str(folder or settings.name), settings.revision, holding="config.json"
        )
        if settings.tokenizer:
            vocabulary = Repository.open(
                str(tokenizer or settings.tokenizer), None, holding=_TOKENIZER_FILE
            )
        elif adapter:
            # An adapter's own tokenizer has the template that it was trained with.
            tuned = Repository.open(adapter, None, holding=CONFIG_FILE)
            vocabulary = tuned if tuned.file(_TOKENIZER_FILE) else repository
        base = Repository(settings.name, None) if folder else repository
        return cls(settings, repository, repository.json("config.json"), vocabulary, base)

    @property
    def type(self) -> str:
        return str(self.config.get("model_type"))

    @property
    def width(self) -> int | None:
        config = self.config.get("text_config") or self.config
        sizes = (config.get(key) for key in ("hidden_size", "n_embd", "d_model"))
        return next((size for size in sizes if isinstance(size, int)), None)

    def load_config(self) -> Any:
        """transformers' view of config.json, with the family's defaults filled in."""
        from transformers import AutoConfig

        return self.load_with(AutoConfig, "configuration")

    def load_codec(self, max_length: int) -> Codec:
        """The tokenizer, with what it needs to know of the model."""
        from transformers import AutoTokenizer

        source = self.vocabulary
        tokenizer = self.load_with(AutoTokenizer, "tokenizer", source)
        # With no tokenizer files, transformers makes an empty tokenizer of the model's class.
        if not set(tokenizer.encode("a", add_special_tokens=False)) - set(
            tokenizer.all_special_ids
        ):
            raise ModelError(f"{source.name} has no tokenizer.\n  Name one in model.tokenizer.")
        config = self.load_config().get_text_config()
        generation = self.repository.json("generation_config.json")
        ends = generation.get("eos_token_id", getattr(config, "eos_token_id", None))
        return Codec(
            tokenizer,
            end_tokens=[ends] if isinstance(ends, int) else ends or [],
            max_length=max_length,
            context=getattr(config, "max_position_embeddings", None) or sys.maxsize,
            embeddings=config.vocab_size,
        )

    def load_with(
        self, loader: Any, what: str, source: Repository | None = None, **arguments: Any
    ) -> Any:
        """Call one of transformers' `from_pretrained` methods."""
        source = source or self.repository
        try:
            return loader.from_pretrained(
                source.name,
                trust_remote_code=self.settings.trust_remote_code,
                **source.loading_arguments(),
                **arguments,
            )
        except Exception as error:  # Each library on the way has errors of its own.
            if is_out_of_memory(error):
                raise
            reason = " ".join(str(error).split())[:300]
            advice = (
                "If you trust its authors, set model.trust_remote_code."
                if "trust_remote_code" in str(error)
                else "It has to be a complete causal language model that transformers can load."
            )
            raise ModelError(
                f"Cannot load the {what} of {source.name}: {reason}\n  {advice}"
            ) from error
