"""Which files of an output folder go to its bucket and come back, and in what order."""

import contextlib
import os
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from remotetune import pending_job
from remotetune.errors import OutputError
from remotetune.recipes.messages.notices import notice
from remotetune.recipes.output import checkpoint, directory
from remotetune.recipes.output.bucket import Bucket
from remotetune.recipes.output.directory import CONFIG, MERGED, RUN_FILES, SUMMARY, OutputFolder

# A later call may add the merged model to a finished run, so that has a last file of its own.
_MERGE_MARKER = f"{MERGED}/config.json"


def fetch(folder: OutputFolder, identity: Mapping[str, Any], *, checkpoints: bool) -> None:
    """Copy this run's result from the bucket, or else its checkpoints. Refuse another's."""
    if not folder.bucket or not (names := _in_bucket(folder, identity)):
        return
    saved = [name for name in names if name.startswith(f"{checkpoint.FOLDER}/")]
    if _MERGE_MARKER not in names:  # Its upload broke off.
        names = [name for name in names if not name.startswith(f"{MERGED}/")]
    if SUMMARY in names:
        folder.bucket.pull(sorted(set(names) - set(saved), key=_upload_order))
    elif checkpoints:
        whole = [name for name in saved if f"{os.path.dirname(name)}/{checkpoint.STATE}" in saved]
        folder.bucket.pull([CONFIG, *whole])


def publish(folder: OutputFolder) -> None:
    """Bring the bucket up to date, apart from its checkpoints."""
    if not folder.bucket:
        return
    tops = {*RUN_FILES, "wandb"} - {checkpoint.FOLDER}
    files = (path for top in tops for path in (folder.path / top, *(folder.path / top).rglob("*")))
    names = [
        name
        for path in files
        if path.is_file() and "/." not in (name := path.relative_to(folder.path).as_posix())
    ]
    try:
        # A resumed run writes its events anew.
        stale = {x for x in folder.bucket.names() if x.startswith(f"{directory.TENSORBOARD}/")}
        folder.bucket.push(sorted(names, key=_upload_order))
        folder.bucket.remove(stale.difference(names))
    except OutputError as error:
        raise OutputError(f"{error}\n  The run's files are kept in {folder.path}.") from None


def publish_checkpoint(folder: OutputFolder, path: Path) -> None:
    assert folder.bucket
    names = (file.relative_to(folder.path).as_posix() for file in path.iterdir())
    folder.bucket.push(sorted(names, key=_upload_order))


def prune(folder: OutputFolder, newest: int, keep: int) -> None:
    """Keep whole checkpoints up to `newest`. A later one was passed over as damaged."""
    assert folder.bucket
    steps = {
        name: step
        for name in folder.bucket.names()
        if name.startswith(f"{checkpoint.FOLDER}/")
        and (step := checkpoint.step_of(name.split("/")[1])) is not None
    }
    whole = {step for name, step in steps.items() if name.endswith(f"/{checkpoint.STATE}")}
    kept = sorted(step for step in whole if step <= newest)[-keep:]
    stale = (name for name, step in steps.items() if step not in kept)
    folder.bucket.remove(sorted(stale, key=_upload_order, reverse=True))


def try_publishing(folder: OutputFolder) -> None:
    try:
        publish(folder)
    except OutputError as error:
        notice(f"Warning: {error}")


def check_output(folder: OutputFolder, identity: Mapping[str, Any]) -> None:
    """As `fetch` and `OutputFolder.check` refuse, without bringing anything here."""
    if SUMMARY in _in_bucket(folder, identity) or folder.is_finished(identity):
        notice(f"{folder.location} holds this run, finished. It would not be trained again.")


def begun(folder: OutputFolder) -> dict[str, Any] | None:
    """The config.json of a run there that has a checkpoint."""
    if not folder.bucket:
        return folder.read(CONFIG) if folder.checkpoints.newest_first() else None
    if not any(name.startswith(f"{checkpoint.FOLDER}/") for name in folder.bucket.names()):
        return None
    with _with_config(folder.bucket) as copy:
        return dict(copy.read(CONFIG))


def inherits(folder: OutputFolder) -> bool:
    """Whether the run takes its parent's settings. One that began without them does not."""
    with contextlib.suppress(OSError, ValueError, KeyError, TypeError):  # It is refused later.
        if folder.bucket and CONFIG in folder.bucket.names():
            with _with_config(folder.bucket) as copy:
                stored = copy.read(CONFIG)
        else:
            stored = folder.read(CONFIG if (folder.path / CONFIG).exists() else pending_job.NAME)
        return bool(stored["identity"].get("inherits"))
    return True


def _in_bucket(folder: OutputFolder, identity: Mapping[str, Any]) -> list[str]:
    """This run's files there."""
    if not folder.bucket:
        return []
    names = [name for name in folder.bucket.names() if name.partition("/")[0] in RUN_FILES]
    if names and CONFIG not in names:
        raise folder.foreign_file_error(names[0].partition("/")[0])
    if names:
        with _with_config(folder.bucket) as copy:
            copy.check_same_run(identity)
    return names


@contextlib.contextmanager
def _with_config(source: Bucket) -> Iterator[OutputFolder]:
    """A temporary copy of the bucket that has its config.json alone."""
    with tempfile.TemporaryDirectory() as tmp:
        bucket = Bucket(source.url, Path(tmp))
        bucket.pull([CONFIG])
        yield OutputFolder(Path(tmp), bucket)


def _upload_order(name: str) -> tuple[int, str]:
    """A bucket has no renaming, so a file that marks others as complete goes after them."""
    places = {CONFIG: 0, _MERGE_MARKER: 2, SUMMARY: 3}
    return places.get(name, 2 if name.endswith(f"/{checkpoint.STATE}") else 1), name
