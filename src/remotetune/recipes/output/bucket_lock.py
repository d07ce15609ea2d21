"""Holds a bucket's output for one run. A bucket has no locks, so the holder renews a file."""

import contextlib
import json
import os
import platform
import threading
import time
from pathlib import Path
from typing import Any, Self

import psutil

from remotetune import urls
from remotetune.errors import OutputError
from remotetune.recipes.messages.notices import notice
from remotetune.recipes.output.bucket import Bucket

FORMAT_VERSION = 1
NAME = ".lock"
SECONDS_BETWEEN_RENEWALS = 5.0
# A file that stays the same for this many of those is a dead run's.
_RENEWALS_MISSED = 8
# One this old is, too, however far the two machines' clocks are apart.
_STALE_SECONDS = 600


class BucketLock:
    def __init__(self, bucket: Bucket) -> None:
        self._guarded = bucket
        self._bucket = Bucket(bucket.url, Path())
        self._renewed = 0.0
        self._is_lost = False
        self._token = os.urandom(8).hex()
        self._ending = threading.Event()
        self._thread = threading.Thread(target=self._keep_renewing, daemon=True)

    def __enter__(self) -> Self:
        self.wait_until_free()
        # Where a store cannot create a file exclusively, the later of two writers has it.
        if not self._bucket.create(NAME, self._record()) or not self._is_ours():
            raise self._taken(self._bucket.read(NAME))
        self._renewed = time.time()
        self._guarded.before_writing = self._renew_if_due
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._ending.set()
        self._thread.join()
        with contextlib.suppress(OutputError):  # It expires by itself.
            if self._is_ours():
                self._bucket.remove([NAME])

    def wait_until_free(self) -> None:
        """Refuse if a run is alive there, and clear away the file of a dead one."""
        if (first := self._bucket.read(NAME)) is None:
            return
        if not _is_stale(_holder(first)):
            expiry = _expiry_seconds()
            notice(f"Waiting up to {expiry:g} s to see if another run still has this output.")
            deadline = time.monotonic() + expiry
            while time.monotonic() < deadline:
                time.sleep(SECONDS_BETWEEN_RENEWALS / 5)
                if (now := self._bucket.read(NAME)) is None:
                    return
                if now != first:
                    raise self._taken(now)
        self._bucket.remove([NAME])

    def _keep_renewing(self) -> None:
        while not self._ending.wait(SECONDS_BETWEEN_RENEWALS):
            with contextlib.suppress(OutputError):  # The bucket may be out of reach for a while.
                self._renew()

    def _renew(self) -> None:
        # A run that took over may also have come and gone, which leaves no file.
        self._is_lost = self._is_lost or not self._is_ours()
        if self._is_lost:
            raise OutputError(
                f"Another run has taken over {urls.redacted(self._bucket.url)}, or its {NAME} was "
                "removed.\n  This run writes there no more."
            )
        started = time.time()
        self._bucket.write(NAME, self._record())
        self._renewed = started

    def _renew_if_due(self) -> None:
        """The wall clock, unlike the monotonic one, runs while a machine is suspended."""
        if self._is_lost or time.time() > self._renewed + _expiry_seconds() / 2:
            self._renew()

    def _is_ours(self) -> bool:
        return _holder(self._bucket.read(NAME)).get("token") == self._token

    def _record(self) -> bytes:
        values = {
            "format_version": FORMAT_VERSION,
            "token": self._token,
            "renewed": time.time(),
            "host": platform.node(),
            "machine": _machine(),
            "pid": os.getpid(),
        }
        return json.dumps(values).encode()

    def _taken(self, stored: bytes | None) -> OutputError:
        host = _holder(stored).get("host")
        return OutputError(
            f"Another run{f', on {host},' * bool(host)} is writing to "
            f"{urls.redacted(self._bucket.url)}.\n  Choose another output."
        )


def _expiry_seconds() -> float:
    return SECONDS_BETWEEN_RENEWALS * _RENEWALS_MISSED


def _holder(stored: bytes | None) -> dict[str, Any]:
    with contextlib.suppress(ValueError, TypeError):
        return dict(json.loads(stored or ""))
    return {}


def _is_stale(holder: dict[str, Any]) -> bool:
    if _machine() and holder.get("machine") == _machine():
        try:
            if psutil.Process(holder["pid"]).status() == psutil.STATUS_ZOMBIE:
                return True
        except psutil.NoSuchProcess:
            return True
    return bool(time.time() - holder.get("renewed", time.time()) > _STALE_SECONDS)


def _machine() -> str | None:
    """The same for processes that see each other's ids. Containers may share a host's name."""
    with contextlib.suppress(OSError):
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        return f"{boot} {os.readlink('/proc/self/ns/pid')}"
    return None
