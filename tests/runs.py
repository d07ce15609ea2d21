"""Settings for small runs that are compared across meshes, and ways to disturb them from inside."""

import contextlib
import os
import signal
import threading
from pathlib import Path
from unittest import mock

from remotetune import context
from remotetune.recipes.engines.microbatching import Microbatcher
from remotetune.recipes.models import tensors


def settings(folder, task="sft", *, model=(), train=(), **more):
    """Each epoch ends with a batch of one row, and three rows are held out."""
    from tests import tiny

    rows = tiny.ROWS[task]
    files = {"path": rows[:17], "eval": rows[17:20]}
    data = {k: tiny.write_rows(Path(f"{task}-{k}.jsonl").absolute(), v) for k, v in files.items()}
    usual = {"steps": 10, "batch_size": 8, "learning_rate": 1e-3, "micro_batch_tokens": 64}
    return {
        "task": task,
        "model": {"name": folder, "dtype": "float32", **dict(model)},
        # Short rows come in few shapes, and JAX compiles each.
        "data": data | {"max_length": 64},
        "train": usual | dict(train),
        "samples": [],
        **more,
    }


def signal_in_step(number, count, delay=0.0):
    """Signals this process `delay` seconds into the step that is its `count`th."""
    real, calls = Microbatcher.backward, iter(range(1, 10**6))

    def backward(*arguments):
        if next(calls) == count:
            timer = threading.Timer(delay, os.kill, (os.getpid(), number))
            timer.start()
            if not delay:
                timer.join()
        return real(*arguments)

    return mock.patch.object(Microbatcher, "backward", backward)


def signal_in_save(number, count, share):
    """Signals this process when it has written `share` of its `count`th file of a checkpoint."""
    real, calls = tensors.write, iter(range(1, 10**6))

    def write(values, path):
        real(values, path)
        if ".partial" in path.parts and next(calls) == count:
            os.truncate(path, int(path.stat().st_size * share))
            os.kill(os.getpid(), number)
            real(values, path)

    return mock.patch.object(tensors, "write", write)


@contextlib.contextmanager
def surviving_sigterm():
    """A run passes the signal on once it has saved, and then raises SystemExit."""
    before = signal.signal(signal.SIGTERM, lambda *_: None)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, before)


def only_on(rank, fault):
    return fault if context().rank == rank else contextlib.nullcontext()
