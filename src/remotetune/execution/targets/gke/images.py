"""Chooses a job's image, and has Kinetic build one with the job's packages."""

import functools
import re
import subprocess
import sys
import tempfile
import threading
from pathlib import Path

from remotetune.env_vars import user_env_vars
from remotetune.errors import InstallError, TargetError
from remotetune.execution.host.node import installer, package_indexes
from remotetune.execution.jobs import records
from remotetune.execution.jobs.protocol import Packages
from remotetune.execution.packaging.env_vars import machine_settings
from remotetune.execution.storage import atomic
from remotetune.execution.targets.gke.cluster_url import ClusterUrl
from remotetune.execution.targets.gke.kinetic_imports import keeping_logging, kinetic

# What Kinetic adds to every image, in versions that a pod can work with.
_IN_IMAGE = ["jax", "keras", "cloudpickle", "google-cloud-storage>=3"]
_BUILDING = (
    "remotetune: waiting for Cloud Build to make an image. Later jobs with these packages reuse it."
)


def base_repository(cluster: ClusterUrl) -> str | None:
    """Where the prebuilt images are, if the target takes one."""
    if cluster.image != "prebuilt":
        return None
    if not (repository := user_env_vars().get("KINETIC_BASE_IMAGE_REPO")):
        raise TargetError(
            "image=prebuilt needs KINETIC_BASE_IMAGE_REPO, since Kinetic publishes no images.\n"
            "  Publish them with `kinetic build-image --repo REPO` and set it to REPO, or leave "
            "image out."
        )
    return repository


def image_for(cluster: ClusterUrl, packages: Packages) -> str:
    if repository := base_repository(cluster):
        return str(kinetic("infra.container_builder").get_prebuilt_image(packages.kind, repository))
    if cluster.image not in ("built", "bundled"):  # The second is Kinetic's word.
        return cluster.image
    kept = records.private_folder("images") / f"{packages.digest}.txt"
    if not kept.exists():
        lines = _to_build_in(packages)
        with atomic.replacing(kept) as file:
            # Kinetic drops a line for JAX unless it is marked.
            file.write("".join(f"{line}  # kn:keep\n" for line in lines).encode())
    return _built(cluster.project, cluster.zone, cluster.name, packages.python, packages.kind, kept)


def _to_build_in(packages: Packages) -> list[str]:
    """The job's packages, or none if a pod has to install them when it starts."""
    # A build has none of the job's files or variables, and no git.
    plain = not any(re.search(r"^-|://|\$\{", line) for line in packages.lines)
    is_constrained = any(package_indexes.UNSENT not in line for line in packages.constraints)
    if not plain or is_constrained or packages.project:
        return []
    versions = _resolved(packages)
    # torch's build depends on the node's driver, and may overwrite the CUDA files of Kinetic's JAX.
    if not versions or "torch" in versions:
        return []
    preferred = {name: pin for name, pin in versions.items() if packages.preferred.get(name) == pin}
    return [*packages.lines, *installer.pins(preferred)]


def _resolved(packages: Packages) -> dict[str, str]:
    """Here a conflict shows in seconds, and in a build after minutes."""
    env = machine_settings() | {"NO_COLOR": "1"}
    command = [env["REMOTETUNE_UV"], "--quiet", "pip", "compile", "wanted.txt", "--no-config"]
    command += ["--constraints", "pins.txt", "--output-file", "all.txt", "--no-build"]
    command += ["--python", sys.executable, "--python-platform", "x86_64-manylinux_2_36"]
    with tempfile.TemporaryDirectory() as scratch:

        def attempt(pins: list[str]) -> str:
            Path(scratch, "pins.txt").write_text("\n".join([*packages.constraints, *pins]))
            done = subprocess.run(command, capture_output=True, text=True, cwd=scratch, env=env)
            return done.stderr.strip() if done.returncode else ""

        Path(scratch, "wanted.txt").write_text("\n".join([*packages.lines, *_IN_IMAGE]), "utf-8")
        if not installer.preferring(packages, attempt):
            resolved = Path(scratch, "all.txt").read_text()
            return dict(re.findall(r"^([\w.-]+)==(\S+)", resolved, re.MULTILINE))
        # The job's packages may only be at odds with the image's, or need building from source.
        Path(scratch, "wanted.txt").write_text("\n".join(packages.lines), "utf-8")
        command.remove("--no-build")
        if "No solution found" in (output := attempt([])):
            raise InstallError(
                f"The job's packages cannot be installed. uv says:\n{output}\n"
                "  Change the project's requirements or pass requirements=."
            )
    return {}


@functools.cache
def _built(project: str, zone: str, cluster: str, python: str, kind: str, listed: Path) -> str:
    build = kinetic("infra.container_builder").get_or_build_container
    # Looking an image up takes a moment, and building one takes minutes.
    timer = threading.Timer(5, print, [_BUILDING], {"file": sys.stderr, "flush": True})
    timer.start()
    try:
        with keeping_logging():
            return str(build(f"python:{python}-slim", str(listed), kind, project, zone, cluster))
    except Exception as error:  # Kinetic passes on whatever Google's clients raise.
        raise TargetError(
            f"Cloud Build made no image for the job: {error}\n"
            f"  `gcloud builds list --project={project}` leads to its log. To do without, name "
            "an image of your own with ?image=IMAGE in the target."
        ) from None
    finally:
        timer.cancel()
