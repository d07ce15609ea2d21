"""Recognizes text that a template has been applied to, by what it writes before an answer."""

from collections.abc import Sequence

# A longer one comes before any that it begins with.
_MARKERS = (
    "<|im_start|>assistant\n",
    "<start_of_turn>model\n",
    "<|start_header_id|>assistant<|end_header_id|>\n\n",
    "<|assistant|>\n",
    "<|assistant|>",
    "[/INST]",
    *(f"### {word}:{end}" for word in ("Response", "Assistant", "Answer") for end in ("\n", "")),
)
# What opens a turn that is no answer.
_OPENERS = (
    *("<|im_start|>", "<start_of_turn>", "<|start_header_id|>", "<|user|>", "<|system|>"),
    *("<s>[INST]", "<s> [INST]", "[INST]", "Below is an instruction that describes a task"),
    *(f"### {word}:" for word in ("Instruction", "Human", "User", "Question", "System")),
)


def find_breaks(text: str, starts: Sequence[int]) -> tuple[int, ...]:
    """Where another turn follows an answer. Only an opener that the first prompt has counts."""
    first = text[: starts[0]]
    openers = [opener for opener in _OPENERS if opener in first]
    breaks = []
    for start, limit in zip(starts, [*starts[1:], len(text)], strict=True):
        if found := [at for opener in openers if (at := text.find(opener, start, limit)) >= 0]:
            breaks.append(start + len(text[start : min(found)].rstrip()))
    return tuple(breaks)


def find_marker(texts: Sequence[object]) -> str | None:
    """The one that the most texts have, if more than half do."""
    counts = {
        marker: sum(isinstance(text, str) and marker in text for text in texts)
        for marker in _MARKERS
    }
    commonest = max(counts, key=counts.__getitem__)
    return commonest if 2 * counts[commonest] > len(texts) else None
