"""Servers on loopback: MLflow's own, moto for AWS, and a stand-in for the hub."""

import base64
import contextlib
import hashlib
import json
import os
import signal
import socket
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.request import urlopen

from tests import programs


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


@contextlib.contextmanager
def serving(arguments, health, folder, **variables):
    port = free_port()
    url = f"http://127.0.0.1:{port}"
    with open(folder / "log", "w") as log:
        server = subprocess.Popen(
            [sys.executable, "-m", *arguments, "--host", "127.0.0.1", "--port", str(port)],
            cwd=folder,
            env=os.environ | variables,
            stdout=log,
            stderr=log,
            start_new_session=True,
        )

    def is_up():
        assert server.poll() is None, (folder / "log").read_text()
        with contextlib.suppress(OSError):
            return urlopen(url + health, timeout=5).status == 200

    try:
        programs.eventually(is_up, 180)
        yield url
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(server.pid, signal.SIGKILL)
        server.wait()


def mlflow(folder):
    arguments = ["mlflow", "server", "--workers", "1", "--backend-store-uri", "sqlite:///mlflow.db"]
    return serving(arguments, "/health", folder, MLFLOW_SERVER_ENABLE_JOB_EXECUTION="false")


def aws(folder):
    return serving(["moto.server"], "/moto-api/", folder)


@contextlib.contextmanager
def hub(gated=False):
    """Keeps one repository. Gives its address, and the requests that made it and its files.

    A number in a file's place is the status with which it fails, and None a lost connection.
    """
    created, files = [], {}

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["Content-Length"]))
            if self.headers["Authorization"] != "Bearer hf_writer":
                return self.answer(403, {"error": "This token may not write."})
            if self.path.endswith("/repos/create"):
                created.append(json.loads(body))
                return self.answer(200, {"url": f"{url}/me/tuned"})
            if "/preupload/" in self.path:
                modes = {"uploadMode": "regular", "shouldIgnore": False}
                listed = [{"path": file["path"], **modes} for file in json.loads(body)["files"]]
                return self.answer(200, {"files": listed})
            for line in map(json.loads, body.splitlines()) if "/commit/" in self.path else ():
                if line["key"] == "file":
                    files[line["value"]["path"]] = base64.b64decode(line["value"]["content"])
                elif line["key"] == "deletedFile":
                    del files[line["value"]["path"]]
            commit = {"commitUrl": f"{url}/me/tuned/commit/{'a' * 40}", "commitOid": "a" * 40}
            return self.answer(200, commit)

        def do_GET(self):
            name = self.path.partition("/resolve/")[2].partition("/")[2]
            if gated and self.headers["Authorization"] != "Bearer hf_writer":
                self.answer(401, {}, **{"X-Error-Code": "GatedRepo"})
            elif self.path.startswith("/api/datasets/"):
                listed = [{"rfilename": path} for path in files]
                self.answer(200, {"id": "me/set", "sha": "a" * 40, "siblings": listed})
            elif "/tree/" in self.path:
                listed = [{"type": "file", "path": path, "size": 1, "oid": ""} for path in files]
                self.answer(200, listed)
            elif isinstance(files.get(name), int):
                self.answer(files[name], {})
            elif name in files and files[name] is None:
                self.close_connection = True
            elif name in files:
                self.answer(200, files[name], ETag=f'"{hashlib.sha1(name.encode()).hexdigest()}"')
            else:
                self.answer(404, {}, **{"X-Error-Code": "EntryNotFound"})

        do_HEAD = do_GET

        def answer(self, status, content, **headers):
            body = content if isinstance(content, bytes) else json.dumps(content).encode()
            self.send_response(status)
            for name, value in {
                "Content-Length": len(body),
                "X-Repo-Commit": "a" * 40,
                **headers,
            }.items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(body * (self.command != "HEAD"))

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        yield url, created, files
        server.shutdown()
