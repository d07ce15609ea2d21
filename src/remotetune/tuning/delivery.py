"""An output folder here, and the job that is to deliver to it.

The folder names its job from before that starts until all that the job has done is there.
"""

import contextlib
import dataclasses
import hashlib
import os
import shutil
from collections.abc import Iterator, Mapping
from typing import Any

import filelock

from remotetune.errors import JobNotFoundError, TargetError, UnreachableError
from remotetune.execution.client.download import incoming_folder
from remotetune.execution.client.job import Job
from remotetune.execution.jobs import records
from remotetune.execution.jobs.protocol import JobStatus
from remotetune.recipes.messages.notices import notice
from remotetune.recipes.output import checkpoint
from remotetune.recipes.output.directory import (
    CONFIG,
    FORMAT_VERSION,
    JOB,
    METRICS,
    OTHER_SETTINGS,
    PROFILE,
    SUMMARY,
    TENSORBOARD,
    OutputFolder,
)
from remotetune.recipes.output.result import TuningResult
from remotetune.recipes.output.run_identity import differences
from remotetune.recipes.planning.run_spec import RunSpec
from remotetune.recipes.training import earlier_output

_STOPPED = (JobStatus.FAILED, JobStatus.CANCELLED)
# What a resumed run writes anew, so that the copies here are out of date.
_REWRITTEN = (METRICS, checkpoint.FOLDER, PROFILE, TENSORBOARD)


@contextlib.contextmanager
def one_call_at_a_time(folder: OutputFolder) -> Iterator[None]:
    """Of calls that start together, one starts the job and the others then find it."""
    place = folder.bucket.url.rstrip("/") if folder.bucket else os.path.realpath(folder.path)
    name = hashlib.sha256(os.fsencode(place)).hexdigest()[:16]
    with filelock.FileLock(records.private_folder("locks") / name):
        yield


def adopted(run: RunSpec, new: OutputFolder, held: contextlib.ExitStack) -> OutputFolder:
    """For a call that names no output: the folder of its run that stopped, or else `new`.

    It stays claimed while `held` does, which tells other calls that someone waits for it.
    """
    abandoned = (folder for folder in earlier_output.like(new) if _is_abandoned(run, folder))
    return earlier_output.first_free(abandoned, new, held)


def copy_of_bucket(run: RunSpec, new: OutputFolder) -> OutputFolder:
    """The folder whose job is at work for this bucket output, or else `new`.

    Once a job has ended, the bucket alone says what there is.
    """
    for folder in earlier_output.like(new):
        if (awaited := _awaited(folder)).get("output") == earlier_output.call_of(run)["output"]:
            job = _job(awaited, folder)
            with contextlib.suppress(UnreachableError):  # That is told when its turn comes.
                if job and job.status() == JobStatus.SUCCEEDED:
                    continue
            return folder
    return new


def expect(run: RunSpec, folder: OutputFolder, job_id: str, **facts: bool) -> None:
    """`launched` says that the job's submission is complete, and `detached` that nobody waits."""
    awaited = {"format_version": FORMAT_VERSION, "id": job_id, "replaces": _REWRITTEN, **facts}
    # A finished run's files are the user's, who may have edited them.
    awaited["keeps"] = (folder.path / SUMMARY).exists()
    folder.write(JOB, awaited | earlier_output.call_of(run))


def job_at_work(run: RunSpec, folder: OutputFolder) -> Job[TuningResult] | None:
    """The folder's job, unless it has stopped. What a stopped one has saved is fetched."""
    awaited = _awaited(folder)
    if not (job := _job(awaited, folder)):
        _forget(folder, awaited)
        return None
    if "replaces" not in awaited and (folder.path / SUMMARY).exists():
        _complete(job, folder)
        return None
    try:
        status = job.status()
        if status == JobStatus.QUEUED and not awaited.get("launched", True):
            job.cancel()  # Its caller died before it was under way.
            status = job.status()
        has_work = status not in _STOPPED or (not folder.bucket and _has_saved(job))
    except UnreachableError as error:
        raise UnreachableError(
            f"Job {job.id} may still be at work for {folder.location}. {error}\n"
            f"  If that host is gone, remove {folder.path / JOB} and call again."
        ) from None
    if not has_work:
        _forget(folder, awaited)
        return None
    if (folder.path / CONFIG).exists():
        folder.check_same_run(run.identity)
    else:
        folder.refuse_if_other(differences(awaited["identity"], run.identity), run.identity)
    if "replaces" not in awaited:
        folder.write(JOB, awaited | {"replaces": _REWRITTEN})
    if status not in _STOPPED:
        return job
    job.download()
    return None


def release(job: Job[TuningResult], folder: OutputFolder) -> None:
    """Free the folder of a job that has stopped with nothing to go on from."""
    with contextlib.suppress(TargetError, OSError):
        if _awaited(folder).get("id") != job.id or job.status() not in _STOPPED:
            return
        if folder.bucket or not _has_saved(job):
            with one_call_at_a_time(folder):  # Another may have started a job meanwhile.
                if (awaited := _awaited(folder)).get("id") == job.id:
                    _forget(folder, awaited)


def _is_abandoned(run: RunSpec, folder: OutputFolder) -> bool:
    if not (awaited := _awaited(folder)):
        return earlier_output.holds_stopped(run, folder)
    if "output" not in awaited or not earlier_output.is_same_call(run, awaited):
        return False
    try:
        job = _job(awaited, folder)
        if job and OTHER_SETTINGS in job._state().message:  # Its host has found other data.
            return False
        # Whoever has submitted a job will collect it.
        return not job or job.status() in _STOPPED or not awaited["detached"]
    except UnreachableError:
        notice(f"Job {awaited['id']} of the same call is out of reach, so this is a new run.")
        return False


def _awaited(folder: OutputFolder) -> dict[str, Any]:
    with contextlib.suppress(OSError, ValueError, TypeError):
        return dict(folder.read(JOB))
    return {}


def _job(awaited: Mapping[str, Any], folder: OutputFolder) -> Job[TuningResult] | None:
    """It delivers to where the folder is now, which may have been moved."""
    with contextlib.suppress(KeyError, JobNotFoundError):
        return Job(dataclasses.replace(records.load(awaited["id"]), deliver_to=str(folder.path)))
    return None


def _has_saved(job: Job[TuningResult]) -> bool:
    with contextlib.suppress(JobNotFoundError):
        names = job._output_names()
        states = (name for name in names if name.startswith(f"{checkpoint.FOLDER}/step-"))
        return CONFIG in names and (SUMMARY in names or any(states))
    return False


def _complete(job: Job[TuningResult], folder: OutputFolder) -> None:
    """Version 0.1.0 named the job for ever, and delivered the summary before the merged model."""
    with contextlib.suppress(TargetError, JobNotFoundError):
        job._download(folder.path, "keep")


def _forget(folder: OutputFolder, awaited: Mapping[str, Any]) -> None:
    if "id" in awaited:
        shutil.rmtree(incoming_folder(folder.path, awaited["id"]), ignore_errors=True)
        (folder.path / JOB).unlink(missing_ok=True)
        if folder.bucket and not any(folder.path.iterdir()):
            folder.path.rmdir()
