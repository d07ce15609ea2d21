import fcntl
import os
import shlex
import subprocess
from pathlib import Path

import pytest
import uv

from remotetune import errors
from remotetune.execution.host.node import package_indexes
from remotetune.execution.host.node.installer import Installer
from remotetune.execution.host.node.torch_builds import GPUS_ELSEWHERE, TorchBuild
from remotetune.execution.jobs.protocol import EnvVars, Packages
from remotetune.execution.transport import interpreter
from tests import programs


def installer(home, lines, *, kind="cpu", preferred=None, environ=None):
    packages = Packages(interpreter.python_version(), kind, lines, [], preferred or {}, [])
    environ = environ or os.environ | {"REMOTETUNE_UV": uv.find_uv_bin()}
    return Installer(home, packages, EnvVars({}, {}), environ)


def installed(folder):
    return {path.stem for path in folder.glob("lib/*/site-packages/*.dist-info")}


def test_only_the_preferred_version_that_is_in_the_way_is_given_up(home):
    # This python-dateutil wants six>=1.5.
    preferred = {"six": "1.4.1", "iniconfig": "2.0.0"}
    building = installer(home, ["python-dateutil==2.9.0", "iniconfig"], preferred=preferred)
    assert building.wait(120)
    assert "iniconfig-2.0.0" in installed(building.folder)
    assert "six-1.4.1" not in installed(building.folder)


def test_what_a_killed_build_left_is_built_again_with_bytecode(home, monkeypatch):
    monkeypatch.delenv("UV_COMPILE_BYTECODE")
    building = installer(home, ["iniconfig"])
    programs.write({"bin/python": "half", "junk": ""}, building.folder)
    assert building.wait(120)
    assert not (building.folder / "junk").exists()
    assert list(building.folder.glob("lib/*/site-packages/iniconfig/__pycache__/*.pyc"))
    subprocess.run([building.folder / "bin/python", "-c", "import iniconfig"], check=True)


def with_broken_first_install(home, ending):
    """The real uv, except that its first install ends after a package's metadata."""
    here = Path.cwd()
    script = f"""\
        #!/bin/sh
        [ $2 = pip ] && mkdir {shlex.quote(str(here / "tried"))} || exec {uv.find_uv_bin()} "$@"
        {uv.find_uv_bin()} pip install --python "$5" iniconfig
        rm -r "$5"/lib/*/site-packages/iniconfig
        cd {shlex.quote(str(here))}
        {ending}
    """
    programs.write({"uv": script})
    (here / "uv").chmod(0o755)
    made = installer(home, ["iniconfig"], environ=os.environ | {"REMOTETUNE_UV": str(here / "uv")})
    made._torch = TorchBuild("cpu", "cpu")  # Behind a mirror there would be no second try.
    return made


def assert_the_next_job_has_its_package(home):
    building = installer(home, ["iniconfig"])
    assert building.wait(120)
    subprocess.run([building.folder / "bin/python", "-c", "import iniconfig"], check=True)


@pytest.mark.parametrize(
    ("ending", "cause"), [("kill -9 $$", "uv was killed"), ("echo No space; exit 2", "No space")]
)
def test_an_install_that_broke_off_is_not_finished_by_a_second_try(home, ending, cause):
    with pytest.raises(errors.InstallError, match=cause):
        with_broken_first_install(home, ending).wait(120)
    assert_the_next_job_has_its_package(home)


def test_an_install_that_a_cancelled_job_has_ended_and_reaped_is_not_taken_as_done(home):
    os.mkfifo("pid")
    os.mkfifo("reaped")
    # `cat` holds the output open, so the installer waits for uv only after we have.
    building = with_broken_first_install(home, "cat reaped & echo $$ > pid; kill $$")
    building.wait(0)
    os.waitpid(int(Path("pid").read_text()), 0)
    Path("reaped").write_text("")
    with pytest.raises(errors.InstallError, match="uv was killed"):
        building.wait(120)
    assert_the_next_job_has_its_package(home)


@pytest.fixture
def host(home, monkeypatch):
    """uv is a stand-in here: these builds take gigabytes, and need hardware to be of use."""

    def install(kind="gpu", gpu=None, driver="", also="", line="flax", **variables):
        tools = Path(f"tools-{os.urandom(4).hex()}").absolute()
        stand_in = f"""\
            #!/bin/sh
            for last; do :; done
            site=$last/lib/python3/site-packages
            if [ $2 = venv ]; then
                mkdir -p $last/bin $site/jax-0.10.2.dist-info $site/{also}.dist-info
                exec touch $last/bin/python
            fi
            backend=$(echo "$@" | sed -n 's/.*--torch-backend//p')
            echo "$(cat requirements.txt)$backend" >> {shlex.quote(str(tools / "asked"))}
        """
        smi = f"""\
            #!/bin/sh
            case $1 in *driver_version) echo {driver} ;; *) echo "0, GPU-aa, {gpu}" ;; esac
        """
        programs.write({"uv": stand_in, "nvidia-smi": smi if gpu else "#!/bin/sh"}, tools)
        for program in tools.iterdir():
            program.chmod(0o755)
        (tools / "asked").touch()
        monkeypatch.setenv("PATH", f"{tools}{os.pathsep}{os.defpath}")
        monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
        environ = {"PATH": os.defpath, "PIP_CONFIG_FILE": os.devnull} | variables
        environ["REMOTETUNE_UV"] = str(tools / "uv")
        assert installer(home, [line], kind=kind, environ=environ).wait(60)
        return (tools / "asked").read_text().splitlines()

    return install


@pytest.mark.parametrize(
    ("kind", "also", "asked"),
    [
        ("cpu", "", ["flax cpu"]),
        ("tpu", "", ["flax cpu", "jax[tpu]==0.10.2 cpu"]),
        ("gpu", "", ["flax auto", "jax[cuda12]==0.10.2 auto"]),
        ("gpu", "nvidia_cudnn_cu13-9", ["flax auto", "jax[cuda13]==0.10.2 auto"]),
        ("gpu", "jax_cuda12_plugin-0.10.2", ["flax auto"]),
    ],
)
def test_the_accelerator_decides_the_builds(host, kind, also, asked):
    assert host(kind, "NVIDIA L4", "580.65.06", also) == asked


MIRROR = {"PIP_INDEX_URL": "https://mirror.invalid/simple"}


@pytest.mark.parametrize(
    ("gpu", "driver", "variables", "backend"),
    [
        ("Tesla V100-SXM2-16GB", "580.65.06", {}, "cu126"),
        ("Tesla P4", "580.65.06", MIRROR, "cu126"),
        ("Tesla T4", "580.65.06", {}, "auto"),
        ("NVIDIA L4", "550.54.15", MIRROR, "auto"),
        ("NVIDIA L4", "580.65.06", MIRROR, ""),
        (None, "", {}, "cu126"),
        (None, "", MIRROR, "cu126"),
        # A login node's own GPU says nothing of the compute nodes'.
        ("Tesla T4", "580.65.06", {GPUS_ELSEWHERE: "a100,ib"}, "cu126"),
        ("Tesla P4", "535.104.05", {GPUS_ELSEWHERE: "nvidia_b200"}, "cu130"),
        ("Tesla P4", "535.104.05", {"UV_TORCH_BACKEND": "cu118"}, ""),
        ("Tesla P4", "535.104.05", {"UV_FIND_LINKS": "/wheels"}, ""),
    ],
)
def test_torchs_build_suits_the_gpu_and_its_driver(host, gpu, driver, variables, backend):
    assert host("gpu", gpu, driver, **variables)[0] == f"flax {backend}".strip()


def test_an_environment_serves_only_hosts_that_would_choose_its_build(host):
    assert host()
    assert host(UV_TORCH_BACKEND="cu126")
    assert host(UV_TORCH_BACKEND="rocm6.4")
    assert host(gpu="NVIDIA L4", driver="580.65.06")
    assert host(gpu="NVIDIA L4", driver="550.54.15")
    assert not host(gpu="NVIDIA H100", driver="590.44.01")
    # A compute node finds what the login node has built.
    assert host(line="six", **{GPUS_ELSEWHERE: ""}, **MIRROR)
    assert not host(gpu="NVIDIA L4", driver="580.65.06", line="six", **{GPUS_ELSEWHERE: ""})


def test_a_host_that_cannot_lock_uses_a_finished_environment_and_builds_none(
    host, home, monkeypatch
):
    def flock(*_):
        raise OSError(524, "Unknown error 524")

    host("cpu")
    [ready] = home.glob("environments/*/ready")
    os.utime(ready, (0, 0))
    monkeypatch.setattr(fcntl, "flock", flock)
    assert (host("cpu"), ready.stat().st_mtime > 0) == ([], True)
    with pytest.raises(errors.InstallError, match=r"cannot lock.*524.*\n  .*\?home=FOLDER"):
        host("cpu", line="six")


def test_pips_settings_are_read_as_pip_reads_them(tmp_path):
    config = "[global]\nindex-url = https://a/simple\ncert = /a.pem\n"
    config += "[install]\nextra-index-url =\n  https://b\n  https://c"
    programs.write({".config/pip/pip.conf": config})
    environ = {"HOME": str(tmp_path), "PIP_CERT": "/b.pem", "PIP_FIND_LINKS": f"{tmp_path} /gone"}
    assert package_indexes.uv_env_vars(package_indexes.pip_settings(environ)) == {
        "UV_INDEX_URL": "https://a/simple",
        "UV_EXTRA_INDEX_URL": "https://b https://c",
        "UV_FIND_LINKS": str(tmp_path),
        "SSL_CERT_FILE": "/b.pem",
    }
