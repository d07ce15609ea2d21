"""How a server is to turn messages into the tokens that the model was trained on."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from remotetune.recipes.data.schemas.messages import Message
from remotetune.recipes.data.templates.dialect import ANSWER, NEXT, QUESTION, said
from remotetune.recipes.data.tokenize import ChatEncoder
from remotetune.recipes.models.gguf import jinja_template
from remotetune.recipes.models.gguf.refusal import USE_MERGE, refusal
from remotetune.recipes.models.gguf.vocabulary import Vocabulary

TEMPLATE_KEY = "tokenizer.chat_template"
_ASKED = [said("user", QUESTION)]
_PROBES = (_ASKED, [*_ASKED, said("assistant", ANSWER), said("user", NEXT)])
_SPELLS_A_TOKEN = (
    "the run's system prompt into other tokens, as it does if that spells a special token",
    "Change system and prompt_system in the result's remotetune.json.",
)


@dataclass(frozen=True)
class Prompting:
    encoder: ChatEncoder
    template: str
    # Whether the server puts the start token before a prompt. It drops the template's own then.
    adds_bos: bool
    # Whether it puts a space before each text between added tokens.
    adds_space: bool
    # The model's other templates, by name.
    alternatives: Mapping[str, str] = field(default_factory=dict)
    # Gives a message the form that the template reads.
    spelled: Callable[[Message], Message] = dict

    @property
    def metadata(self) -> Mapping[str, object]:
        return {
            TEMPLATE_KEY: self.template,
            **{f"{TEMPLATE_KEY}.{name}": text for name, text in self.alternatives.items()},
            "tokenizer.ggml.add_bos_token": self.adds_bos,
            "tokenizer.ggml.add_space_prefix": self.adds_space,
        }

    def render(self, messages: Sequence[Message]) -> str:
        text: str = self.encoder.tokenizer.apply_chat_template(
            list(map(self.spelled, messages)),
            chat_template=self.template,
            tokenize=False,
            add_generation_prompt=True,
        )
        return text


def for_text(encoder: ChatEncoder, vocabulary: Vocabulary) -> Prompting:
    template = jinja_template.for_text(encoder.tokenizer.bos_token if vocabulary.adds_bos else "")
    return Prompting(encoder, template, vocabulary.adds_bos, vocabulary.pre_tokenizer.adds_space)


def for_chat(
    encoder: ChatEncoder, vocabulary: Vocabulary, system: str | None, kwargs: Mapping[str, Any]
) -> Prompting:
    """Checked against the encoder, on a few conversations."""
    tokenizer = encoder.tokenizer
    given = tokenizer.chat_template
    sources = given if isinstance(given, dict) else {"default": given}
    # llama.cpp has a start token even if the tokenizer has none.
    variables = {"bos_token": "", **tokenizer.special_tokens_map, **kwargs}
    adds_bos = vocabulary.adds_bos and encoder.chat_prompt(_ASKED)[0] == tokenizer.bos_token_id

    def candidate(adds_space: bool, lead: str) -> Prompting:
        dialect = encoder.template.dialect
        templates = {
            name: jinja_template.for_chat(source, dialect, variables, system, lead)
            for name, source in sources.items()
        }
        default = templates.pop("default")
        return Prompting(encoder, default, adds_bos, adds_space, templates, dialect.spelled)

    def agrees(prompting: Prompting, sent: list[Message], trained: list[Message]) -> bool:
        ids = vocabulary.encode(prompting.render(sent), adds_space=prompting.adds_space)
        return ids == encoder.chat_prompt(trained)

    # SentencePiece puts its space after every added token, or only at the start of a prompt.
    spacings = [(True, ""), (False, ""), (False, " ")]
    spacings = spacings if vocabulary.pre_tokenizer.adds_space else [(False, "")]
    default, explicit = [said("system", system)] if system else [], [said("system", NEXT)]
    cause = "this chat template's text into other tokens", USE_MERGE
    for one in itertools.starmap(candidate, spacings):
        if all(agrees(one, explicit + turns, explicit + turns) for turns in _PROBES):
            if all(agrees(one, turns, default + turns) for turns in _PROBES):
                return one
            cause = _SPELLS_A_TOKEN if system else cause
    raise refusal(f"llama.cpp would turn {cause[0]}", cause[1])
