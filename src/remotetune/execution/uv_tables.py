"""Carries a project's `[tool.uv]` to a host. Without it, PyPI's package of the same name comes."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from packaging.requirements import Requirement

from remotetune.errors import ConfigError

_LISTS = ("index", "override-dependencies", "constraint-dependencies")


class UvTables:
    def __init__(self) -> None:
        self._settings: dict[str, list[Any]] = {}
        self._sources: dict[str, list[dict[str, str]]] = {}
        self._from_indexes: list[str] = []

    def add_settings(self, uv: Mapping[str, Any]) -> None:
        for name in _LISTS:
            for entry in uv.get(name, []):
                if entry not in self._settings.setdefault(name, []):
                    self._settings[name].append(entry)

    def add_sources(self, needed: Requirement, entry: Any, extra: str, path: Path) -> list[str]:
        """Returns requirement lines for the package, which a host's uv reads beside `text`."""
        listed = entry if isinstance(entry, list) else [entry]
        sources = [s for s in listed if s.get("extra", extra) == extra and "group" not in s]
        if all("index" in source for source in sources):
            if sources:
                kept = ("index", "marker")
                self._sources[needed.name] = [{k: s[k] for k in kept if k in s} for s in sources]
                self._from_indexes.append(str(needed))
            return [str(needed)]
        if any("index" in source for source in sources):
            raise ConfigError(
                f"{path} takes {needed.name} both from an index and from elsewhere.\n"
                "  Pass requirements= with the one that the host needs."
            )
        return [_direct(needed, source, path) for source in sources]

    def text(self) -> str:
        """A pyproject.toml, or nothing if none is needed."""
        if not self._settings:
            return ""
        project = {"name": "job", "version": "0", "dependencies": self._from_indexes}
        uv = {**self._settings, "sources": self._sources}
        return f"project = {_toml(project)}\ntool.uv = {_toml(uv)}\n"


def _direct(needed: Requirement, source: Mapping[str, Any], path: Path) -> str:
    if "git" in source:
        revision = next(
            (f"@{source[key]}" for key in ("rev", "tag", "branch") if key in source), ""
        )
        url = f"git+{source['git'].removeprefix('git+')}{revision}"
    elif "path" in source:
        url = (path.parent / source["path"]).resolve().as_uri()
    elif not (url := source.get("url", "")):
        raise ConfigError(
            f"{path} takes {needed.name} from a workspace, which a host does not have.\n"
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
    return json.dumps(value, ensure_ascii=False)
