"""Recognises text that a template has been applied to, by what it writes before an answer."""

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


def find_marker(texts: Sequence[object]) -> str | None:
    """The one that the most texts have, if more than half do."""
    counts = {
        marker: sum(isinstance(text, str) and marker in text for text in texts)
        for marker in _MARKERS
    }
    commonest = max(counts, key=counts.__getitem__)
    return commonest if 2 * counts[commonest] > len(texts) else None
