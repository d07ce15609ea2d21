"""No job takes the caller's devices for its own, or the CPU for its accelerator."""

import json
import os
from pathlib import Path

import pytest

from remotetune import errors, remote, run_tuning
from remotetune.execution.host.worker.accelerator_check import STAND_INS
from tests import programs

# It has as many devices as the host is said to have, and takes no time to import.
TORCH = """
    import os
    from . import cuda
    device, set_default_device, Tensor = str, id, type("Tensor", (), {})
"""
CUDA = """
    import os
    def device_count():
        return int(os.environ.get("REMOTETUNE_SIMULATED_DEVICES", 0))
    def is_available():
        return device_count() > 0
    def seed():
        pass
"""
HEAD = """\
import argparse, logging, torch
from remotetune import remote
on = remote(target="simulate", accelerator="l4x4")
"""
ASKS = '"cuda" if torch.cuda.is_available() else "cpu"'
USES = "value = on(lambda: device)()"
# What follows the head, and the value or the line that is named.
SCRIPTS = [
    (f"device = torch.device({ASKS})\n{USES}", "cuda"),
    (f"if __name__ == '__main__':\n device = {ASKS}\n print(device)\n {USES}\n device = 1", "cuda"),
    (f"device = 'cpu'\nif torch.cuda.is_available():\n device = 'cuda'\n{USES}", "cuda"),
    (f"from torch.cuda import device_count as n\nper = 8\ndevice = per * max(n(), 1)\n{USES}", 32),
    (f"device = 8\nif not torch.cuda.is_available():\n device = 1\n{USES}", 8),
    (f"device = 8\ndevice *= max(1, torch.cuda.device_count())\n{USES}", 32),
    (f"def pick():\n return {ASKS}\ndevice = pick()\n{USES}", "cuda"),
    (f"from helpers import DEVICE as device\n{USES}", "cuda"),
    (f"import helpers\ndevice = helpers.DEVICE\n{USES}", "cuda"),
    (f"from helpers import pick\ndevice = pick()\n{USES}", "cuda"),
    (f"device = {ASKS}\ndevice = 'mine'\n{USES}", "mine"),
    (f"forced = True\ndevice = {ASKS}\nif forced:\n device = 'cpu'\n{USES}", "cpu"),
    (f"asked = {ASKS}\ndevice = 'plain'\nlogging.info(asked)\n{USES}", "plain"),
    (f"device = repr({ASKS})\nvalue = on(lambda x: x)(device)", "'cpu'"),
    (f"def seed(n):\n print({ASKS})\n return n\ndevice = seed(7)\n{USES}", 7),
    (f"device = {ASKS}\nfor device in range(3):\n pass\n{USES}", 2),
    (f"device = repr({ASKS})\n{USES}", "line 4"),
    (f"value = on(repr)({ASKS})", "line 4"),
    (f"def main():\n device = {ASKS}\n return on(repr)(device)\nvalue = main()", "line 5"),
    (f"args = argparse.Namespace(device={ASKS})\nvalue = on(repr)(args)", "line 4"),
    (f"torch.set_default_device({ASKS})\nvalue = on(lambda: 1)()", "line 4"),
    (f"device = []\ndevice.append({ASKS})\n{USES}", "line 5"),
    (
        f"device = 0\nif torch.cuda.is_available():\n torch.cuda.seed()\n device = 1\n{USES}",
        "line 5",
    ),
    (f"device = {ASKS}\nvalue = on(lambda x: x)(device)", "line 4"),
    (f"def f(device={ASKS}):\n return device\nvalue = on(f)()", "line 4"),
    (f"class Config:\n device = {ASKS}\nvalue = on(lambda c: c.device)(Config())", "line 4"),
    (f"def main():\n device = {ASKS}\n return on(lambda: device)()\nvalue = main()", "line 5"),
    (
        f"p = argparse.ArgumentParser()\np.add_argument('-d', default={ASKS})\n"
        f"device = p.parse_args([])\n{USES}",
        "line 5",
    ),
]
RUNNER = """
    import contextlib, io, json, runpy, sys
    from remotetune import errors

    def outcome(name):
        try:
            with contextlib.redirect_stdout(io.StringIO()):
                return runpy.run_path(name, run_name="__main__")["value"]
        except errors.SerializationError as error:
            return str(error).split(f"{name}, ")[1].partition(":")[0]

    print(json.dumps(list(map(outcome, sys.argv[1:]))))
"""


def test_a_global_from_the_callers_devices_is_made_on_the_host_or_refused_with_its_line(tmp_path):
    packages = {"torch/__init__.py": TORCH, "torch/cuda.py": CUDA, "torch-0.dist-info/METADATA": ""}
    programs.write(packages, tmp_path / "site-packages")
    files = {f"script{number}.py": HEAD + text for number, (text, _) in enumerate(SCRIPTS)}
    helpers = f"import torch\nDEVICE = {ASKS}\ndef pick():\n return {ASKS}"
    programs.write(files | {"runner.py": RUNNER, "helpers.py": helpers}, "app")
    variables = os.environ | {"PYTHONPATH": str(tmp_path / "site-packages")}
    found = json.loads(programs.python("runner.py", *files, cwd="app", env=variables))
    assert dict(zip(dict(SCRIPTS), found, strict=True)) == dict(SCRIPTS)


def test_a_notebooks_device_is_the_hosts(monkeypatch):
    import jax

    cells = ["", "CHIPS = len(jax.devices())", "def count():\n    return CHIPS"]
    namespace = {"In": cells, "__name__": "__main__", "jax": jax}
    exec("\n".join(cells), namespace)
    cells[1] = f"get_ipython().run_cell_magic('time', '', {cells[1]!r})"
    count = remote(namespace["count"], target="simulate", accelerator="tpu-v5e-4")
    assert count() == 4
    with pytest.raises(errors.SerializationError, match=r"CHIPS comes from .* cell 1, line 1"):
        count.options(accelerator="tpu-v5e-16")()


@pytest.mark.parametrize("value", [ASKS, f"torch.device({ASKS})"])
def test_a_device_from_a_prompt_that_keeps_no_source_is_refused(value, monkeypatch):
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)
    namespace = {"__name__": "__main__"}
    exec(f"import torch\ndevice = {value}\ndef where():\n    return device", namespace)
    with pytest.raises(errors.SerializationError, match=r"device is .*cpu.*\n.* inside"):
        remote(namespace["where"], target="simulate", accelerator="l4x4")()


@pytest.fixture
def a_gpu_that_no_framework_can_use(monkeypatch, tmp_path):
    programs.write({"bin/nvidia-smi": "#!/bin/sh\necho '0, GPU-aa, NVIDIA A100-SXM4-40GB'"})
    Path("bin/nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path / 'bin'}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setenv("JAX_PLATFORMS", "cpu")  # That is for the caller alone.


@pytest.mark.usefixtures("a_gpu_that_no_framework_can_use")
class TestAJobThatAskedForAGpu:
    def test_fails_on_torch(self, checkpoint):
        with pytest.raises(errors.JobError, match=r"(?s)has a GPU .* torch .*accelerator='cpu'"):
            run_tuning(model=checkpoint("llama"), accelerator="a100")
        assert not any(Path("outputs").iterdir())

    def test_fails_on_jax_even_if_it_would_fall_back_and_runs_on_a_stand_in(self):
        @remote(accelerator="a100")
        def platform():
            import jax

            try:
                return jax.default_backend()
            except Exception:
                return "fallback"

        with pytest.raises(errors.JobError, match="JAX cannot use it"):
            platform()
        assert platform.options(env={STAND_INS: "1"})() == "cpu"

    def test_fails_where_the_driver_is_too_old_for_torch(self, tmp_path):
        torch = """
            import types
            __version__, version = "9", types.SimpleNamespace(cuda="13.0", hip=None)
            cuda = types.SimpleNamespace(is_available=lambda: False)
        """
        programs.write({"torch/__init__.py": torch}, tmp_path / "site-packages")

        def ask():
            __import__("sys").path.insert(0, str(tmp_path / "site-packages"))
            return __import__("torch").cuda.is_available()

        with pytest.raises(errors.JobError, match="torch 9 cannot start it"):
            remote(ask, accelerator="a100")()
        assert remote(ask)() is False

    def test_fails_on_the_smaller_of_two_with_one_name(self):
        from remotetune.execution.host.worker import accelerator_check

        accelerator_check._check_size("a100")
        with pytest.raises(accelerator_check.Unusable, match="was given NVIDIA A100-SXM4-40GB"):
            accelerator_check._check_size("a100-80gb")
