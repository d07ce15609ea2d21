"""Tells uv where a host gets its packages. Administrators write that down for pip, not for uv."""

import configparser
import contextlib
import json
import os
import re
import tomllib
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from remotetune.execution.jobs.protocol import Packages

# No host has this folder. A constraint that leads there keeps a package from coming from an index.
UNSENT = "file:///remotetune-unsent-member"

# pip's setting, uv's environment variable, and what uv wants between several values.
_TRANSLATIONS = (
    ("index-url", "UV_INDEX_URL", " "),
    ("extra-index-url", "UV_EXTRA_INDEX_URL", " "),
    ("find-links", "UV_FIND_LINKS", ","),
    ("trusted-host", "UV_INSECURE_HOST", " "),
    ("cert", "SSL_CERT_FILE", " "),
)


@dataclass(frozen=True)
class Indexes:
    # Variables for uv, which the host's and the job's own override.
    defaults: dict[str, str]
    # Whether the job or the host has packages of its own, and whether it replaces the usual index.
    are_chosen: bool
    are_mirrored: bool
    no_index: bool
    # The job's pyproject.toml, with its indexes' logins moved to `defaults`.
    project: str


def choose(packages: Packages, environ: Mapping[str, str]) -> Indexes:
    pip, text = pip_settings(environ), "\n".join(packages.lines)
    own = tomllib.loads(packages.project).get("tool", {}).get("uv", {}).get("index", [])
    replaces_index = bool(re.search(r"^(-i|--index-url|--no-index)", text, re.MULTILINE))
    if replaces_index or any(index.get("default") for index in own):
        pip.pop("index-url", None)
    project, logins = _without_logins(packages.project, own, environ)
    defaults = uv_env_vars(pip) | logins
    # Lists and settings that were written for pip count on its looking in every index. The
    # project's own still come first.
    if "extra-index-url" in pip or "--extra-index-url" in text:
        defaults["UV_INDEX_STRATEGY"] = "unsafe-first-match" if own else "unsafe-best-match"
    names = {*defaults, *environ}
    no_index = pip.get("no-index", "").lower() in ("1", "true", "yes", "on")
    return Indexes(
        defaults,
        are_chosen=replaces_index or bool(own) or no_index or "UV_FIND_LINKS" in names,
        are_mirrored=bool(names & {"UV_INDEX_URL", "UV_DEFAULT_INDEX"}),
        no_index=no_index,
        project=project,
    )


def _without_logins(
    project: str, own: list[dict[str, Any]], environ: Mapping[str, str]
) -> tuple[str, dict[str, str]]:
    """uv expands `${NAME}` in requirements, and not in the URL of a project's index."""
    logins: dict[str, str] = {}
    for index in (index for index in own if "${" in index.get("url", "")):
        url = re.sub(r"\$\{(\w+)\}", lambda name: environ.get(name[1], name[0]), index["url"])
        if "name" in index and (login := re.search(r"://([^/?#]+)@", url)):
            prefix = "UV_INDEX_" + re.sub(r"\W", "_", index["name"]).upper()
            user, _, password = map(unquote, login[1].partition(":"))
            logins |= {f"{prefix}_USERNAME": user, f"{prefix}_PASSWORD": password}
            url = url.replace(login[0], "://", 1)
        project = project.replace(json.dumps(index["url"], ensure_ascii=False), json.dumps(url))
    return project, logins


def pip_settings(environ: Mapping[str, str]) -> dict[str, str]:
    """pip's variables over its files, in pip's order."""
    home = Path(environ.get("HOME", "/"))
    system = environ.get("XDG_CONFIG_DIRS", "/etc/xdg").split(":")
    files = [
        *(Path(top, "pip/pip.conf") for top in system),
        Path("/etc/pip.conf"),
        home / ".pip/pip.conf",
        Path(environ.get("XDG_CONFIG_HOME", home / ".config"), "pip/pip.conf"),
        Path(environ.get("PIP_CONFIG_FILE", os.devnull)),
    ]
    parser = configparser.RawConfigParser()
    if environ.get("PIP_CONFIG_FILE") != os.devnull:  # This is how pip is told to read none.
        with contextlib.suppress(configparser.Error, UnicodeError):
            parser.read(files)
    sections = (parser[name] for name in ("global", "install") if name in parser)
    pairs = [pair for section in sections for pair in section.items()]
    pairs += [(name[4:], value) for name, value in environ.items() if name.startswith("PIP_")]
    return {name.lower().replace("_", "-"): value for name, value in pairs if value}


def uv_env_vars(settings: Mapping[str, str]) -> dict[str, str]:
    env_vars = {}
    for setting, name, separator in _TRANSLATIONS:
        values = settings.get(setting, "").split()
        if setting == "find-links":  # pip passes over a missing folder, and uv stops.
            values = [value for value in values if "://" in value or os.path.exists(value)]
        if values:
            env_vars[name] = separator.join(values)
    return env_vars
