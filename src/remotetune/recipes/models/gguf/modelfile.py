"""Ollama's Modelfile, with a Go template that is made from what the Jinja one writes."""

import re
from collections.abc import Sequence
from pathlib import Path

from remotetune.recipes.data.templates.dialect import said
from remotetune.recipes.models.gguf.prompting import Prompting
from remotetune.recipes.models.gguf.refusal import refusal

NAME, WEIGHTS = "Modelfile", "model.gguf"

_SYSTEM, _CONTENT = "probesystemtext", "probecontenttext"
# Ollama gives its templates no function that trims.
_TRIM = """\
{{- define "trim" }}
  {{- if not . }}
  {{- else if eq (slice . 0 1) BLANKS }}{{ template "trim" slice . 1 }}
  {{- else if eq (slice . (len (slice . 1))) BLANKS }}
    {{- template "trim" slice . 0 (len (slice . 1)) }}
  {{- else }}{{ . }}
  {{- end }}
{{- end }}
""".replace("BLANKS", r'" " "\n" "\r" "\t"')
_TEMPLATE = """\
{{- $first := true }}
{{- range $index, $message := .Messages }}
  {{- $last := eq (len (slice $.Messages $index)) 1 }}
  {{- if eq .Role "user" }}
    {{- if and $first $last }}<only>
    {{- else if $first }}<first>
    {{- else if $last }}<last>
    {{- else }}<middle>
    {{- end }}
    {{- $first = false }}<question>
    {{- if $last }}<cue>{{ end }}
  {{- else if eq .Role "assistant" }}
    {{- if $last }}<cue>{{ else }}<between>{{ end }}<answer>
  {{- end }}
{{- end }}"""


def is_folder(folder: Path) -> bool:
    """Whether it holds an earlier export and nothing else."""
    return {entry.name for entry in folder.iterdir()} == {NAME, WEIGHTS}


def text(prompting: Prompting) -> str:
    """The system prompt is in the template, since SYSTEM cannot quote every text."""
    encoder = prompting.encoder
    ends = (encoder.decode([token]) for token in encoder.end_tokens)
    lines = [
        f"FROM ./{WEIGHTS}",
        f'TEMPLATE """{_go_template(prompting)}"""',
        # Without these, Ollama takes the stops of whichever template of its own looks nearest.
        *(f'PARAMETER stop "{end}"' for end in ends if re.fullmatch(r'[^"\s]+', end)),
        "PARAMETER temperature 0",
        "PARAMETER repeat_penalty 1",
    ]
    return "\n".join(lines) + "\n"


def _go_template(prompting: Prompting) -> str:
    default, explicit = _frames(prompting, None), _frames(prompting, _SYSTEM)
    trims = {role: _trims(prompting, role) for role in ("system", "user", "assistant")}

    def value(name: str, role: str) -> str:
        return f'{{{{ template "trim" {name} }}}}' if trims[role] else f"{{{{ {name} }}}}"

    slots = {"question": value(".Content", "user"), "answer": value(".Content", "assistant")}
    for name, usual in default.items():
        given = value("$.System", "system").join(map(_literal, explicit[name].split(_SYSTEM)))
        either = f"{{{{ if $.System }}}}{given}{{{{ else }}}}{_literal(usual)}{{{{ end }}}}"
        slots[name] = given if usual == explicit[name] else either
    body = re.sub(r"<(\w+)>", lambda found: slots[found[1]], _TEMPLATE)
    return _TRIM * any(trims.values()) + body


def _frames(prompting: Prompting, system: str | None) -> dict[str, str]:
    """What the template writes before each message's text, and after the last."""
    first, between, middle, _, last, cue = _around(prompting, system, 3) or [""] * 6
    only = (_around(prompting, system, 1) or [""])[0]
    for questions in (1, 2, 3, 4):
        inner = [between, middle] * (questions - 2)
        expected = [only, cue] if questions == 1 else [first, *inner, between, last, cue]
        if _around(prompting, system, questions) != expected:
            raise refusal(
                "the chat template frames each turn in its own way, which no template for Ollama "
                "is made for",
                "Use the format gguf, and llama-server.",
            )
    names = ("only", "first", "middle", "last", "between", "cue")
    return dict(zip(names, (only, first, middle, last, between, cue), strict=True))


def _around(prompting: Prompting, system: str | None, questions: int) -> Sequence[str] | None:
    """The texts around those of a conversation's turns. None unless each turn is there once."""
    roles = [*["user", "assistant"] * (questions - 1), "user"]
    turns = [said(role, _CONTENT) for role in roles]
    prompt = prompting.render([said("system", system), *turns] if system else turns)
    if prompting.adds_bos:  # Ollama would add a second.
        prompt = prompt.removeprefix(prompting.encoder.tokenizer.bos_token)
    parts = prompt.split(_CONTENT)
    return parts if len(parts) == len(roles) + 1 else None


def _trims(prompting: Prompting, role: str) -> bool:
    padded = f" {_CONTENT} "
    roles = ("system", "user", "assistant", "user")
    turns = [said(one, _SYSTEM) for one in roles]
    turns[max(n for n, one in enumerate(roles) if one == role)] = said(role, padded)
    bare = [turn | {"content": turn["content"].strip()} for turn in turns]
    return prompting.render(turns) == prompting.render(bare)


def _literal(text: str) -> str:
    """With no quotation mark, which could end the Modelfile's value, and nothing unprintable,
    which Ollama would drop from it."""
    named = {"\\": r"\\", '"': r"\x22", "\n": r"\n"}
    escaped = (named.get(x) or (x if x.isprintable() else rf"\U{ord(x):08x}") for x in text)
    return '{{ "' + "".join(escaped) + '" }}' if text else ""
