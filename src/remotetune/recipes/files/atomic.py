"""Writes a folder beside its place and renames it in, so that it is whole or absent."""

import contextlib
import os
import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path

from remotetune import urls
from remotetune.errors import OutputError

# The one subfolder that a tokenizer may be saved with.
_TEMPLATES = "additional_chat_templates"


def holds_weights(folder: Path, *patterns: str) -> bool:
    """Whether this is the folder of a model or an adapter, with weights in such files."""
    described = any((folder / name).is_file() for name in ("config.json", "adapter_config.json"))
    return described and any(any(folder.glob(pattern)) for pattern in patterns)


@contextlib.contextmanager
def writing(
    output: str | os.PathLike[str], *, overwrite: bool, inputs: Iterable[str | None] = ()
) -> Iterator[tuple[Path, Path]]:
    """Gives the folder to fill, and what it will be called. `inputs` are never replaced."""
    name = urls.without_file_scheme(os.fspath(output))
    if "://" in name:
        raise OutputError(f"The output is a URL, {urls.redacted(name)}.\n  Name a folder here.")
    final = Path(os.path.expanduser(name)).resolve()
    _check(final, overwrite, [Path(os.path.expanduser(path)).resolve() for path in inputs if path])
    partial, old = (
        final.with_name(f".{final.name}.{kind}-{os.urandom(4).hex()}") for kind in ("new", "old")
    )
    try:
        partial.mkdir(parents=True)
        yield partial, final
        if overwrite and final.exists():
            final.rename(old)
        partial.replace(final)
    except OSError as error:
        raise OutputError(
            f"Cannot write {final}: {error}\n  Make room, or choose another."
        ) from None
    finally:
        shutil.rmtree(partial, ignore_errors=True)
    shutil.rmtree(old, ignore_errors=True)


def _check(final: Path, overwrite: bool, inputs: list[Path]) -> None:
    if final.is_file():
        raise OutputError(f"{final} is a file.\n  Choose another output.")
    if not final.is_dir() or not any(final.iterdir()):
        return
    if any(path.is_relative_to(final) for path in inputs if path.exists()):
        raise OutputError(f"{final} holds the model or the adapter.\n  Choose another output.")
    if not overwrite:
        raise OutputError(
            f"{final} is not empty.\n"
            "  Choose another output, or replace it with overwrite=True or --overwrite."
        )
    has_more = any(entry.is_dir() and entry.name != _TEMPLATES for entry in final.iterdir())
    if has_more or not holds_weights(final, "*.safetensors", "*.bin") or final == Path.cwd():
        raise OutputError(
            f"{final} is not just an earlier model, so it is not replaced.\n"
            "  Choose another output."
        )
