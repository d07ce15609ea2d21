"""Sends a project's `[tool.uv]` to a host. Without it, PyPI's package of the same name comes."""

import copy
import datetime
import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from remotetune.errors import ConfigError
from remotetune.execution.packaging.uv_workspaces import Project

_LISTS = ("index", "override-dependencies", "constraint-dependencies")


class UvConfig:
    def __init__(self) -> None:
        self._settings: dict[str, list[Any]] = {}
        self._sources: dict[str, list[dict[str, str]]] = {}
        self._from_indexes: list[str] = []

    def add_settings(self, project: Project) -> None:
        local = {*project.local_names(), *project.members}
        for name in _LISTS:
            for entry in project.settings.get(name, []):
                # An override would put the index's package in place of a local one.
                if name != "override-dependencies" or name_in(entry) not in local:
                    self._add(name, entry)

    def _add(self, name: str, entry: object) -> None:
        if entry not in self._settings.setdefault(name, []):
            self._settings[name].append(entry)

    def add_sources(self, needed: Requirement, extra: str, project: Project) -> list[str]:
        """Returns requirement lines for the package, which a host's uv reads beside `text`."""
        listed = project.sources_of(canonicalize_name(needed.name))
        sources = [s for s in listed if s.get("extra", extra) == extra and "group" not in s]
        known = {index.get("name") for index in self._settings.get("index", [])}
        for index in project.settings["index"]:
            if index.get("name") in {source.get("index", "") for source in sources} - known:
                self._add("index", index | {"explicit": True, "default": False})
        if all("index" in source for source in sources):
            if sources:
                kept = ("index", "marker")
                self._sources[needed.name] = [{k: s[k] for k in kept if k in s} for s in sources]
                self._from_indexes.append(str(needed))
            return [str(needed)]
        if any("index" in source for source in sources):
            raise ConfigError(
                f"{project.path} takes {needed.name} both from an index and from elsewhere.\n"
                "  Pass requirements= with the one that the host needs."
            )
        return [_direct(needed, source, project.path) for source in sources]

    def text(self) -> str:
        """A pyproject.toml, or nothing if none is needed."""
        if not self._settings:
            return ""
        project = {"name": "job", "version": "0", "dependencies": self._from_indexes}
        uv = {**self._settings, "sources": self._sources}
        if indexes := self._settings.get("index"):
            # uv takes an index's login from the environment only if the index has a name.
            uv["index"] = [
                {"name": f"unnamed-{number}"} | index
                if re.search(r"@|\$\{", index.get("url", ""))
                else index
                for number, index in enumerate(indexes)
            ]
        return f"project = {_toml(project)}\ntool.uv = {_toml(uv)}\n"


def name_in(line: object) -> str:
    return canonicalize_name(re.split(r"[^\w.-]", str(line).strip())[0])


def standalone_toml(project: Project) -> str:
    """A local package's pyproject.toml for a host, or nothing if it will do as it is.

    Its sources lead to folders that are not there, and remotetune is in no index.
    """
    table = copy.deepcopy(project.table)
    for name in ("sources", "workspace", "index"):
        table.get("tool", {}).get("uv", {}).pop(name, None)
    metadata = table.get("project", {})
    optional = metadata.get("optional-dependencies", {})
    for lines in (metadata.get("dependencies", []), *optional.values()):
        lines[:] = [line for line in lines if name_in(line) != "remotetune"]
    if table == project.table:
        return ""
    return "".join(f"{_toml(name)} = {_toml(value)}\n" for name, value in table.items())


def _direct(needed: Requirement, source: Mapping[str, Any], path: Path) -> str:
    if "git" in source:
        revision = next((f"@{source[k]}" for k in ("rev", "tag", "branch") if k in source), "")
        url = f"git+{source['git'].removeprefix('git+')}{revision}"
    elif "path" in source:
        url = Path(source["path"]).resolve().as_uri()
    elif not (url := source.get("url", "")):
        raise ConfigError(
            f"{path} takes {needed.name} from a source that names no place.\n"
            "  Give its source as a path, or pass requirements=."
        )
    inside = f"#subdirectory={source['subdirectory']}" if "subdirectory" in source else ""
    extras = f"[{','.join(sorted(needed.extras))}]" if needed.extras else ""
    marker = " and ".join(f"({each})" for each in (needed.marker, source.get("marker")) if each)
    return f"{needed.name}{extras} @ {url}{inside}{f' ; {marker}' * bool(marker)}"


def _toml(value: object) -> str:
    if isinstance(value, dict):
        return "{" + ", ".join(f"{_toml(k)} = {_toml(v)}" for k, v in value.items()) + "}"
    if isinstance(value, list):
        return f"[{', '.join(map(_toml, value))}]"
    if isinstance(value, datetime.date | datetime.time):
        return value.isoformat()
    return json.dumps(value, ensure_ascii=False)
