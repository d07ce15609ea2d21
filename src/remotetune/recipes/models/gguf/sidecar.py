"""The template file beside an adapter's GGUF, since llama-server reads none from an adapter."""

import re
import shlex
from collections.abc import Mapping
from pathlib import Path

from remotetune.recipes.models.gguf import header
from remotetune.recipes.models.gguf.prompting import TEMPLATE_KEY

SUFFIX = ".jinja"
_OPENING = "{#- For llama-server: --temp 0"
_FLAGS = re.compile(r"\{#- For llama-server: (.*?) -#\}")


def with_flags(template: str, overrides: Mapping[str, bool | int]) -> str:
    """After a comment with the flags that stand for a merged file's metadata."""
    pairs = (f"{key}={type(value).__name__}:{value}".lower() for key, value in overrides.items())
    flags = f" --override-kv {','.join(pairs)}" if overrides else ""
    return f"{_OPENING}{flags} -#}}\n{template}"


def is_sidecar(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(len(_OPENING)) == _OPENING.encode()


def extract(adapter: Path, path: Path) -> None:
    path.write_bytes(header.leading_strings(adapter)[TEMPLATE_KEY].encode())


def command(adapter: Path, template: Path) -> str:
    found = _FLAGS.match(template.read_text("utf-8"))
    files = shlex.join(["--lora", str(adapter), "--chat-template-file", str(template)])
    return f"llama-server --model BASE.gguf {files} {found[1] if found else ''}"
