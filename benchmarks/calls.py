"""How long a call that does nothing takes, beside the usual way to make it on each target.

Usage: python benchmarks/calls.py [--rounds N] [--only NAME...] [--ssh HOST] [--ray HOST:PORT]
[--gke URL]. Under `python -m tests.clusters.rig`, the addresses are those of the test clusters.
"""

import argparse
import contextlib
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from urllib.parse import parse_qs, urlsplit

from tables import print_table, spread

from remotetune import remote

# One that returns a float has timed itself.
Call = Callable[[], object]

# Longer than a round, so that the worker is still there. The last call sets it short again.
WARM_SECONDS = 120
FIRST_CALL = """
import sys, time
from remotetune import remote

started = time.perf_counter()
remote(lambda: None, target=sys.argv[1])()
print(time.perf_counter() - started)
"""
# Ray's own client, in the Python that has it. It runs a job for each line that it reads.
RAY_CLIENT = """
import json, sys, time
from ray.job_submission import JobSubmissionClient

client = JobSubmissionClient(sys.argv[1])
for line in sys.stdin:
    job = client.submit_job(**json.loads(line))
    while not (status := client.get_job_status(job)).is_terminal():
        time.sleep(0.05)
    print(status, flush=True)
"""
RAY_TASK = "import ray; ray.init(); ray.get(ray.remote(lambda: None).remote())"
# Kinetic ships the folder of the function's file.
KINETIC_CLIENT = """
import sys
import kinetic

project, zone, cluster, image = sys.argv[1:]

@kinetic.run(
    accelerator="cpu", project=project, zone=zone, cluster=cluster, container_image=image or None
)
def nothing():
    pass

for line in sys.stdin:
    nothing.run_async().result()
    print("SUCCEEDED", flush=True)
"""


def compare(title: str, peers: Mapping[str, Call], ours: Mapping[str, Call], rounds: int) -> None:
    """All take turns. The first round builds environments and opens connections, and is dropped."""
    calls = {**peers, **ours}
    times: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(rounds + 1):
        for name, call in calls.items():
            started = time.perf_counter()
            own = call()
            seconds = own if isinstance(own, float) else time.perf_counter() - started
            times[name].append(1000 * seconds)
    medians = {name: statistics.median(values[1:]) for name, values in times.items()}
    peer = min(medians[name] for name in peers)
    print_table(
        title,
        ["Call", "Milliseconds", "Time, of the fastest peer's", "Times as fast"],
        (
            [name, spread(times[name][1:], 0), f"{median / peer:.2f}", f"{peer / median:.1f}"]
            for name, median in medians.items()
        ),
    )


@contextlib.contextmanager
def our_calls(target: str, *, can_be_warm: bool = True) -> Iterator[dict[str, Call]]:
    # With no file behind the function, the project is the working folder, which is empty.
    cold = remote(eval("lambda: None", {}), target=target)
    command = [sys.executable, "-c", FIRST_CALL, target]

    def script() -> None:
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)

    def first_call() -> float:
        return float(subprocess.check_output(command))

    calls: dict[str, Call] = {
        "remotetune": cold,
        "remotetune, a process's first call": first_call,
        "remotetune, a whole script with one call": script,
    }
    if can_be_warm:
        calls["remotetune, keep_warm"] = cold.options(keep_warm=WARM_SECONDS)
    yield calls
    if can_be_warm:
        cold.options(keep_warm=0.01)()


@contextlib.contextmanager
def client(command: list[str], **options: object) -> Iterator[Callable[[object], None]]:
    """A peer's client that stays up between its jobs, as ours does."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with (
        tempfile.TemporaryFile("w+") as errors,
        subprocess.Popen(command, stderr=errors, **pipes, **options) as process,
    ):

        def ask(request: object) -> None:
            print(json.dumps(request), file=process.stdin, flush=True)
            for line in process.stdout:
                if line.strip() == "SUCCEEDED":
                    return
                if line.strip() in ("FAILED", "STOPPED"):
                    break
            errors.seek(0)
            sys.exit(f"The peer's job failed.\n{errors.read()[-2000:]}")

        yield ask


def on_this_machine(scratch: Path, rounds: int) -> None:
    import submitit

    executor = submitit.LocalExecutor(scratch / "submitit")

    def polled() -> None:
        job = executor.submit(int)
        while not job.done():
            time.sleep(0.005)
        job.result()

    with our_calls("local") as ours:
        peers = {"submitit": lambda: executor.submit(int).result()}
        # Its own result() looks once a second, so this shows how much of its time is sleep.
        also = {"(submitit, asked every 5 ms whether it is done)": polled}
        compare("A call that does nothing, on this machine", peers, ours | also, rounds)


def over_ssh(host: str, rounds: int) -> None:
    bare = ["ssh", host, "python3", "-c", "pass"]
    peers = {"ssh host python3 -c pass": lambda: subprocess.run(bare, check=True)}
    with our_calls(f"ssh://{host}") as ours:
        compare("A call that does nothing, over SSH", peers, ours, rounds)


def on_ray(address: str, rounds: int) -> None:
    rigs = Path(sys.prefix, "ray/bin/python")
    python = str(rigs) if rigs.exists() else sys.executable
    has_token = {"RAY_AUTH_TOKEN", "RAY_AUTH_TOKEN_PATH"} & os.environ.keys()
    env = ({"RAY_AUTH_MODE": "token"} if has_token else {}) | dict(os.environ)
    with (
        client([python, "-c", RAY_CLIENT, f"http://{address}"], env=env) as submit,
        our_calls(f"ray://{address}") as ours,
    ):
        peers = {
            "Jobs API, python -c pass": lambda: submit({"entrypoint": "python -c pass"}),
            "Jobs API, a function as a Ray task": lambda: submit(
                {"entrypoint": f"python -c '{RAY_TASK}'"}
            ),
        }
        compare("A call that does nothing, on Ray", peers, ours, rounds)


def on_gke(url: str, scratch: Path, rounds: int) -> None:
    parts = urlsplit(url)
    image = parse_qs(parts.query).get("image", [""])[0]
    (folder := scratch / "kinetic").mkdir()
    (folder / "main.py").write_text(KINETIC_CLIENT)
    command = [sys.executable, "main.py", parts.netloc, *parts.path.strip("/").split("/"), image]
    url += f"{'&' if parts.query else '?'}auto=cpu"
    with client(command, cwd=folder) as submit, our_calls(url, can_be_warm=False) as ours:
        compare("A call that does nothing, on GKE", {"Kinetic": lambda: submit(0)}, ours, rounds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, help="by default 9, and 3 on Ray and GKE")
    parser.add_argument("--only", nargs="+", choices=["local", "ssh", "ray", "gke"])
    parser.add_argument("--ssh", default="box1" if "CLUSTER_ROOT" in os.environ else None)
    parser.add_argument("--ray", default=os.getenv("CLUSTER_RAY"))
    parser.add_argument("--gke", default=os.getenv("CLUSTER_GKE"))
    given = parser.parse_args()
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        os.environ["REMOTETUNE_HOME"] = str(scratch / "home")
        (scratch / "project").mkdir()
        os.chdir(scratch / "project")
        tables = {
            "local": lambda: on_this_machine(scratch, given.rounds or 9),
            "ssh": lambda: over_ssh(given.ssh, given.rounds or 9),
            "ray": lambda: on_ray(given.ray, given.rounds or 3),
            "gke": lambda: on_gke(given.gke, scratch, given.rounds or 3),
        }
        for target in given.only or tables:
            if vars(given).get(target, True):
                tables[target]()
            elif given.only:
                parser.error(f"--only {target} needs an address in --{target}")


if __name__ == "__main__":
    main()
