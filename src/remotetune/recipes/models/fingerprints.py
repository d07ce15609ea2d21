"""Tells whether a local model has changed. A hub model has its commit for that, and gets None."""

import hashlib
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from remotetune.cores import usable_cores
from remotetune.recipes.data import cache
from remotetune.recipes.files.hub import Repository

_SAMPLED_BYTES = 2**25
_WEIGHTS = (".safetensors", ".bin")
_TRAINERS_OWN = ("training_args", "optimizer", "scheduler", "adapter_")
_TOKENIZER = (
    *("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"),
    *("tokenizer.model", "vocab.json", "vocab.txt", "merges.txt"),
    *("chat_template.jinja", "generation_config.json"),
)


def of_weights(model: Repository) -> str | None:
    """Of every byte."""
    if not model.is_local:
        return None
    paths = (path for path in sorted(Path(model.name).iterdir()) if path.suffix in _WEIGHTS)
    return _of_files(path for path in paths if not path.name.startswith(_TRAINERS_OWN))


def of_tokenizer(source: Repository) -> str | None:
    return _of_files(filter(None, map(source.file, _TOKENIZER))) if source.is_local else None


def sampled(model: Repository) -> str | None:
    """Of config.json and the middle of each file of weights. Older runs have only this one."""
    if not model.is_local:
        return None
    total = hashlib.sha256()
    for path in sorted(Path(model.name).iterdir()):
        if path.name == "config.json" or path.suffix in _WEIGHTS:
            with path.open("rb") as file:
                file.seek(max(0, path.stat().st_size - _SAMPLED_BYTES) // 2)
                total.update(file.read(_SAMPLED_BYTES))
    return f"content {total.hexdigest()[:16]}"


def of_text(text: str) -> str:
    return f"content {hashlib.sha256(text.encode()).hexdigest()[:16]}"


def _of_files(paths: Iterable[Path]) -> str:
    with ThreadPoolExecutor(min(8, usable_cores())) as threads:
        return of_text("".join(threads.map(_digest, paths)))


def _digest(path: Path) -> str:
    """A large file is read again only once it is written to, which no program can hide in ctime."""

    def read() -> str:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()

    def fill(folder: Path) -> None:
        (folder / "sha256").write_text(read())

    if (status := path.stat()).st_size <= _SAMPLED_BYTES:
        return read()
    key = [str(path.resolve()), status.st_size, status.st_mtime_ns, status.st_ctime_ns]
    return (cache.entry("digest", key, fill) / "sha256").read_text()
