"""Ray's REST API, and a shell on one of the cluster's nodes that needs nothing but that API."""

import contextlib
import functools
import hashlib
import http.client
import io
import json
import os
import time
import urllib.error
import urllib.request
import zipfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import urlencode

from remotetune.env_vars import user_env_vars
from remotetune.errors import TargetError
from remotetune.execution.host.supervisor.allocators.ray import BRIDGE, BridgedShell
from remotetune.execution.transport import rpc

HEAD = "node:__internal_head__"

# The mailbox ends by itself after this long without a request, so a dead caller leaves nothing.
_IDLE_SECONDS = 30
_START_SECONDS = 120


class RefusedError(rpc.Dropped):
    def __init__(self, status: int, text: str) -> None:
        super().__init__(f"HTTP {status}: {text.strip()[-500:]}")
        self.status = status


@dataclass(frozen=True)
class RayJob:
    """What Ray knows of a job. All of it is None for a job that it does not know."""

    status: str | None = None
    message: str | None = None
    node_id: str | None = None

    @property
    def has_ended(self) -> bool:
        return self.status in (None, "SUCCEEDED", "FAILED", "STOPPED")


class RayApi:
    def __init__(self, url: str) -> None:
        self.url = url

    def request(self, method: str, path: str, body: bytes | None = None) -> bytes:
        headers = _headers()
        try:
            request = urllib.request.Request(self.url + path, body, method=method)
            for name, value in headers.items():  # A redirect must not carry the token along.
                request.add_unredirected_header(name, value)
            with urllib.request.urlopen(request, timeout=30) as response:
                return bytes(response.read())
        except urllib.error.HTTPError as error:
            raise RefusedError(error.code, error.read().decode(errors="replace")) from None
        except (OSError, ValueError, http.client.HTTPException) as error:
            raise rpc.Dropped(str(getattr(error, "reason", error))) from None

    def submit(self, name: str, command: str, node: str, runtime_env: dict[str, Any]) -> None:
        job = {
            "submission_id": name,
            "entrypoint": command,
            "entrypoint_resources": {node: 0.001},
            "runtime_env": runtime_env,
        }
        self.request("POST", "/api/jobs/", json.dumps(job).encode())

    def job(self, name: str) -> RayJob:
        try:
            shown = json.loads(self.request("GET", f"/api/jobs/{name}"))
        except RefusedError as error:
            if error.status == 404:
                return RayJob()
            raise
        return RayJob(shown.get("status"), shown.get("message"), shown.get("driver_node_id"))

    def log(self, name: str) -> str:
        return str(json.loads(self.request("GET", f"/api/jobs/{name}/logs"))["logs"])

    def upload(self, name: str, data: bytes) -> str:
        self.request("PUT", f"/api/packages/gcs/{name}.zip", data)
        return f"gcs://{name}.zip"


class Mailbox(BridgedShell):
    """A small Ray job that holds a shell. The Jobs API has no other way to fetch a file."""

    def __init__(self, api: RayApi, node: str) -> None:
        super().__init__(lambda method, *args: getattr(rpc.proxy(self.ask), method)(*args))
        self._api = api
        self._name = f"remotetune-link-{os.urandom(6).hex()}"
        self._number = 0
        archive = _bridge_archive()
        package = api.upload(f"_ray_pkg_{hashlib.sha256(archive).hexdigest()[:16]}", archive)
        command = f"python {BRIDGE.name} mailbox {self._name} {_IDLE_SECONDS}"
        api.submit(self._name, command, node, {"working_dir": package})
        deadline = time.monotonic() + _START_SECONDS
        # Ray learns the node when the job starts, and the mailbox says when it takes requests.
        while self._running() and "ready" not in api.log(self._name).splitlines():
            if time.monotonic() > deadline:
                api.request("POST", f"/api/jobs/{self._name}/stop")
                raise rpc.Dropped(f"Ray did not start a job within {_START_SECONDS} s.")
            time.sleep(0.1)
        self._node_id = self._running().node_id
        self._used = time.monotonic()

    def ask(self, request: bytes) -> bytes:
        if time.monotonic() - self._used > _IDLE_SECONDS - 3:
            raise rpc.Dropped("The link has been idle for too long.")
        name, self._number = f"{self._name}-{self._number}", self._number + 1
        self._api.upload(name, request)
        file = {"node_id": self._node_id, "filename": "/".join(name.rsplit("-", 1)), "lines": -1}
        started = checked = time.monotonic()
        while True:
            time.sleep(min(0.01 + (time.monotonic() - started) / 4, 0.5))
            reply = self._api.request("GET", f"/api/v0/logs/file?{urlencode(file)}")
            self._used = time.monotonic()
            with contextlib.suppress(EOFError):
                return rpc.read_frame(io.BytesIO(reply))
            if self._used > checked + 3:
                checked = self._used
                self._running()

    def close(self) -> None:
        """End the mailbox, and take it off the cluster's list of jobs."""
        with contextlib.suppress(rpc.Dropped):
            if self._api.job(self._name).status == "RUNNING":
                self._api.upload(f"{self._name}-{self._number}", b"close")
            deadline = time.monotonic() + 3
            while time.monotonic() < deadline:
                if self._api.job(self._name).has_ended:
                    self._api.request("DELETE", f"/api/jobs/{self._name}")
                    break
                time.sleep(0.05)

    def _running(self) -> RayJob:
        job = self._api.job(self._name)
        if job.has_ended:
            raise rpc.Dropped(job.message or "Ray no longer knows our link's job.")
        return job


@functools.cache
def _bridge_archive() -> bytes:
    archive = io.BytesIO()
    with zipfile.ZipFile(archive, "w") as zipped:
        zipped.writestr(zipfile.ZipInfo(BRIDGE.name), BRIDGE.read_bytes())
    return archive.getvalue()


def _headers() -> dict[str, str]:
    """From where Ray's own client takes them."""
    env_vars = user_env_vars()
    token = env_vars.get("RAY_AUTH_TOKEN", "")
    if not token:
        with contextlib.suppress(OSError, UnicodeError):
            path = env_vars.get("RAY_AUTH_TOKEN_PATH", "~/.ray/auth_token")
            token = Path(path).expanduser().read_text()
    bearer = {"Authorization": f"Bearer {token.strip()}"} if token.strip() else {}
    try:
        return bearer | dict(json.loads(env_vars.get("RAY_JOB_HEADERS") or "{}"))
    except (ValueError, TypeError):  # The value is not repeated, since it may hold a token.
        raise TargetError(
            "RAY_JOB_HEADERS is not a JSON object.\n"
            '  Write it as {"Name": "value"}, with double quotes.'
        ) from None
