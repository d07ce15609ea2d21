"""How a call's time grows with its argument, its result, its project and the inputs of `map`.

Usage: python benchmarks/transfers.py [--target URL] [--rounds N] [--only NAME...]
"""

import argparse
import os
import resource
import shutil
import statistics
import tempfile
import threading
import time
from collections.abc import Callable
from pathlib import Path

import psutil
from tables import print_table, spread

from remotetune import RemoteFunction, remote

GB = 10**9
FILES = 10_000
INPUTS = 1_000
# macOS's default, the lowest in common use.
HANDLES = 256


def function(source: str, target: str) -> RemoteFunction:
    """With no file behind it, its project is the working folder."""
    return remote(eval(source, {}), target=target)


def timed(call: Callable[[], object], expected: object) -> float:
    started = time.perf_counter()
    value = call()
    seconds = time.perf_counter() - started
    assert value == expected
    return seconds


def argument(target: str, size: int) -> float:
    value = os.urandom(1000) * (size // 1000)
    return timed(lambda: function("lambda value: len(value)", target)(value), size)


def result(target: str, size: int) -> float:
    return timed(lambda: len(function("lambda size: b'x' * size", target)(size)), size)


def project(target: str, count: int) -> float:
    """Every file is new to the host."""
    for number in range(count):
        path = Path("files", str(number // 100), f"module_{number}.py")
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f"VALUE = {os.urandom(1000).hex()!r}\n")
    counting = "lambda: sum(len(names) for *_, names in __import__('os').walk('files'))"
    try:
        return timed(function(counting, target), count)
    finally:
        shutil.rmtree("files")


def growth(target: str, rounds: int) -> None:
    rows = []
    for name, measure, size in (
        ("An argument of 1 GB", argument, GB),
        ("A result of 1 GB", result, GB),
        (f"A project of {FILES:,} files of 2 kB", project, FILES),
    ):
        tenth, whole = [], []
        for _ in range(rounds):
            tenth.append(measure(target, size // 10))
            whole.append(measure(target, size))
            forget_jobs()
        ratio = statistics.median(whole) / statistics.median(tenth)
        rows.append([name, spread(tenth), spread(whole), f"{ratio:.1f}"])
    header = ["Call", "Seconds for a tenth", "Seconds for the whole", "Ratio (at most 11)"]
    print_table(f"Large calls on {target}", header, rows)


def forget_jobs() -> None:
    """Each round would otherwise leave a gigabyte on this machine."""
    for name in ("jobs", "records", "content"):
        shutil.rmtree(Path(os.environ["REMOTETUNE_HOME"], name), ignore_errors=True)


def mapped(double: RemoteFunction) -> list[str]:
    """The seconds, and the most processes and handles that the caller had at once."""
    caller, done, samples = psutil.Process(), threading.Event(), []

    def sample() -> None:
        while not done.wait(0.25):
            samples.append((len(caller.children(recursive=True)), caller.num_fds()))

    watcher = threading.Thread(target=sample)
    watcher.start()
    try:
        seconds = timed(lambda: double.map(range(INPUTS)), list(range(0, 2 * INPUTS, 2)))
    finally:
        done.set()
        watcher.join()
    return [f"{seconds:.0f}", *(str(max(column)) for column in zip(*samples, strict=True))]


def many_inputs(target: str) -> None:
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (HANDLES, most))
    double = function("lambda number: 2 * number", target)
    print_table(
        f"map over {INPUTS:,} inputs on {target}, with a limit of {HANDLES} open files (one run)",
        ["keep_warm", "Seconds", "Most processes on this machine", "Most open files in the caller"],
        [[str(seconds), *mapped(double.options(keep_warm=seconds))] for seconds in (0, 2)],
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--target", default="local")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", nargs="+", choices=["sizes", "map"], default=["sizes", "map"])
    given = parser.parse_args()
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["REMOTETUNE_HOME"] = f"{scratch}/home"
        os.mkdir(f"{scratch}/project")
        os.chdir(f"{scratch}/project")
        function("lambda: None", given.target)()  # Builds the host's environment.
        if "sizes" in given.only:
            growth(given.target, given.rounds)
        if "map" in given.only:
            many_inputs(given.target)


if __name__ == "__main__":
    main()
