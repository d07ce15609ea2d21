"""A model's tokenizer without transformers, which the core lacks and which is slow to import.

It reads tokenizer.json as it is written. transformers rebuilds some tokenizers, so a row's count
of tokens may differ a little from that of training.
"""

import functools
import json
import re
from collections.abc import Sequence
from dataclasses import fields
from functools import cached_property
from importlib.util import find_spec
from types import SimpleNamespace
from typing import Any

from remotetune.errors import ModelError
from remotetune.recipes.files.hub import Repository
from remotetune.recipes.models import template_files
from remotetune.recipes.models.model_info import Model

_FILE = "tokenizer.json"
_ROLES = ("bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token")
# Where older repositories leave these to the defaults of transformers' classes.
_USUAL = {"eos_token": ("<|endoftext|>", "</s>"), "pad_token": ("[PAD]", "<pad>")}


def without_transformers(model: Model) -> Model | None:
    """The model itself if only transformers reads its tokenizer, or None if that is missing too."""
    if all(source.file(_FILE) for source in {model.vocabulary, _own_vocabulary(model)}):
        return _StandaloneModel(*(getattr(model, field.name) for field in fields(model)))
    return model if find_spec("transformers") else None


def _own_vocabulary(model: Model) -> Repository:
    is_other = model.vocabulary != model.repository
    has_own = is_other and model.repository.file(template_files.TOKENIZER_CONFIG)
    return model.repository if has_own else model.vocabulary


class _StandaloneModel(Model):
    @cached_property
    def _loaded_config(self) -> Any:
        return SimpleNamespace(
            vocab_size=self.size("vocab_size") or len(self.tokenizer),
            max_position_embeddings=self.size("max_position_embeddings", "n_positions"),
            eos_token_id=self.text_settings.get("eos_token_id"),
        )

    def _load_tokenizer(self, source: Repository) -> Any:
        return StandaloneTokenizer(source)


class StandaloneTokenizer:
    """The part of a transformers tokenizer that rows are encoded with."""

    def __init__(self, source: Repository) -> None:
        from tokenizers import Tokenizer

        path = source.file(_FILE)
        try:
            self.backend_tokenizer = backend = Tokenizer.from_file(str(path))
        except Exception as error:  # The library has no class of its own for these.
            raise ModelError(
                f"Cannot load the tokenizer of {source.name}: {error}\n  Fetch or save it again."
            ) from None
        backend.no_padding()
        backend.no_truncation()
        settings = source.json(template_files.TOKENIZER_CONFIG)
        if "added_tokens_decoder" not in settings:
            is_needed = "eos_token" not in settings
            settings = source.json("special_tokens_map.json", needed=is_needed) | settings
        extra = settings.get("extra_special_tokens")
        settings |= extra if isinstance(extra, dict) else {}
        self._roles = {*_ROLES, *(key for key in settings if re.fullmatch(r"[a-z]+_token", key))}
        for role in self._roles:
            usual = (text for text in _USUAL.get(role, ()) if self._number(text) is not None)
            token = settings.get(role, next(usual, None))
            setattr(self, role, token["content"] if isinstance(token, dict) else token)
        self.model_max_length = int(settings.get("model_max_length") or 2**63)
        self.chat_template = template_files.of_repository(source)

    def __getattr__(self, name: str) -> int | None:
        if name.removesuffix("_id") not in _ROLES:
            raise AttributeError(name)
        return self._number(vars(self)[name.removesuffix("_id")])

    def __len__(self) -> int:
        return int(self.backend_tokenizer.get_vocab_size())

    def __call__(self, text: str, *, add_special_tokens: bool, **_: bool) -> dict[str, Any]:
        encoding = self.backend_tokenizer.encode(text, add_special_tokens=add_special_tokens)
        return {"offset_mapping": encoding.offsets}

    @cached_property
    def special_tokens_map(self) -> dict[str, str]:
        return {role: text for role in sorted(self._roles) if (text := getattr(self, role))}

    @property
    def added_tokens_decoder(self) -> dict[int, Any]:
        return dict(self.backend_tokenizer.get_added_tokens_decoder())

    def add_tokens(self, tokens: Sequence[Any]) -> None:
        self.backend_tokenizer.add_tokens(tokens)

    def get_vocab(self) -> dict[str, int]:
        return dict(self.backend_tokenizer.get_vocab())

    def encode(
        self, text: str, *, add_special_tokens: bool = True, max_length: int = 0, **_: bool
    ) -> list[int]:
        backend = self.backend_tokenizer
        if max_length:
            backend.enable_truncation(max_length)
        encoding = backend.encode(text, add_special_tokens=add_special_tokens)
        backend.no_truncation()
        return list(encoding.ids)

    def decode(self, ids: Sequence[int], skip_special_tokens: bool = False) -> str:
        return str(self.backend_tokenizer.decode(list(ids), skip_special_tokens))

    def get_chat_template(self, *, tools: Any) -> str:
        source = self.chat_template
        if isinstance(source, dict):
            source = source["tool_use" if tools and "tool_use" in source else "default"]
        return str(source)

    def apply_chat_template(
        self, messages: list[Any], *, tools: Any, chat_template: str | None = None, **variables: Any
    ) -> str:
        source = chat_template or self.get_chat_template(tools=tools)
        variables = {"messages": messages, "tools": tools, "documents": None} | variables
        return str(_compiled(source).render(self.special_tokens_map | variables))

    def _number(self, text: str | None) -> int | None:
        return self.backend_tokenizer.token_to_id(text) if text else None


@functools.cache
def _compiled(source: str) -> Any:
    """With what transformers offers a template, but for the clock, which `Dialect` sets."""
    import jinja2.sandbox

    def refuse(message: str) -> None:
        raise jinja2.TemplateError(message)

    def as_json(value: object, ensure_ascii: bool = False, **options: Any) -> str:
        return json.dumps(value, ensure_ascii=ensure_ascii, **options)

    sandbox = jinja2.sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    sandbox.filters["tojson"] = as_json
    sandbox.globals["raise_exception"] = refuse
    # This tag marks an answer and writes nothing, so any block that only scopes can replace it.
    template = sandbox.from_string(re.sub(r"(\{%[-+]?\s*(?:end)?)generation\b", r"\1with", source))
    template.globals = dict(template.globals)  # Jinja would flatten a ChainMap for each rendering.
    return template
