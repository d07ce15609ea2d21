"""The package's errors. Each takes only its message, so all of them pickle."""

import difflib
import errno
from collections.abc import Iterable, Sequence
from typing import Any

# The system's error numbers for it, a used-up quota included.
FULL_DISK = (errno.ENOSPC, errno.EDQUOT)


class RemoteTuneError(Exception):
    """The base of every error that remotetune raises."""


class InputError(RemoteTuneError):
    """Something the caller gave has to change. The command line exits with status 2."""


class ConfigError(InputError, ValueError):
    """A setting or option is unknown, or has a value that cannot work."""


class DoesNotFitError(ConfigError):
    """A run is expected to need more memory than its devices have. `force=True` overrides."""


class DataError(InputError, ValueError):
    """A data file is missing, unreadable or holds bad rows."""


class ModelError(InputError, ValueError):
    """A model or adapter cannot be reached, or the engine cannot run it."""


class OutputError(InputError, ValueError):
    """A folder cannot be written without destroying something."""


class TargetError(InputError, ValueError):
    """The target is unknown or lacks what the job needs."""


class UnreachableError(TargetError):
    """The target does not answer, or cannot be set up. Jobs that run there go on."""


class DisconnectedError(UnreachableError):
    """The target answered earlier, and does not now. A call that waits for a job reconnects."""


class BundleError(InputError, ValueError):
    """The project is too large to ship."""


class SerializationError(InputError, TypeError):
    """A value cannot be pickled, or cannot be loaded in another process."""


class MissingExtraError(InputError, ImportError):
    """An optional part of remotetune is not installed."""


class JobNotFoundError(InputError, LookupError):
    """No job has this id."""


class JobError(RemoteTuneError, RuntimeError):
    """A job ended without a value."""


class InstallError(JobError, InputError):
    """The job's packages cannot be installed. The message holds the resolver's own."""


class WorkerLostError(JobError):
    """A worker process was killed or vanished. `retries` covers this."""


class WorkerMemoryError(JobError, MemoryError):
    """The operating system killed a worker for lack of memory."""


class JobTimeoutError(JobError, TimeoutError):
    """The job ran past its `timeout` and was stopped."""


class JobCancelledError(JobError):
    """The job was cancelled."""


class RemoteError(JobError):
    """Raised in place of an exception whose class cannot be loaded in this process."""


class JobNotFinishedError(RemoteTuneError, TimeoutError):
    """`Job.result(timeout=...)` stopped waiting. The job goes on."""


class TrainingError(RemoteTuneError, RuntimeError):
    """Training diverged or did not fit on the device."""


class RewardError(TrainingError):
    """A reward function failed during a run, which has been saved at its last step."""


class SweepError(RemoteTuneError, RuntimeError):
    """Some members of a sweep failed. `results` has each member's result or exception."""

    results: Sequence[Any] = ()


class RemoteTuneWarning(UserWarning):
    """The category of the package's own warnings."""


def missing_extra(extra: str, what: str) -> MissingExtraError:
    return MissingExtraError(
        f"{what} is not installed.\n"
        f"  Install the extra, remotetune[{extra}]. In a clone of the project: pip install "
        f'".[{extra}]"'
    )


def suggestion(word: str, known: Iterable[str]) -> str:
    """A sentence that proposes the nearest known word, or nothing if none is near."""
    nearest = difflib.get_close_matches(word, list(known), n=1)
    return f" Did you mean {nearest[0]!r}?" if nearest else ""
