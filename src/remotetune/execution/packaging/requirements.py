"""Reads what a job needs installed: from `requirements=`, pyproject.toml or requirements.txt."""

import functools
import os
import re
import tempfile
import tomllib
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any
from urllib.parse import quote, unquote

from packaging.markers import Marker
from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name

from remotetune.encoding import decode
from remotetune.errors import ConfigError
from remotetune.execution.host.node.package_indexes import UNSENT
from remotetune.execution.jobs.protocol import Packages
from remotetune.execution.jobs.warning import warn
from remotetune.execution.packaging import project, url_passwords
from remotetune.execution.packaging.uv_config import UvConfig, name_in, standalone_toml
from remotetune.execution.packaging.uv_workspaces import Project
from remotetune.execution.storage import digests

Source = Sequence[str] | str | os.PathLike[str] | None

_WITH_A_FILE = re.compile(
    r"(?:-(?P<short>[rcef])|--(?P<long>requirement|constraint|editable|find-links))[\s=]*(?P<value>.+)"
)
_ARCHIVES = (".whl", ".tar.gz", ".zip")


class Requirements:
    """Lines that mean the same on a host: nothing in them points at this machine's files."""

    def __init__(
        self,
        source: Source,
        root: Path,
        stage: Callable[[digests.Files], str],
        secrets: Mapping[str, str] | None = None,
    ) -> None:
        self.lines: list[str] = []
        self.constraints: list[str] = []
        self.content: list[str] = []
        self.named: list[Requirement] = []
        # remotetune is shipped and never fetched, so a line that names it leaves only its extras.
        self.own_extras: set[str] = set()
        self.uv = UvConfig()
        self._root = root.resolve()
        self._stage = stage
        self._secrets = dict(secrets or {})
        self._seen: set[tuple[Path, str]] = set()
        self._places: dict[Path, str] = {}
        # The local packages, each with an extra, whose dependencies are being read.
        self._within: list[tuple[Path, str]] = []
        self._read = functools.cache(_toml)  # Each member of a workspace reads all the others.
        self._project = Project(self._root / "pyproject.toml", self._read)
        self._members = dict(self._project.members)
        self._sent: set[str] = set()
        if source is None:
            self._from_project()
        elif isinstance(source, str | os.PathLike):
            self._file(Path(os.path.expanduser(source)))
        else:
            self._lines(source, Path.cwd(), "requirements")
        self._keep_members_from_indexes()

    def _keep_members_from_indexes(self) -> None:
        """Only a host learns that a third party's package needs one. The project is sent anyway."""
        placed = {name_in(line) for line in self.constraints if "://" in line}
        placed |= {*self._sent, *(name_in(needed) for needed in self.named), "remotetune"}
        self.constraints += [
            f"{name} @ {UNSENT}/{name}"
            for name, folder in sorted(self._members.items())
            if name not in placed and folder != self._root
        ]

    def _from_project(self) -> None:
        project, listed = self._project, self._root / "requirements.txt"
        self.uv.add_settings(project)
        if project.metadata.get("dependencies"):
            self._pyproject(project.path)
        elif listed.is_file():
            self._file(listed)
        elif project.members and not project.metadata:  # A root that only gathers its members.
            self._lines(project.members, self._root, str(project.path))
        elif (self._root / "setup.py").exists() or "poetry" in project.table.get("tool", {}):
            warn(
                f"The packages of {self._root} are listed neither under [project] in "
                "pyproject.toml nor in requirements.txt, so the host gets none. Pass requirements=."
            )

    def _file(self, path: Path) -> None:
        if path.suffix == ".toml":
            self._pyproject(path)
        elif self._is_new(path, ""):
            self._lines(_logical_lines(path), path.parent, str(path))

    def _pyproject(self, path: Path, extras: Iterable[str] = ()) -> None:
        _text(path)  # It has to be there.
        project = Project(path, self._read)
        self._members |= project.members
        self.uv.add_settings(project)
        for extra in ("", *extras):
            for line in _dependencies(project, extra) if self._is_new(path, extra) else ():
                needed = _parsed(line, str(path))
                if name_in(line) == project.name != "remotetune":
                    self._pyproject(path, sorted(needed.extras))
                elif _has_source(needed, project):
                    self._sourced(needed, extra, project)
                else:
                    self._package(line, path.parent, str(path))

    def _sourced(self, needed: Requirement, extra: str, project: Project) -> None:
        for line in self.uv.add_sources(needed, extra, project):
            self._package(line, project.path.parent, str(project.path), is_sourced=True)

    def _needs_of(self, package: Project, extras: Iterable[str], marker: Marker | None) -> None:
        """Name what a local package takes from a source, or a host would ask an index for it."""
        origin, is_virtual = str(package.path), package.uv.get("package") is False
        for line in package.table.get("build-system", {}).get("requires", []):
            if name_in(line) in package.local_names():
                raise ConfigError(
                    f"{origin} is built with {name_in(line)}, which a host would take from an "
                    "index.\n  Build a wheel of the package here, and name that in requirements=."
                )
        for extra in ("", *extras):
            if (package.path, extra) in self._within:
                continue
            self._within.append((package.path, extra))
            for line in _package_dependencies(package, extra):
                needed = _parsed(line, origin)
                if marker:
                    both = f"({marker}) and ({needed.marker})"
                    needed.marker = Marker(both) if needed.marker else marker
                if name_in(line) == package.name:
                    self._needs_of(package, sorted(needed.extras), needed.marker)
                elif _has_source(needed, package):
                    self._sourced(needed, extra, package)
                elif is_virtual or name_in(line) == "remotetune":
                    self._package(str(needed), package.path.parent, origin)
            self._within.pop()

    def _lines(self, lines: Iterable[str], base: Path, origin: str) -> None:
        for line in filter(None, map(str.strip, lines)):
            option = _WITH_A_FILE.fullmatch(line)
            if not option:
                if line.startswith("-"):
                    self.lines.append(line)
                else:
                    self._package(line, base, origin)
                continue
            flag, value = option["short"] or option["long"][0], option["value"].strip("'\"")
            if flag == "e":
                is_place = re.match(r"\w[\w+]*:|[./~]", value)
                self._package(value if is_place else f"./{value}", base, origin)
            elif not (path := _local(value, base)):
                self.lines.append(line)
            elif flag == "r":
                self._file(path)
            elif flag == "c":
                self.constraints += _logical_lines(path)
            else:
                self.lines.append(f"--find-links {self._staged(path, origin)}")

    def _package(self, line: str, base: Path, origin: str, *, is_sourced: bool = False) -> None:
        text = re.split(r"\s+--?[a-zA-Z]", line)[0]  # Without --hash and the like.
        is_place = re.match(r"[./~]|\$\{|[\w+]+://|[^@;<>=]*/", text) or text.endswith(_ARCHIVES)
        if not is_place or re.match(r"[\w.-]+\s*(\[.*\])?\s*@", text):
            needed = _parsed(text, origin)
            if canonicalize_name(needed.name) == "remotetune":
                self.own_extras |= needed.extras
                return
            member = None if is_sourced else self._project.members.get(name_in(needed.name))
            if path := _local(needed.url, base) if needed.url else member:
                self._folder_or_archive(path, sorted(needed.extras), origin, needed.marker)
            else:
                self.named.append(needed)
                self.lines.append(line)
            return
        place, _, extras = text.removesuffix("]").partition("[")
        wanted = re.findall(r"[\w.-]+", extras)
        if path := _local(place, base):
            self._folder_or_archive(path, wanted, origin)
        elif re.search(r"(/|egg=)remotetune(\.git|-\d.*)?([@#].*)?$", place):
            self.own_extras |= set(wanted)
        else:
            self.lines.append(line)

    def _folder_or_archive(
        self, path: Path, extras: list[str], origin: str, marker: Marker | None = None
    ) -> None:
        package = Project(path / "pyproject.toml", self._read)
        is_static = package.metadata and "dependencies" not in package.metadata.get("dynamic", [])
        if package.name == "remotetune" or re.match(r"remotetune-\d", path.name):
            self.own_extras |= set(extras)
        # The project itself is sent as it is, unless an installed package asks for it.
        elif path.resolve() == self._root and is_static and not self._within:
            self._pyproject(package.path, extras)
        else:
            self._sent.add(package.name or name_in(re.split(r"-\d", path.name)[0]))
            if package.uv.get("package") is not False:
                place = self._staged(path, origin, standalone_toml(package))
                chosen = f"[{','.join(extras)}]" if extras else ""
                self.lines.append(f"{place}{chosen}{f' ; {marker}' * bool(marker)}")
            if path.is_dir():
                self._needs_of(package, extras, marker)

    def _staged(self, path: Path, origin: str, pyproject: str = "") -> str:
        """`pyproject` is a text to send in place of the folder's own."""
        if not path.exists():
            raise ConfigError(f"{origin} names {path}, which does not exist.\n  Check the path.")
        if path not in self._places:
            is_folder = path.is_dir()
            files = self._files_of(path.resolve(), pyproject) if is_folder else {path.name: path}
            with tempfile.TemporaryDirectory() as tmp:
                if pyproject:
                    files["pyproject.toml"] = Path(tmp, "pyproject.toml")
                    files["pyproject.toml"].write_text(pyproject, "utf-8")
                digest = self._stage(files)
            self.content.append(digest)
            inside = "" if is_folder else f"/{quote(path.name)}"
            self._places[path] = f"{Packages.STAGED}/{digest}{inside}"
        return self._places[path]

    def _files_of(self, folder: Path, pyproject: str) -> dict[str, Path]:
        """A password in what a package says of itself would be built into it."""
        if not pyproject and (folder / "pyproject.toml").is_file():
            pyproject = _text(folder / "pyproject.toml")
        logins = url_passwords.found_in("\n".join([pyproject, *self.lines, *self.constraints]))
        return project.files_of(folder, logins | self._secrets)

    def _is_new(self, path: Path, extra: str) -> bool:
        known = len(self._seen)
        self._seen.add((path.resolve(), extra))
        return len(self._seen) > known


def _dependencies(project: Project, extra: str) -> list[str]:
    optional = project.metadata.get("optional-dependencies", {})
    groups: dict[str, list[str]] = {canonicalize_name(k): v for k, v in optional.items()}
    if extra and canonicalize_name(extra) not in groups:
        raise ConfigError(f"{project.path} has no extra {extra!r}.\n  It has: {', '.join(groups)}")
    return groups[canonicalize_name(extra)] if extra else project.metadata.get("dependencies", [])


def _package_dependencies(package: Project, extra: str) -> list[str]:
    """Where only a build could tell them, it may need any of its local sources."""
    key = "optional-dependencies" if extra else "dependencies"
    if not package.metadata or key in package.metadata.get("dynamic", []):
        return package.local_names()
    return _dependencies(package, extra)


def _has_source(needed: Requirement, project: Project) -> bool:
    name = canonicalize_name(needed.name)
    return name != "remotetune" and bool(project.sources_of(name))


def _local(place: str, base: Path) -> Path | None:
    if place.startswith("file:"):
        return base / unquote(re.sub(r"^file:(//)?", "", place).partition("#")[0])
    return None if "://" in place or "${" in place else base / os.path.expanduser(place)


def _parsed(line: str, origin: str) -> Requirement:
    try:
        return Requirement(line)
    except InvalidRequirement as error:
        raise ConfigError(
            f"{origin} has a line that is not a requirement: {url_passwords.masked(str(error))}\n"
            "  Write it as pip would take it, such as numpy>=2."
        ) from None


def _text(path: Path) -> str:
    try:
        return decode(path.read_bytes())
    except (OSError, UnicodeError) as error:
        raise ConfigError(
            f"Cannot read the requirements in {path}: {getattr(error, 'strerror', error)}.\n"
            "  requirements is a file, or a list such as ['numpy>=2']."
        ) from None


def _logical_lines(path: Path) -> list[str]:
    lines = (re.sub(r"(^|\s)#.*", "", line) for line in _text(path).splitlines())
    return [line for line in "\n".join(lines).replace("\\\n", " ").splitlines() if line.strip()]


def _toml(path: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(_text(path))
    except tomllib.TOMLDecodeError as error:
        raise ConfigError(f"{path} is not valid TOML: {error}") from None
