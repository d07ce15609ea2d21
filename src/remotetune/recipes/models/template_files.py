"""Reads a chat template from a file, or from a model's tokenizer files."""

import os
from pathlib import Path

from remotetune.encoding import decode
from remotetune.errors import ModelError
from remotetune.recipes.files.hub import Repository

# A tokenizer may have several, by name.
ChatTemplate = str | dict[str, str]

TOKENIZER_CONFIG = "tokenizer_config.json"
_LONGEST = 2**20


def named(location: str) -> ChatTemplate:
    """What `model.chat_template` names."""
    path = Path(os.path.expanduser(location))
    if "{%" in location or "{{" in location:
        raise ModelError(
            "model.chat_template holds a template's text.\n"
            "  Save it as a .jinja file, and name that."
        )
    if os.path.isfile(path) or path.suffix.lower() in (".jinja", ".jinja2", ".j2"):
        template: ChatTemplate | None = _read(path)
    else:
        template = of_repository(Repository.open(location, None, holding=TOKENIZER_CONFIG))
    if not template:
        raise ModelError(
            f"model.chat_template names {location}, which has no chat template.\n"
            "  Name a .jinja file, or a model that is tuned for chat."
        )
    return template


def of_repository(source: Repository) -> ChatTemplate | None:
    given = source.json(TOKENIZER_CONFIG).get("chat_template")
    if path := source.file("chat_template.jinja", needed=not given):
        return path.read_text("utf-8")
    return {one["name"]: one["template"] for one in given} if isinstance(given, list) else given


def _read(path: Path) -> str:
    try:
        if path.stat().st_size > _LONGEST:
            raise OSError(0, f"a template may have {_LONGEST:,} bytes")
        return decode(path.read_bytes())
    except (OSError, UnicodeError) as error:
        raise ModelError(
            f"Cannot read the chat template {path}: {getattr(error, 'strerror', error)}.\n"
            "  Name a .jinja file in UTF-8 as model.chat_template."
        ) from None
