"""Our only code that runs in a Ray cluster's own Python. That may be old, and lacks remotetune.

As `ray_bridge.py nodes`, it places a job's hosts for the supervisor and gives it a shell on each.
As `ray_bridge.py mailbox NAME SECONDS`, it is a Ray job that gives the caller a shell.
"""

from __future__ import annotations

import contextlib
import os
import pickle
import shutil
import subprocess
import sys
import tempfile
import time
from typing import IO, Any

import ray
from ray.experimental import internal_kv
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

_SLICE = "ray.io/tpu-slice-name"


def _frame(payload: bytes) -> bytes:
    return b"\nremotetune-frame %d\n%b\n" % (len(payload), payload)


def _read_frame(stream: IO[bytes]) -> bytes | None:
    for line in iter(stream.readline, b""):
        if line.startswith(b"remotetune-frame "):
            size = int(line.split()[1])
            payload = stream.read(size + 1)
            return payload[:size] if len(payload) > size else None
    return None


def _answer(service: object, request: bytes) -> bytes:
    name, args, kwargs = pickle.loads(request)
    try:
        return pickle.dumps((None, getattr(service, name)(*args, **kwargs)), 4)
    except Exception as error:  # The other end could not load one of Ray's classes.
        detail = str(getattr(error, "cause", None) or error)
        return pickle.dumps((ConnectionError(detail), None), 4)


class Shell:
    def __init__(self) -> None:
        self._errors = tempfile.TemporaryFile()  # noqa: SIM115
        # When an actor ends, Ray kills its children and its process group. The node is neither,
        # so it lives to see its input close, and ends all that the function has started.
        self._process = subprocess.Popen(
            ["sh", "-c", "sh; exit $?"],
            start_new_session=True,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._errors,
            env={**os.environ, "REMOTETUNE_RAY_PYTHON": sys.executable},
        )

    def exchange(self, data: bytes) -> bytes:
        assert self._process.stdin and self._process.stdout
        with contextlib.suppress(OSError):
            self._process.stdin.write(data)
            self._process.stdin.flush()
        reply = _read_frame(self._process.stdout)
        if reply is None:
            self._errors.seek(0)
            detail = self._errors.read().decode(errors="replace")[-2000:].strip()
            raise ConnectionError(detail or f"it exited with status {self._process.wait()}")
        return reply

    def close(self) -> None:
        with contextlib.suppress(OSError, subprocess.TimeoutExpired):
            self._process.communicate(timeout=20)

    def address(self) -> str:
        return str(ray.util.get_node_ip_address())


class NodeGroup:
    def __init__(self) -> None:
        self._groups: list[Any] = []
        self._ready: Any = None
        self._shells: list[Any] = []

    def place(self, bundle: dict[str, float], hosts: int, slice_head: str | None) -> bool:
        """Ask for all the hosts at once, and say whether they have been granted."""
        if self._shells:
            return True
        if not self._groups:
            # The hosts of a TPU job have to be one slice, which is reserved by its first host.
            self._reserve([{slice_head: 1}] if slice_head else [bundle] * hosts)
        if not ray.wait([self._ready], timeout=0.1)[0]:
            return False
        if slice_head and len(self._groups) == 1:
            first = ray.util.placement_group_table(self._groups[0])["bundles_to_node_id"][0]
            labels = next(node["Labels"] for node in ray.nodes() if node["NodeID"] == first)
            selectors = [
                {_SLICE: labels[_SLICE], "ray.io/tpu-worker-id": str(rank)} for rank in range(hosts)
            ]
            self._reserve([bundle] * hosts, bundle_label_selector=selectors)
            return False
        needs: dict[str, object] = {"num_cpus": bundle["CPU"], "num_gpus": bundle.get("GPU", 0)}
        needs["resources"] = {name: bundle[name] for name in bundle.keys() & {"TPU"}}
        actor = ray.remote(Shell)
        for rank in range(hosts):
            strategy = PlacementGroupSchedulingStrategy(self._groups[-1], rank)
            self._shells.append(actor.options(scheduling_strategy=strategy, **needs).remote())
        return True

    def call(self, rank: int, method: str, *args: object) -> Any:
        return ray.get(getattr(self._shells[rank], method).remote(*args))

    def release(self) -> None:
        closing = [shell.close.remote() for shell in self._shells]
        if closing:
            ray.wait(closing, num_returns=len(closing), timeout=30)
        for group in self._groups:
            ray.util.remove_placement_group(group)
        self._groups, self._shells = [], []

    def _reserve(self, bundles: list[dict[str, float]], **options: object) -> None:
        self._groups.append(ray.util.placement_group(bundles, "STRICT_SPREAD", **options))
        self._ready = self._groups[-1].ready()


class Mailbox(Shell):
    def capacity(self) -> list[tuple[str | None, int, dict[str, float]]]:
        """The live nodes, and the groups that the autoscaler can add to."""
        nodes = [node for node in ray.nodes() if node["Alive"]]
        found = [(node["NodeManagerAddress"], 1, dict(node["Resources"])) for node in nodes]
        # Ray has no public call for the groups. Without an autoscaler, it lists each node as one.
        with contextlib.suppress(AttributeError):
            for group in ray._private.state.state.get_cluster_config().node_group_configs:
                if not group.name.startswith("node_"):
                    count = sys.maxsize if group.max_count < 0 else group.max_count
                    found.append((None, count, dict(group.resources)))
        return found


def _serve_nodes() -> None:
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # Whatever Ray prints stays out of the replies.
    ray.init(address="auto", log_to_driver=False)
    group = NodeGroup()
    while (request := _read_frame(sys.stdin.buffer)) is not None:
        replies.write(_frame(_answer(group, request)))
        replies.flush()


def _serve_mailbox(name: str, patience: float) -> None:
    """Requests come as uploaded packages, and replies leave as files among the node's logs."""
    session = ray.init(address="auto", log_to_driver=False).address_info["session_dir"]
    folder = os.path.join(session, "logs", name)
    os.mkdir(folder, 0o700)
    mailbox, number, last = Mailbox(), 0, time.monotonic()
    try:
        # A reply's file is there before it is asked for, or each poll would log an error.
        open(os.path.join(folder, "0"), "wb").close()
        print("ready", flush=True)
        while (idle := time.monotonic() - last) < patience:
            key = f"gcs://{name}-{number}.zip"
            request = internal_kv._internal_kv_get(key)
            if request is None:
                time.sleep(0.005 if idle < 1 else 0.05)
                continue
            internal_kv._internal_kv_del(key)
            with contextlib.suppress(FileNotFoundError):
                os.remove(os.path.join(folder, str(number - 1)))
            if request == b"close":
                break
            with open(os.path.join(folder, "next"), "wb") as file:
                file.write(_frame(_answer(mailbox, request)))
            open(os.path.join(folder, str(number + 1)), "wb").close()
            os.replace(file.name, os.path.join(folder, str(number)))
            number, last = number + 1, time.monotonic()
    finally:
        shutil.rmtree(folder)
        mailbox.close()


if __name__ == "__main__":
    _serve_nodes() if sys.argv[1] == "nodes" else _serve_mailbox(sys.argv[2], float(sys.argv[3]))
    # Ray's exit handler sleeps for logs that we have not asked for, while the caller waits.
    os._exit(0)
