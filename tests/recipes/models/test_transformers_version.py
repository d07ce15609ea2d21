import json
import shutil
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

import pytest
import uv

from remotetune import errors
from tests import programs


def of_the_future(folder, **more):
    config = Path(shutil.copytree(folder, "future"), "config.json")
    config.write_text(json.dumps(json.loads(config.read_text()) | {"model_type": "llama99"} | more))
    return {"name": "future"}


def test_an_unknown_model_type_names_the_installed_version_and_the_upgrade(checkpoint, tune):
    said = f"'llama99', which transformers {version('transformers')} does not know"
    with pytest.raises(errors.ModelError, match=f"{said}.\n.*--upgrade transformers.*jax extra"):
        tune(model=of_the_future(checkpoint("llama")), engine="torch")


def test_a_model_with_its_own_code_needs_trust_and_no_upgrade(checkpoint, tune):
    model = of_the_future(checkpoint("llama"), auto_map={"AutoConfig": "own.Config"})
    with pytest.raises(errors.ModelError, match=r"set model\.trust_remote_code"):
        tune(model=model, engine="torch")


@pytest.mark.jax  # That extra's transformers is the one that fails.
@pytest.mark.long
def test_kernels_that_a_newer_transformers_left_behind_are_named(checkpoint, monkeypatch):
    install = [uv.find_uv_bin(), "pip", "install", "--python", sys.executable, "--target", "left"]
    subprocess.run([*install, "--no-deps", "kernels==0.19.3", "tomlkit"], check=True)
    monkeypatch.setenv("PYTHONPATH", "left", prepend=":")
    done = programs.command("sample", "--model", checkpoint("llama"), "Hi")
    assert "pip uninstall kernels" in done.stderr
