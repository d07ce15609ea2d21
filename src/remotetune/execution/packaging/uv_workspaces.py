"""Reads a pyproject.toml as uv does, together with the workspace that it belongs to."""

import fnmatch
import glob
import os
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from packaging.utils import canonicalize_name

from remotetune.errors import ConfigError

Table = dict[str, Any]


class Project:
    """The project of one pyproject.toml, which need not exist."""

    def __init__(self, path: Path, read: Callable[[Path], Table]) -> None:
        self.path = path = path.parent.resolve() / path.name
        self.table = read(path) if path.is_file() else {}
        self.metadata: Table = self.table.get("project", {})
        self.name = canonicalize_name(self.metadata.get("name", ""))
        self.uv = _uv(self.table)
        root, table = _workspace_of(path, self.table, read)
        self.members: dict[str, Path] = {}
        if "workspace" in _uv(table):
            for folder in (root, *_member_folders(root, table)):
                if name := read(folder / "pyproject.toml").get("project", {}).get("name"):
                    self.members[canonicalize_name(name)] = folder
        inherited = _uv(table)
        self.sources = _sources(root, inherited) | _sources(path.parent, self.uv)
        own = self.uv.get("index", [])
        taken = {index["name"] for index in own if "name" in index}
        more = [index for index in inherited.get("index", []) if index.get("name") not in taken]
        # uv reads overrides and constraints only at the root.
        self.settings: Table = inherited | {"index": [*own, *more]}

    def sources_of(self, name: str) -> list[Table]:
        """With a path for a member, which is never left to an index for want of a source."""
        listed = self.sources.get(name, [{"workspace": True}] * (name in self.members))
        if not any(source.get("workspace") for source in listed):
            return listed
        if name not in self.members:
            raise ConfigError(
                f"{self.path} takes {name} from a workspace that has no such member.\n"
                "  List its folder in [tool.uv.workspace] members, or give its source as a path."
            )
        place = {"path": str(self.members[name])}
        return [source | place if source.get("workspace") else source for source in listed]

    def local_names(self) -> list[str]:
        """The packages that its sources take from this machine."""
        return [
            name
            for name, listed in self.sources.items()
            if any("path" in source or source.get("workspace") for source in listed)
        ]


def _uv(table: Table) -> Table:
    found: Table = table.get("tool", {}).get("uv", {})
    return found


def _sources(folder: Path, uv: Table) -> dict[str, list[Table]]:
    """A path is relative to the file that names it."""
    return {
        canonicalize_name(name): [
            source | {"path": str(folder / source["path"])} if "path" in source else source
            for source in (entry if isinstance(entry, list) else [entry])
        ]
        for name, entry in uv.get("sources", {}).items()
    }


def _workspace_of(path: Path, own: Table, read: Callable[[Path], Table]) -> tuple[Path, Table]:
    """The root's folder and table. A project that is no member is its own root."""
    for folder in () if "workspace" in _uv(own) else path.parent.parents:
        if os.access(folder / "pyproject.toml", os.R_OK):
            table = read(folder / "pyproject.toml")
            if path.parent in _member_folders(folder, table):
                return folder, table
    return path.parent, own


def _member_folders(root: Path, table: Table) -> list[Path]:
    workspace = _uv(table).get("workspace", {})

    def patterns(key: str) -> Iterable[str]:
        escaped = glob.escape(str(root))
        return (os.path.normpath(os.path.join(escaped, each)) for each in workspace.get(key, []))

    return [
        Path(folder).resolve()
        for pattern in patterns("members")
        for folder in sorted(glob.glob(pattern, recursive=True, include_hidden=True))
        if os.path.isfile(os.path.join(folder, "pyproject.toml"))
        and not any(fnmatch.fnmatchcase(folder, each) for each in patterns("exclude"))
    ]
