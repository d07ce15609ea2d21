"""Builds a job's environment with uv, once for each set of packages."""

import contextlib
import functools
import os
import platform
import re
import shutil
import site
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Mapping
from concurrent import futures
from pathlib import Path

from remotetune.errors import InstallError
from remotetune.execution.host.node import package_indexes, torch_builds
from remotetune.execution.jobs.protocol import READY, EnvVars, Packages
from remotetune.execution.jobs.secrets import Masker
from remotetune.execution.storage import atomic, digests, locks
from remotetune.execution.storage.blob_store import BlobStore
from remotetune.execution.transport import interpreter


class Installer:
    def __init__(
        self,
        home: Path,
        packages: Packages,
        env_vars: EnvVars,
        environ: Mapping[str, str],
        *,
        layered: bool = False,
    ) -> None:
        """With `layered`, this Python's packages can be imported too, behind the job's own."""
        self._layered = layered and packages.python == interpreter.python_version()
        self._home = home
        self._packages = packages
        self._masker = Masker([*env_vars.secret.values(), *env_vars.inline.values()])
        self._inherited_files: tuple[int, ...] = ()
        self._outcome: futures.Future[None] | None = None
        text = "\n".join([*packages.lines, *packages.constraints, packages.project])
        needed = {
            name: value
            for name, value in (env_vars.inline | env_vars.secret).items()
            if f"${{{name}}}" in text
            or (name.startswith(("UV_", "PIP_")) and name in env_vars.secret)
        }
        environ = {**environ, **env_vars.plain, **needed}
        self._indexes = package_indexes.choose(packages, environ)
        self._torch = torch_builds.choose(packages.kind, self._indexes, environ)
        # Hosts of two architectures may share a home.
        name = f"{packages.digest}-{platform.machine()}-{self._torch.key}"
        self.folder = home / "environments" / name
        # A container's environment serves one job, which compiles only what it imports.
        compiling = {} if layered else {"UV_COMPILE_BYTECODE": "1"}
        self._environ = compiling | self._indexes.defaults | environ | {"NO_COLOR": "1"}

    @property
    def _is_ready(self) -> bool:
        # The interpreter is a link, which an upgrade of the host can break.
        return (self.folder / READY).exists() and (self.folder / "bin/python").exists()

    def wait(self, seconds: float) -> bool:
        """Start on the environment, and say whether it is ready within `seconds`."""
        if not self._outcome:
            self._outcome = futures.Future()
            threading.Thread(target=self._run, args=[self._outcome], daemon=True).start()
        if is_done := bool(futures.wait([self._outcome], seconds).done):
            self._outcome.result()  # Raises what the build did.
        return is_done

    def _run(self, outcome: "futures.Future[None]") -> None:
        try:
            self._ensure()
            outcome.set_result(None)
        except Exception as error:
            outcome.set_exception(error)

    def _ensure(self) -> None:
        """Of jobs that race, one builds the environment and the others wait."""
        # A finished one takes no lock, since on some clusters only the login nodes can.
        with contextlib.suppress(FileNotFoundError):
            os.utime(self.folder / READY)  # First, so that `prune` keeps it.
            if self._is_ready:
                return
        atomic.private(self.folder.parent)
        with contextlib.ExitStack() as stack:
            try:
                lock = stack.enter_context(locks.holding(self.folder.with_suffix(".lock")))
            except OSError as error:
                raise InstallError(
                    f"its packages cannot be installed, since {platform.node()} cannot lock files "
                    f"in {self._home}: {error.strerror}.\n"
                    "  Name a folder on another file system with ?home=FOLDER in the target."
                ) from None
            if not self._is_ready:
                # If we are killed and uv is not, the next builder waits for uv.
                self._inherited_files = (lock.fileno(),)
                shutil.rmtree(self.folder, ignore_errors=True)
                try:
                    self._build(self.folder)
                except InstallError:
                    shutil.rmtree(self.folder, ignore_errors=True)
                    raise
            (self.folder / READY).touch()

    def check_install(self) -> None:
        """Raise what `wait` would, as far as that shows without installing."""
        with tempfile.TemporaryDirectory() as scratch:
            self._build(Path(scratch, "environment"), "--dry-run")

    def _build(self, folder: Path, *flags: str) -> None:
        wanted, own = self._packages.python, interpreter.python_version()
        python = sys.executable if wanted == own else wanted
        if output := self._uv("venv", "--no-project", "--python", python, folder):
            raise InstallError(
                f"the caller runs Python {wanted}, {platform.node()} has {own}, and uv made no "
                f"environment with {wanted}:\n{output}\n  Install Python {wanted} on the host."
            )
        if self._layered:
            _put_own_packages_behind(folder)
            if self._has_all(folder):
                return
        with tempfile.TemporaryDirectory(dir=folder) as scratch:
            self._install(folder, Path(scratch), self._packages.lines, *flags)
            if build := self._jax_build(folder):
                options = [line for line in self._packages.lines if line.startswith("-")]
                self._install(folder, Path(scratch), [*options, build], *flags)

    def _has_all(self, scratch: Path) -> bool:
        """Whether this Python's packages will do. If not, none is used in place of the job's."""
        packages = self._packages
        if packages.content or packages.project:
            return False
        exact = {name: pin for name, pin in packages.preferred.items() if name in Packages.PICKLED}
        (scratch / "wanted.txt").write_text("\n".join(packages.lines), "utf-8")
        (scratch / "exact.txt").write_text("\n".join(packages.constraints + pins(exact)), "utf-8")
        command = [self._environ["REMOTETUNE_UV"], "pip", "install", "--python", sys.executable]
        command += ["--dry-run", "--offline", "--break-system-packages"]
        command += ["--requirements", "wanted.txt", "--constraints", "exact.txt"]
        done = subprocess.run(command, capture_output=True, cwd=scratch, env=self._environ)
        return b"Would make no changes" in done.stderr

    def _install(self, folder: Path, scratch: Path, lines: list[str], *flags: str) -> None:
        for digest in self._packages.content:
            staged = BlobStore(self._home).folder(digest)
            if staged and not (scratch / digest).exists():  # A build writes beside its source.
                digests.copy(digests.everything(staged), scratch / digest)
        requirements, constraints = scratch / "requirements.txt", scratch / "constraints.txt"
        text = "\n".join(lines).replace(Packages.STAGED, scratch.as_uri())
        requirements.write_text(text, "utf-8")
        command = ["pip", "install", "--python", folder, *flags]
        command += ["--requirements", requirements.name, "--constraints", constraints.name]
        if self._packages.project:  # uv takes its settings from the working folder.
            (scratch / "pyproject.toml").write_text(self._indexes.project, "utf-8")
            command += ["--requirements", "pyproject.toml"]
        if self._indexes.no_index:
            command.append("--no-index")

        def attempt(backend: list[str], pinned: list[str]) -> str:
            constraints.write_text("\n".join([*self._packages.constraints, *pinned]), "utf-8")
            return self._uv(*command, *backend, cwd=scratch)

        # PyTorch's own index may be out of reach, and the usual one then serves.
        preferred = [["--torch-backend", self._torch.backend]] if self._torch.backend else []
        before = _installed(folder)
        for backend in (*preferred, []):
            if not (output := preferring(self._packages, functools.partial(attempt, backend))):
                return
            if _installed(folder) != before:  # uv would take half a package for a whole one.
                break
        if unsent := re.search(rf"{package_indexes.UNSENT}/([\w-]+)", output):
            raise InstallError(
                f"a package needs {unsent[1]}, which is a member of the uv workspace and was not "
                f"sent. uv says:\n{output}\n  Add {unsent[1]} to the project's dependencies, or to "
                "requirements=."
            )
        raise InstallError(
            f"its packages cannot be installed on {platform.node()}. uv says:\n{output}\n"
            "  Change the project's requirements or pass requirements=. `remotetune doctor` "
            "checks the host's access to packages."
        )

    def _jax_build(self, folder: Path) -> str | None:
        """JAX reaches an accelerator through an extra, also when only another package names it."""
        installed = _installed(folder)
        has_plugin = any(re.match(r"libtpu|jax_(cuda|rocm)", name) for name in installed)
        if "jax" not in installed or has_plugin or self._packages.kind == "cpu":
            return None
        # The two CUDA generations' packages overwrite each other's files, so follow torch's.
        cuda = "cuda13" if "nvidia_cudnn_cu13" in installed else "cuda12"
        return f"jax[{'tpu' if self._packages.kind == 'tpu' else cuda}]=={installed['jax']}"

    def _uv(self, *arguments: object, cwd: Path | None = None) -> str:
        """uv's output if it failed, and otherwise nothing."""
        with subprocess.Popen(
            [self._environ["REMOTETUNE_UV"], "--quiet", *map(str, arguments)],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            cwd=cwd or os.sep,
            env=self._environ,
            pass_fds=self._inherited_files,
        ) as process:
            said = process.stdout.read() if process.stdout else b""
            try:
                status = os.waitstatus_to_exitcode(os.waitpid(process.pid, 0)[1])
            except ChildProcessError:  # `process_tree.end` has reaped it. Popen would report 0.
                status = -1
        if status < 0:
            raise InstallError(
                f"uv was killed on {platform.node()} while it installed the job's packages.\n"
                "  Check that the host has memory free, and submit the job again."
            )
        output = self._masker.mask(said.decode(errors="replace")).rstrip()[-6000:]
        return (output or f"exit status {status}") if status else ""


def _installed(folder: Path) -> dict[str, str]:
    """Each package's version."""
    return dict(path.stem.lower().split("-", 1) for path in folder.glob("lib/*/*/*-*.dist-info"))


def _put_own_packages_behind(folder: Path) -> None:
    """`--system-site-packages` would miss those of an image whose Python is in an environment."""
    [packages] = folder.glob("lib/*/site-packages")
    lines = (f"import site; site.addsitedir({own!r})\n" for own in site.getsitepackages())
    # Python reads these files in the order of their names.
    (packages / "zz_image.pth").write_text("".join(lines), "utf-8")


def pins(versions: Mapping[str, str]) -> list[str]:
    return [f"{name}=={version}" for name, version in versions.items()]


def preferring(packages: Packages, attempt: Callable[[list[str]], str]) -> str:
    """Try with the preferred versions, then without those in the way. Returns uv's last error."""
    preferred = packages.preferred
    while (output := attempt(pins(preferred))) and (blamed := _in_the_way(preferred, output)):
        preferred = {name: preferred[name] for name in preferred.keys() - blamed}
    return output


def _in_the_way(preferred: Mapping[str, str], output: str) -> set[str]:
    """The preferred versions that the resolver names in explaining why it found no solution."""
    pinned = re.findall(r"([\w.-]+)(?:\[\S*\]|\{[^}]*\})?==", output)
    return preferred.keys() & set(pinned) if "No solution" in output else set()
