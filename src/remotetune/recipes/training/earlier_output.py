"""Finds the folder in which an earlier attempt of the same call has worked."""

import contextlib
import glob
import os
import shutil
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from remotetune import pending_job, urls
from remotetune.env_vars import job_work_folders, rank_and_world_size
from remotetune.errors import OutputError
from remotetune.recipes.config.sections import ON_HOST
from remotetune.recipes.output.directory import CONFIG, RUN_FILES, STAMP, SUMMARY, OutputFolder
from remotetune.recipes.output.run_identity import differences
from remotetune.recipes.planning.run_spec import RunSpec

# A run that is tried on other hardware is a new one, unless its output is named.
_HARDWARE_KEYS = ("target", "accelerator", "device")
# The folders that the recipes of this process have had.
_used: set[Path] = set()


def for_recipe(run: RunSpec, new: OutputFolder) -> OutputFolder:
    """The folder to resume in, or else `new`."""
    if new.bucket or rank_and_world_size()[0]:  # The main rank alone has the output.
        return new
    if run.config.output:
        _take_from_earlier_attempt(new.path)
        return new
    folder = next((each for each in siblings(new) if _can_resume(run, each)), new)
    _used.add(folder.path)
    return folder


def siblings(new: OutputFolder) -> Iterator[OutputFolder]:
    """The folders that earlier calls were given in place of `new`, oldest first."""
    stem = new.path.name.rsplit("-", 3)[0]
    for path in sorted(new.path.parent.glob(f"{glob.escape(stem)}-{STAMP}")):
        yield new.at(path)


def first_free(
    folders: Iterable[OutputFolder], new: OutputFolder, held: contextlib.ExitStack
) -> OutputFolder:
    """The first that no other call has locked, or else `new`. `held` gets its lock."""
    for folder in folders:
        with contextlib.suppress(OutputError):
            held.enter_context(folder.locked())
            return folder
    held.enter_context(new.locked())
    return new


def call_of(run: RunSpec) -> dict[str, Any]:
    """As much of a config.json as `is_same_call` reads."""
    config = run.config
    return {
        **{key: getattr(config, key) for key in _HARDWARE_KEYS},
        "engine": run.engine,
        "output": _url(config.output),
        "data": {"path": _on_host(config.data.path)},
        "identity": run.identity,
    }


def is_same_call(run: RunSpec, stored: Mapping[str, Any]) -> bool:
    config = run.config
    return (
        all(stored[key] == getattr(config, key) for key in _HARDWARE_KEYS)
        and config.engine in ("auto", stored["engine"])
        and _url(stored["output"]) == _url(config.output)
        and _on_host(stored["data"]["path"]) == _on_host(config.data.path)
        and not differences(stored["identity"], run.identity)
    )


def is_resumable(run: RunSpec, folder: OutputFolder) -> bool:
    """Whether this run has left something to resume from there."""
    if (folder.path / SUMMARY).exists():
        is_stopped = folder.lacks_merge(run.config)
    else:
        is_stopped = bool(folder.checkpoints.newest_first())
    return is_stopped and _holds(run, folder)


def _can_resume(run: RunSpec, folder: OutputFolder) -> bool:
    # A job's new attempt calls its recipes again, also those that had finished.
    was_finished = len(job_work_folders()) > 1 and folder.path not in _used and _holds(run, folder)
    is_pending = (folder.path / pending_job.NAME).exists()
    if is_pending or not (was_finished or is_resumable(run, folder)):
        return False
    with contextlib.suppress(OutputError), folder.locked():
        return True
    return False


def _holds(run: RunSpec, folder: OutputFolder) -> bool:
    with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
        stored = folder.read(CONFIG)
        return is_same_call(run, stored) and stored["merge"] == run.config.merge
    return False


def _take_from_earlier_attempt(path: Path) -> None:
    """Each attempt of a job works in a new copy of the project, where `output="run"` is empty."""
    current, *earlier = job_work_folders() or [path]
    if earlier and path.is_relative_to(current) and not (path / CONFIG).exists():
        left = (top / path.relative_to(current) for top in earlier)
        if found := next((each for each in left if (each / CONFIG).exists()), None):
            os.makedirs(path, exist_ok=True)
            for name in RUN_FILES:  # The config.json is last.
                if (found / name).exists() and not (path / name).exists():
                    shutil.move(found / name, path / name)


def _url(output: str | None) -> str | None:
    return urls.redacted(output) if output and "://" in urls.without_file_scheme(output) else None


def _on_host(path: object) -> str | None:
    """The content of such data is in no identity here."""
    return str(path) if str(path).startswith(ON_HOST) else None
