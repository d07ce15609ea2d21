"""Kubernetes' REST API. Kinetic's images do not have its Python client."""

import os
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import requests

from remotetune.errors import DisconnectedError, TargetError, UnreachableError

Json = dict[str, Any]

_ACCOUNT = Path("/var/run/secrets/kubernetes.io/serviceaccount")
_PAUSES = (0, 0.5, 2)
# A caller shows no log while it waits for an answer.
_SECONDS = 8
_WEBHOOK_SECONDS = 35


class RefusedError(TargetError):
    """The API has understood a request, and turned it down."""


@dataclass
class Api:
    name: str
    session: requests.Session
    url: str
    headers: Callable[[], Mapping[str, str]]
    advice: str = ""
    _has_answered = False

    @classmethod
    def in_pod(cls) -> Self:
        session = requests.Session()
        session.trust_env, session.verify = False, str(_ACCOUNT / "ca.crt")
        host, port = (os.environ[f"KUBERNETES_SERVICE_{part}"] for part in ("HOST", "PORT"))
        url = f"https://[{host}]:{port}" if ":" in host else f"https://{host}:{port}"
        token = (_ACCOUNT / "token").read_text  # The kubelet replaces it before it expires.
        return cls("the cluster", session, url, lambda: {"Authorization": f"Bearer {token()}"})

    def find(self, path: str) -> Json | None:
        reply = self._ask("GET", path)
        return None if reply.status_code == 404 else self._body(reply)

    def items(self, path: str, **selectors: str) -> list[Json]:
        return list(self._body(self._ask("GET", path, params=selectors))["items"])

    def create(self, path: str, manifest: Json) -> Json:
        reply = self._ask("POST", path, json=manifest)
        if _conflict(reply) == "AlreadyExists":  # The answer to an earlier try was lost.
            reply = self._ask("GET", f"{path}/{manifest['metadata']['name']}")
        return self._body(reply)

    def patch(self, path: str, changes: Json) -> None:
        self._body(self._ask("PATCH", path, "application/merge-patch+json", json=changes))

    def delete(self, path: str) -> None:
        """With all that it owns. By default a Job would leave that behind."""
        reply = self._ask("DELETE", path, json={"propagationPolicy": "Background"})
        if reply.status_code != 404:
            self._body(reply)

    def _ask(
        self, method: str, path: str, kind: str = "application/json", **request: Any
    ) -> requests.Response:
        deadline = time.monotonic() + _SECONDS
        answer = None
        for pause in _PAUSES:
            if time.monotonic() > deadline:
                break
            time.sleep(pause)
            try:
                reply = self.session.request(
                    method,
                    self.url + path,
                    headers={**self.headers(), "Content-Type": kind},
                    # Otherwise REQUESTS_CA_BUNDLE would overrule the session's.
                    verify=self.session.verify,
                    timeout=_WEBHOOK_SECONDS if method == "POST" else _SECONDS,
                    **request,
                )
            except requests.RequestException as error:
                detail = str(error)
                continue
            if reply.status_code < 500 and reply.status_code not in (401, 429):
                self._has_answered, answer = True, reply
                # Requests that count against one quota at the same moment get in each other's way.
                if _conflict(reply) != "Conflict":
                    break
            detail = f"HTTP {reply.status_code}: {_message(reply)}"
        if answer is not None:
            return answer
        failure = DisconnectedError if self._has_answered else UnreachableError
        raise failure(f"Cannot use {self.name}: {detail}\n  {self.advice}".rstrip())

    def _body(self, reply: requests.Response) -> Json:
        if not reply.ok:
            raise RefusedError(f"Kubernetes refuses: {_message(reply)}")
        return dict(reply.json())


def _conflict(reply: requests.Response) -> str | None:
    """Kubernetes' reason for a 409."""
    try:
        return str(reply.json()["reason"]) if reply.status_code == 409 else None
    except (ValueError, KeyError, TypeError):
        return None


def _message(reply: requests.Response) -> str:
    try:
        return str(reply.json()["message"])
    except (ValueError, KeyError, TypeError):
        return reply.text[:300].strip()
