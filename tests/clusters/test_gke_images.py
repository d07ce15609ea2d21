"""Built and custom images. Kinetic prepares each build; Google's two services are stand-ins."""

import io
import os
import shlex
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path
from types import SimpleNamespace

import pytest
import uv
from google.api_core.exceptions import NotFound

from remotetune import errors, jobs, remote
from remotetune.execution.targets.gke.kinetic_imports import kinetic
from tests.clusters.rig.gke.containers import image_folder, image_name
from tests.clusters.rig.gke.layout import IMAGE

pytestmark = pytest.mark.xdist_group("tuning")


@pytest.fixture
def builds(gke, root, monkeypatch):
    """Runs the install command of Kinetic's Dockerfile. Lists the requirements of each build."""
    builder, made = kinetic("infra.container_builder"), []

    def get_tag(request):
        if not list(Path(root, "gke/images").glob(f"*{request.name.rpartition('/')[2]}")):
            raise NotFound("no such tag")

    def create_build(project_id, build):
        source = build.source.storage_source
        raw = gke.bucket.client.bucket(source.bucket).blob(source.object_).download_as_bytes()
        folder = root / "gke/images" / image_name(build.images[0])
        with tarfile.open(fileobj=io.BytesIO(raw)) as archive:
            files = {name: archive.extractfile(name).read().decode() for name in archive.getnames()}
        made.append(files.get("requirements.txt", ""))
        if "six==1.15.0" in made[-1]:
            raise RuntimeError("Build failed with status: FAILURE")
        Path("requirements.txt").write_text(made[-1])
        [line] = [line for line in files["Dockerfile"].splitlines() if "uv pip install" in line]
        wanted = shlex.split(line.partition("--system")[2].replace("/tmp/", ""))
        for command in (
            ["venv", "--relocatable", "--python", "/usr/bin/python3", folder],
            ["pip", "install", "--python", folder, "uv", *wanted],
        ):
            subprocess.run([uv.find_uv_bin(), "--quiet", *command], check=True)
        (folder / "app").mkdir()
        (folder / "app/remote_runner.py").write_text(files["remote_runner.py"])
        Path("requirements.txt").unlink()
        success = SimpleNamespace(status=builder.cloudbuild_v1.Build.Status.SUCCESS)
        return SimpleNamespace(result=lambda timeout: success)

    service = SimpleNamespace(get_tag=get_tag, create_build=create_build)
    monkeypatch.setattr(builder.artifactregistry_v1, "ArtifactRegistryClient", lambda: service)
    monkeypatch.setattr(builder.cloudbuild_v1, "CloudBuildClient", lambda: service)
    return made


@remote
def where_from():
    import jax
    import six

    return six.__version__, jax.__version__, six.__file__, jax.__file__


def test_by_default_an_image_is_built_once_and_a_pod_installs_nothing(gke, builds):
    import jax

    call = where_from.options(target=gke.url.partition("?")[0], accelerator="cpu")
    for _ in range(2):
        *versions, six_file, jax_file = call.options(requirements=["six==1.16.0", "jax"])()
    assert (versions, len(builds)) == (["1.16.0", jax.__version__], 1)
    assert six_file.startswith("/images/") and jax_file.startswith("/images/")


@pytest.mark.parametrize(
    ("line", "error", "message", "count"),
    [
        ("six==0.0.1", errors.InstallError, "No solution found", 0),
        ("six==1.15.0", errors.TargetError, "(?s)status: FAILURE.*image=IMAGE", 1),
    ],
)
def test_an_image_that_cannot_be_built_starts_no_job(gke, builds, line, error, message, count):
    with pytest.raises(error, match=message):
        remote(abs, target=gke.url.partition("?")[0], accelerator="cpu", requirements=[line])(1)
    assert (len(builds), jobs()) == (count, [])


def test_a_custom_image_lends_its_packages_and_needs_no_uv(gke, root):
    name = f"registry.invalid/team/trainer:{os.getpid()}"
    folder = root / "gke/images" / image_name(name)
    venv = ["venv", "--quiet", "--system-site-packages", "--python", "/usr/bin/python3", folder]
    subprocess.run([uv.find_uv_bin(), *venv], check=True)
    shutil.copytree(Path(sys.prefix, "image/app"), folder / "app")
    [packages] = folder.glob("lib/*/site-packages")
    (packages / "base.pth").write_text(f"/image/{packages.relative_to(folder)}\n")
    (packages / "in_house.py").write_text("VALUE = 7")
    assert image_folder(root / "gke", name)

    @remote(target=gke.url.replace(IMAGE, name), requirements=["six==1.16.0"])
    def look():
        import in_house
        import six

        return in_house.VALUE, six.__version__, shutil.which("uv", path="/usr/bin:/bin")

    assert look() == (7, "1.16.0", None)
