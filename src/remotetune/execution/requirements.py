"""Reads what a job needs installed: from `requirements=`, pyproject.toml or requirements.txt."""

import os
import re
import tomllib
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any
from urllib.parse import quote, unquote

from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name

from remotetune.encoding import decode
from remotetune.errors import ConfigError
from remotetune.execution import bundle, content
from remotetune.execution.protocol import Packages
from remotetune.execution.uv_tables import UvTables
from remotetune.execution.warning import warn

Source = Sequence[str] | str | os.PathLike[str] | None

_WITH_A_FILE = re.compile(
    r"(?:-(?P<short>[rcef])|--(?P<long>requirement|constraint|editable|find-links))[\s=]*(?P<value>.+)"
)
_ARCHIVES = (".whl", ".tar.gz", ".zip")


class Requirements:
    """Lines that mean the same on a host: nothing in them points at this machine's files."""

    def __init__(self, source: Source, root: Path, stage: Callable[[content.Files], str]) -> None:
        self.lines: list[str] = []
        self.constraints: list[str] = []
        self.content: list[str] = []
        self.named: list[Requirement] = []
        # remotetune is shipped and never fetched, so a line that names it leaves only its extras.
        self.own_extras: set[str] = set()
        self.uv = UvTables()
        self._root = root.resolve()
        self._stage = stage
        self._seen: set[tuple[Path, str]] = set()
        if source is None:
            self._projects_own()
        elif isinstance(source, str | os.PathLike):
            self._file(Path(os.path.expanduser(source)))
        else:
            self._lines(source, Path.cwd(), "requirements")

    def _projects_own(self) -> None:
        pyproject, listed = self._root / "pyproject.toml", self._root / "requirements.txt"
        table = _toml(pyproject) if pyproject.is_file() else {}
        self.uv.add_settings(table.get("tool", {}).get("uv", {}))
        if table.get("project", {}).get("dependencies"):
            self._pyproject(pyproject)
        elif listed.is_file():
            self._file(listed)
        elif (self._root / "setup.py").exists() or "poetry" in table.get("tool", {}):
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
        table = _toml(path)
        project, uv = table.get("project", {}), table.get("tool", {}).get("uv", {})
        optional = project.get("optional-dependencies", {})
        groups = {canonicalize_name(name): lines for name, lines in optional.items()}
        sources = {canonicalize_name(name): entry for name, entry in uv.get("sources", {}).items()}
        self.uv.add_settings(uv)
        for extra in ("", *extras):
            if extra and canonicalize_name(extra) not in groups:
                raise ConfigError(f"{path} has no extra {extra!r}.\n  It has: {', '.join(groups)}")
            lines = groups[canonicalize_name(extra)] if extra else project.get("dependencies", [])
            for line in lines if self._is_new(path, extra) else ():
                needed = _parsed(line, str(path))
                name = canonicalize_name(needed.name)
                if name == canonicalize_name(project.get("name", "")) and name != "remotetune":
                    self._pyproject(path, sorted(needed.extras))
                elif name in sources and name != "remotetune":
                    sourced = self.uv.add_sources(needed, sources[name], extra, path)
                    self._lines(sourced, path.parent, str(path))
                else:
                    self._lines([line], path.parent, str(path))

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
                self._package(
                    value if re.match(r"\w[\w+]*:|[./~]", value) else f"./{value}", base, origin
                )
            elif not (path := _local(value, base)):
                self.lines.append(line)
            elif flag == "r":
                self._file(path)
            elif flag == "c":
                self.constraints += _logical_lines(path)
            else:
                self.lines.append(f"--find-links {self._staged(path, origin)}")

    def _package(self, line: str, base: Path, origin: str) -> None:
        text = re.split(r"\s+--?[a-zA-Z]", line)[0]  # Without --hash and the like.
        is_place = re.match(r"[./~]|\$\{|[\w+]+://|[^@;<>=]*/", text) or text.endswith(_ARCHIVES)
        if not is_place or re.match(r"[\w.-]+\s*(\[.*\])?\s*@", text):
            needed = _parsed(text, origin)
            if canonicalize_name(needed.name) == "remotetune":
                self.own_extras |= needed.extras
                return
            if needed.url and (path := _local(needed.url, base)):
                self._folder_or_archive(path, sorted(needed.extras), origin, needed.marker)
                return
            self.named.append(needed)
            self.lines.append(line)
            return
        place, _, extras = text.removesuffix("]").partition("[")
        wanted = re.findall(r"[\w.-]+", extras)
        if re.search(r"(/|egg=)remotetune(\.git|-\d.*)?([@#].*)?$", place) and not _local(
            place, base
        ):
            self.own_extras |= set(wanted)
        elif path := _local(place, base):
            self._folder_or_archive(path, wanted, origin)
        else:
            self.lines.append(line)

    def _folder_or_archive(
        self, path: Path, extras: list[str], origin: str, marker: object = None
    ) -> None:
        pyproject = path / "pyproject.toml"
        project = _toml(pyproject).get("project", {}) if pyproject.is_file() else {}
        if project.get("name") == "remotetune" or re.match(r"remotetune-\d", path.name):
            self.own_extras |= set(extras)
        elif (
            path.resolve() == self._root
            and "dependencies" not in project.get("dynamic", [])
            and project
        ):
            self._pyproject(pyproject, extras)  # The project itself travels as it is.
        else:
            chosen = f"[{','.join(extras)}]" if extras else ""
            self.lines.append(
                f"{self._staged(path, origin)}{chosen}{f' ; {marker}' * bool(marker)}"
            )

    def _staged(self, path: Path, origin: str) -> str:
        if not path.exists():
            raise ConfigError(f"{origin} names {path}, which does not exist.\n  Check the path.")
        digest = self._stage(
            bundle.files_of(path.resolve()) if path.is_dir() else {path.name: path}
        )
        self.content.append(digest)
        return f"{Packages.STAGED}/{digest}{'' if path.is_dir() else '/' + quote(path.name)}"

    def _is_new(self, path: Path, extra: str) -> bool:
        known = len(self._seen)
        self._seen.add((path.resolve(), extra))
        return len(self._seen) > known


def _local(place: str, base: Path) -> Path | None:
    if place.startswith("file:"):
        return base / unquote(re.sub(r"^file:(//)?", "", place).partition("#")[0])
    return None if "://" in place or "${" in place else base / os.path.expanduser(place)


def _parsed(line: str, origin: str) -> Requirement:
    try:
        return Requirement(line)
    except InvalidRequirement as error:
        raise ConfigError(
            f"{origin} has a line that is not a requirement: {error}\n"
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
