"""Writes a folder or a file beside its place and renames it in, so that it is whole or absent."""

import contextlib
import os
import shutil
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from remotetune import urls
from remotetune.errors import OutputError

# The one subfolder that a tokenizer may be saved with.
_TEMPLATES = "additional_chat_templates"
_OR_OVERWRITE = "Choose another output, or replace it with overwrite=True or --overwrite."


def holds_weights(folder: Path, *patterns: str) -> bool:
    """Whether this is the folder of a model or an adapter, with weights in such files."""
    described = any((folder / name).is_file() for name in ("config.json", "adapter_config.json"))
    return described and any(any(folder.glob(pattern)) for pattern in patterns)


def _is_model(folder: Path) -> bool:
    has_more = any(entry.is_dir() and entry.name != _TEMPLATES for entry in folder.iterdir())
    return not has_more and holds_weights(folder, "*.safetensors", "*.bin")


@contextlib.contextmanager
def writing(
    output: str | os.PathLike[str],
    *,
    overwrite: bool,
    inputs: Iterable[str | None] = (),
    is_replaceable: Callable[[Path], bool] = _is_model,
) -> Iterator[tuple[Path, Path]]:
    """Gives the folder to fill, and what it will be called. `inputs` are never replaced."""
    final = _local(output, "folder")
    sources = [Path(os.path.expanduser(path)).resolve() for path in inputs if path]
    _check_folder(final, overwrite, sources, is_replaceable)
    old = _beside(final, "old")
    with _scratch(final) as partial:
        yield partial, final
        if overwrite and final.exists():
            final.rename(old)
        partial.replace(final)
    shutil.rmtree(old, ignore_errors=True)


@contextlib.contextmanager
def writing_file(
    output: str | os.PathLike[str], *, overwrite: bool, is_replaceable: Callable[[Path], bool]
) -> Iterator[tuple[Path, Path]]:
    """Gives the file to write, in a folder that is removed afterwards, and what it will be."""
    final = _local(output, "file")
    with _scratch(final) as folder:
        _check_file(final, overwrite, is_replaceable)
        yield folder / final.name, final
        # A rename would replace a file that has been put there in the meantime.
        _check_file(final, overwrite, is_replaceable)
        (folder / final.name).replace(final)


def _local(output: str | os.PathLike[str], kind: str) -> Path:
    name = urls.without_file_scheme(os.fspath(output))
    if "://" in name:
        raise OutputError(f"The output is a URL, {urls.redacted(name)}.\n  Name a {kind} here.")
    final = Path(os.path.expanduser(name)).resolve()
    if kind == "file" and os.path.isdir(final):
        raise OutputError(f"{final} is a folder.\n  Name a file as the output.")
    return final


def _beside(final: Path, kind: str) -> Path:
    return final.with_name(f".{final.name}.{kind}-{os.urandom(4).hex()}")


@contextlib.contextmanager
def _scratch(final: Path) -> Iterator[Path]:
    folder = _beside(final, "new")
    try:
        folder.mkdir(parents=True)
        yield folder
    except OSError as error:
        raise OutputError(
            f"Cannot write {final}: {error}\n  Make room, or choose another."
        ) from None
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def _check_folder(
    final: Path, overwrite: bool, inputs: list[Path], is_replaceable: Callable[[Path], bool]
) -> None:
    if final.is_file():
        raise OutputError(f"{final} is a file.\n  Choose another output.")
    if not final.is_dir() or not any(final.iterdir()):
        return
    if any(path.is_relative_to(final) for path in inputs if path.exists()):
        raise OutputError(f"{final} holds the model or the adapter.\n  Choose another output.")
    if not overwrite:
        raise OutputError(f"{final} is not empty.\n  {_OR_OVERWRITE}")
    if not is_replaceable(final) or final == Path.cwd():
        raise OutputError(
            f"{final} is not just an earlier model, so it is not replaced.\n"
            "  Choose another output."
        )


def _check_file(final: Path, overwrite: bool, is_replaceable: Callable[[Path], bool]) -> None:
    if not final.exists():
        return
    if not (final.is_file() and is_replaceable(final)):
        raise OutputError(
            f"{final} is not an earlier export, so it is not replaced.\n  Choose another output."
        )
    if not overwrite:
        raise OutputError(f"{final} exists.\n  {_OR_OVERWRITE}")
