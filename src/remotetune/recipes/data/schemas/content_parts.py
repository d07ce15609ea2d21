"""Reads a message's content that comes in parts, as the vendors' APIs and LLaMA-Factory give it."""

import json
from dataclasses import dataclass, field
from typing import Any

from remotetune.recipes.data.schemas.cell_values import as_text, first_of
from remotetune.recipes.data.schemas.loss_flags import take_weight
from remotetune.recipes.data.schemas.media import is_media, not_text
from remotetune.recipes.data.schemas.tools import as_calls

_TEXTS = ("text", "input_text", "output_text", "refusal")
_THOUGHTS = (
    *("reasoning", "thinking", "reasoning_text", "summary_text"),
    *("reasoning.text", "reasoning.summary"),
)
_CALLS = ("tool_call", "tool_calls", "tool_use", "function_call", "functionCall", "toolUse")
_RESULTS = ("tool_result", "function_response", "functionResponse", "toolResult")
# These hold nothing that a model reads.
_OPAQUE = (
    "redacted_thinking",
    "reasoning.encrypted",
    "cachePoint",
    "thoughtSignature",
    "thought_signature",
)
# Vertex AI and Bedrock give a part no type, and name it by its key.
_KEYS = ("text", "json", "reasoningContent", *_CALLS, *_RESULTS, *_OPAQUE)
_PART_KEYS = {"type", "text", "value", "json", "annotations", "cache_control"}


@dataclass
class Parts:
    text: str = ""
    reasoning: str = ""
    calls: list[dict[str, Any]] = field(default_factory=list)
    # Each is a message of the tool's.
    results: list[dict[str, Any]] = field(default_factory=list)
    weights: list[float | None] = field(default_factory=list)


def read_parts(content: object) -> Parts:
    if not isinstance(content, list):
        return Parts(as_text(content))
    parts = Parts()
    for given in content:
        part = dict(given) if isinstance(given, dict) else {"text": given}
        parts.weights.append(take_weight(part))
        kind = _kind(part)
        value = first_of(part, kind, "text", "value", "content", "summary")
        if kind in _THOUGHTS or (kind in _TEXTS and part.get("thought")):
            parts.reasoning += read_parts(value).text
        elif kind == "reasoningContent" and isinstance(value, dict):
            parts.reasoning += read_parts([value.get("reasoningText") or value]).text
        elif kind in _TEXTS or kind == "json":
            parts.text += as_text(value)
        elif kind in _CALLS:
            parts.calls += as_calls(value or part)
        elif kind in _RESULTS:
            parts.results.append(_result(part[kind] if isinstance(part.get(kind), dict) else part))
        elif kind not in _OPAQUE:
            raise not_text(kind)
    return parts


def result_text(content: object) -> str:
    """A tool may return any JSON, which is not to be taken for parts."""
    if not isinstance(content, list):
        return as_text(content)
    if content and all(map(_is_part, content)):
        return read_parts(content).text
    return json.dumps(content, ensure_ascii=False, default=str)


def _is_part(item: object) -> bool:
    if not isinstance(item, dict) or ("type" not in item and len(item) != 1):
        return False
    kind = _kind(item)
    return is_media(kind) or (kind in (*_TEXTS, "json") and item.keys() <= _PART_KEYS)


def _kind(part: dict[str, Any]) -> str:
    named = (key for key in (*_KEYS, *part) if part.get(key) is not None)
    return str(part.get("type") or next(named, "text"))


def _result(given: dict[str, Any]) -> dict[str, Any]:
    known = {
        "name": given.get("name"),
        "tool_call_id": first_of(given, "tool_use_id", "toolUseId", "id"),
    }
    text = result_text(first_of(given, "response", "content"))
    return {"role": "tool", "content": text} | {key: one for key, one in known.items() if one}
