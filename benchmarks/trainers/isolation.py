"""Calls a function in a new process, so that the peak memory is its own."""

import os
import pickle
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

T = TypeVar("T")

# Unsloth needs older libraries than ours, so it has an environment of its own.
UNSLOTH = Path(os.environ.get("UNSLOTH_PYTHON", Path(sys.prefix, "unsloth/bin/python")))

_SETTINGS = {
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "UNSLOTH_DISABLE_STATISTICS": "1",
    "WANDB_MODE": "disabled",
}


def isolated(needs: str, function: Callable[..., T], *arguments: Any) -> T:
    """`needs` is torch, jax or unsloth. The process is heard only if it fails."""
    paths = [str(Path(__file__).resolve().parents[1]), *filter(None, [os.getenv("PYTHONPATH")])]
    with tempfile.TemporaryDirectory() as folder:
        call = Path(folder, "call.pickle")
        call.write_bytes(pickle.dumps((function, arguments)))
        done = subprocess.run(
            [UNSLOTH if needs == "unsloth" else sys.executable, "-m", __name__, needs, call],
            env=os.environ
            | _SETTINGS
            | {"PYTHONPATH": os.pathsep.join(paths), "UNSLOTH_COMPILE_LOCATION": folder},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        if done.returncode:
            raise RuntimeError(f"It ended with status {done.returncode}:\n{done.stdout[-4000:]}")
        return pickle.loads(call.read_bytes())


def _serve(needs: str, call: Path) -> None:
    if needs == "jax":  # As on a host with that extra alone. transformers and Tunix would load it.
        sys.modules["torch"] = None
    if needs == "unsloth":  # It has to come before the libraries that it changes.
        import unsloth  # noqa: F401
    function, arguments = pickle.loads(call.read_bytes())
    call.write_bytes(pickle.dumps(function(*arguments)))


if __name__ == "__main__":
    _serve(sys.argv[1], Path(sys.argv[2]))
