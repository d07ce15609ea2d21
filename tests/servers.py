"""Servers on loopback: MLflow, llama.cpp, Ollama, moto for AWS, and a stand-in for the hub."""

import base64
import contextlib
import hashlib
import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.error import HTTPError
from urllib.request import Request, urlopen

from tests import programs


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


@contextlib.contextmanager
def serving(command, health, folder, address_variable=None, **variables):
    """The server is told its address by flags, or else in that environment variable."""
    port = free_port()
    url = f"http://127.0.0.1:{port}"
    flags = [] if address_variable else ["--host", "127.0.0.1", "--port", str(port)]
    variables |= {address_variable: url} if address_variable else {}
    with open(folder / "log", "w") as log:
        server = subprocess.Popen(
            [*command, *flags],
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
    command = [sys.executable, "-m", *arguments]
    return serving(command, "/health", folder, MLFLOW_SERVER_ENABLE_JOB_EXECUTION="false")


def aws(folder):
    return serving([sys.executable, "-m", "moto.server"], "/moto-api/", folder)


def llama_cpp_folder():
    """Where `llama-server` and `llama-quantize` are."""
    path = os.pathsep.join([os.path.join(sys.prefix, "llama", "bin"), os.environ["PATH"]])
    found = shutil.which("llama-server", path=path)
    assert found, "llama.cpp is not installed. Run: make llama-cpp"
    return Path(found).parent


@contextlib.contextmanager
def llama_cpp(model, *flags):
    """Serves a GGUF file, and logs to the working folder. Its cache is not rounded to float16."""
    command = [llama_cpp_folder() / "llama-server", "--model", model, "--offline", "--no-warmup"]
    command += ["--threads", "1", "--parallel", "1", "--ctx-size", "512", "--fit", "off"]
    command += ["--cache-type-k", "f32", "--cache-type-v", "f32", "--flash-attn", "off"]
    with serving([*command, *flags], "/health", Path.cwd()) as url:
        yield LlamaServer(url)


@contextlib.contextmanager
def ollama(folder):
    """Keeps its models in this folder."""
    program = Path(sys.prefix, "ollama", "bin", "ollama")
    assert program.exists(), "Ollama is not installed. Run: make ollama"
    variables = {
        "HOME": str(folder),
        "OLLAMA_MODELS": str(folder / "models"),
        "OLLAMA_NO_CLOUD": "1",
    }
    with serving([program, "serve"], "/", folder, "OLLAMA_HOST", **variables) as url:
        yield Ollama(url, program)


class _Client:
    def __init__(self, url):
        self.url = url

    def post(self, path, **body):
        headers = {"Content-Type": "application/json"}
        try:
            with urlopen(Request(self.url + path, json.dumps(body).encode(), headers)) as response:
                return json.load(response)
        except HTTPError as error:
            error.add_note(error.read().decode(errors="replace"))
            raise


class Ollama(_Client):
    def __init__(self, url, program):
        super().__init__(url)
        self._program = program

    def create(self, name, modelfile):
        command = [self._program, "create", name, "--file", modelfile]
        subprocess.run(command, env=os.environ | {"OLLAMA_HOST": self.url}, check=True)

    def chat(self, name, messages, **more):
        options = {"num_predict": 4, "num_thread": 1, "num_ctx": 512}
        body = {"model": name, "messages": messages, "options": options, "stream": False}
        return self.post("/api/chat", **body, **more)


class LlamaServer(_Client):
    def answer(self, prompt, **options):
        """What a client gets that sends one user message."""
        messages = [{"role": "user", "content": prompt}]
        response = self.post("/v1/chat/completions", messages=messages, **options)
        return response["choices"][0]["message"]["content"]

    def prompt_tokens(self, messages, **options):
        text = self.post("/apply-template", messages=messages, **options)["prompt"]
        return self.post("/tokenize", content=text, add_special=True)["tokens"]

    def logprobs(self, ids):
        """Of the twenty likeliest tokens after these, by token."""
        # The server fails if it draws half a character. The logprobs are from before the bias.
        options = {"n_predict": 1, "n_probs": 20, "logit_bias": [["a", 99]], "cache_prompt": False}
        response = self.post("/completion", prompt=ids, **options)
        [first] = response["completion_probabilities"]
        return {one["id"]: one["logprob"] for one in first["top_logprobs"]}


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
