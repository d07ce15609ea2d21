import os
import shlex
import subprocess
from pathlib import Path

import pytest
import uv

from remotetune.execution import interpreter
from remotetune.execution.host import indexes
from remotetune.execution.host.installer import Installer
from remotetune.execution.protocol import Packages, Variables
from tests import programs


def installer(home, lines, *, kind="cpu", preferred=None, environ=None):
    packages = Packages(interpreter.python_version(), kind, lines, [], preferred or {}, [])
    environ = environ or os.environ | {"REMOTETUNE_UV": uv.find_uv_bin()}
    return Installer(home, packages, Variables({}, {}), environ)


def installed(folder):
    return {path.stem for path in folder.glob("lib/*/site-packages/*.dist-info")}


def test_only_the_preferred_version_that_is_in_the_way_is_given_up(home):
    # This python-dateutil wants six>=1.5.
    preferred = {"six": "1.4.1", "iniconfig": "2.0.0"}
    building = installer(home, ["python-dateutil==2.9.0", "iniconfig"], preferred=preferred)
    assert building.wait(120)
    assert "iniconfig-2.0.0" in installed(building.folder)
    assert "six-1.4.1" not in installed(building.folder)


def test_what_a_killed_build_left_is_built_again_with_bytecode(home):
    building = installer(home, ["iniconfig"])
    programs.write({"bin/python": "half", "junk": ""}, building.folder)
    assert building.wait(120)
    assert not (building.folder / "junk").exists()
    assert list(building.folder.glob("lib/*/site-packages/iniconfig/__pycache__/*.pyc"))
    subprocess.run([building.folder / "bin/python", "-c", "import iniconfig"], check=True)


@pytest.mark.parametrize(
    ("kind", "also", "driver", "asked"),
    [
        ("cpu", "", False, ["flax cpu"]),
        ("tpu", "", False, ["flax cpu", "jax[tpu]==0.10.2 cpu"]),
        ("gpu", "", True, ["flax auto", "jax[cuda12]==0.10.2 auto"]),
        ("gpu", "nvidia_cudnn_cu13-9", False, ["flax", "jax[cuda13]==0.10.2"]),
        ("gpu", "jax_cuda12_plugin-0.10.2", False, ["flax"]),
    ],
)
def test_the_accelerator_decides_the_builds(home, monkeypatch, kind, also, driver, asked):
    """uv is a stand-in here: these builds take gigabytes, and need hardware to be of use."""
    stand_in = f"""\
        #!/bin/sh
        for last; do :; done
        site=lib/python3/site-packages
        [ $2 = venv ] && exec mkdir -p $last/$site/jax-0.10.2.dist-info $last/$site/{also}.dist-info
        backend=$(echo "$@" | sed -n 's/.*--torch-backend//p')
        echo "$(cat requirements.txt)$backend" >> {shlex.quote(str(Path("asked").absolute()))}
    """
    programs.write({"uv": stand_in})
    Path("uv").chmod(0o755)
    monkeypatch.setattr("remotetune.execution.host.installer.find_chips", lambda: driver)
    environ = {
        "PATH": os.defpath,
        "PIP_CONFIG_FILE": os.devnull,
        "REMOTETUNE_UV": os.path.abspath("uv"),
    }
    assert installer(home, ["flax"], kind=kind, environ=environ).wait(60)
    assert Path("asked").read_text().splitlines() == asked


def test_pips_settings_are_read_as_pip_reads_them(tmp_path):
    config = "[global]\nindex-url = https://a/simple\ncert = /a.pem\n"
    config += "[install]\nextra-index-url =\n  https://b\n  https://c"
    programs.write({".config/pip/pip.conf": config})
    environ = {"HOME": str(tmp_path), "PIP_CERT": "/b.pem", "PIP_FIND_LINKS": f"{tmp_path} /gone"}
    assert indexes.uv_variables(indexes.pip_settings(environ)) == {
        "UV_INDEX_URL": "https://a/simple",
        "UV_EXTRA_INDEX_URL": "https://b https://c",
        "UV_FIND_LINKS": str(tmp_path),
        "SSL_CERT_FILE": "/b.pem",
    }
