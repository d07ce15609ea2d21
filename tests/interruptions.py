"""Interrupts a run with `merge` at seeded moments, and makes the same call again after each.

python -m tests.interruptions MODEL ROUNDS, in an empty folder on a small disk of its own.
"""

import contextlib
import itertools
import multiprocessing
import os
import random
import shutil
import signal
import sys
import time
from pathlib import Path

from remotetune import jobs, run_tuning
from tests import programs

KINDS = ("Ctrl-C", "SIGKILL", "full disk")
# What shows that a stage has begun, and about how many seconds it lasts.
STAGES = {
    "delivery": ("{output}/.incoming-*", 0.01),
    "training": ("home/jobs/*/output/metrics.jsonl", 0.4),
    "merging": ("home/jobs/*/output/summary.json", 0.1),
    "submission": ("home/jobs/*", 0.03),
    "loading": ("{output}/.job.json", 4),
    "saving": ("home/jobs/*/output/adapter", 0.05),
    "checking": ("rows.jsonl", 0.2),
}


def call(model, output):
    os.environ["REMOTETUNE_HOME"] = os.path.abspath("home")
    signal.signal(signal.SIGINT, signal.default_int_handler)
    with open(f"../{output}.log", "a") as log:
        os.dup2(log.fileno(), 2)
    train = {"steps": 12, "batch_size": 2, "eval_every": 2, "save_every": 5}
    data = {"path": "rows.jsonl", "eval": 0.2}
    run_tuning(model=model, data=data, train=train, sample_tokens=2, merge=True, output=output)


def started(model, output):
    (
        caller := multiprocessing.get_context("fork").Process(target=call, args=(model, output))
    ).start()
    return caller


def interrupt(caller, kind):
    if kind != "full disk":
        with contextlib.suppress(ProcessLookupError):
            os.kill(caller.pid, signal.SIGINT if kind == "Ctrl-C" else signal.SIGKILL)
        return
    with open("filler", "wb", buffering=0) as filler:
        for _ in range(20):  # What the run frees meanwhile is taken too.
            with contextlib.suppress(OSError):
                while filler.write(bytes(2**16)):
                    pass
            time.sleep(0.05)
    os.unlink("filler")


def files(output):
    """A stop adds a checkpoint, and the others that are left out hold times."""
    timed = ("metrics.jsonl", "summary.json", "report.html", "README.md")
    found = {}
    for path in filter(Path.is_file, Path(output).rglob("*")):
        if "checkpoints" not in path.parts:
            is_own = path.name in timed or path == Path(output, "config.json")
            found[str(path.relative_to(output))] = path.stat().st_mode, is_own or path.read_bytes()
    return found


def finish(model, output):
    (caller := started(model, output)).join()
    assert caller.exitcode == 0, Path(f"../{output}.log").read_text()
    os.environ["REMOTETUNE_HOME"] = os.path.abspath("home")
    programs.eventually(lambda: all(job.status().finished for job in jobs()))
    found, lines = files(output), Path(output, "metrics.jsonl").read_text().splitlines()
    assert (len(lines), sum("eval_loss" in line for line in lines)) == (12, 6)
    for folder in (output, "home/jobs", "home/records"):
        shutil.rmtree(folder)
    return found


def main(model, rounds):
    import transformers.tokenization_utils_tokenizers  # noqa: F401  Once, for all callers.

    from remotetune.recipes.config import example

    Path("rows.jsonl").write_text("".join(Path(example.DATA).read_text().splitlines(True)[:28]))
    expected, draw = finish(model, "undisturbed"), random.Random(0)
    assert {"merged/model.safetensors", "adapter/adapter_model.safetensors"} < expected.keys()
    # There are three kinds and seven stages, so 21 rounds have every pair.
    pairs = zip(range(int(rounds)), itertools.cycle(KINDS), itertools.cycle(STAGES))
    for number, kind, stage in pairs:
        output, (sign, seconds) = f"run-{number}", STAGES[stage]
        caller = started(model, output)
        while caller.is_alive() and not any(Path().glob(sign.format(output=output))):
            time.sleep(0.001)
        time.sleep(draw.uniform(0, seconds))
        interrupt(caller, kind)
        caller.join()
        found = finish(model, output)
        wrong = {name for name in found | expected if found.get(name) != expected.get(name)}
        assert not wrong, (kind, stage, wrong, Path(f"../{output}.log").read_text())
        print(f"{kind} in {stage}: the first call exited with {caller.exitcode}", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
