import functools
import os
import sys
import tempfile

import pytest
from hypothesis import settings

os.environ.update(
    HF_HUB_DISABLE_TELEMETRY="1",
    WANDB_MODE="offline",
    NO_GCE_CHECK="true",
    TPU_SKIP_MDS_QUERY="1",
    XLA_PYTHON_CLIENT_PREALLOCATE="false",
    HYPOTHESIS_STORAGE_DIRECTORY=os.path.join(tempfile.gettempdir(), "remotetune-hypothesis"),
)
if "PYTEST_XDIST_WORKER" in os.environ:
    os.environ.setdefault("OMP_NUM_THREADS", "1")

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def home(tmp_path, tmp_path_factory, monkeypatch):
    """Each test has its own working folder and job records, and leaves no job running."""
    for name in list(os.environ):
        if name.startswith(("REMOTETUNE_", "KINETIC_")):
            monkeypatch.delenv(name)
    folder = tmp_path_factory.mktemp("home")
    monkeypatch.setenv("REMOTETUNE_HOME", str(folder))
    monkeypatch.chdir(tmp_path)
    yield folder
    for job in folder.glob("jobs/*"):
        (job / "cancel").touch()


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    """Gives the folder of a tiny random model, saved by transformers."""

    @functools.cache
    def make(name):
        from tests import tiny

        return tiny.save(name, tmp_path_factory.mktemp(name))

    return make


@pytest.fixture(params=["torch", "jax"])
def engine(request):
    return request.param


@pytest.fixture(autouse=True, scope="module")
def _release_compiled_functions():
    yield
    if jax := sys.modules.get("jax"):
        jax.clear_caches()
