"""Tells uv where a host gets its packages. Administrators write that down for pip, not for uv."""

import configparser
import contextlib
import os
from collections.abc import Mapping
from pathlib import Path

# pip's setting, uv's variable, and what uv wants between several values.
_TRANSLATIONS = (
    ("index-url", "UV_INDEX_URL", " "),
    ("extra-index-url", "UV_EXTRA_INDEX_URL", " "),
    ("find-links", "UV_FIND_LINKS", ","),
    ("trusted-host", "UV_INSECURE_HOST", " "),
    ("cert", "SSL_CERT_FILE", " "),
)


def pip_settings(environ: Mapping[str, str]) -> dict[str, str]:
    """pip's variables over its files, in pip's order."""
    home = Path(environ.get("HOME", "/"))
    files = [
        *(
            Path(top, "pip/pip.conf")
            for top in environ.get("XDG_CONFIG_DIRS", "/etc/xdg").split(":")
        ),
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


def uv_variables(settings: Mapping[str, str]) -> dict[str, str]:
    variables = {}
    for setting, name, separator in _TRANSLATIONS:
        values = settings.get(setting, "").split()
        if setting == "find-links":  # pip passes over a missing folder, and uv stops.
            values = [value for value in values if "://" in value or os.path.exists(value)]
        if values:
            variables[name] = separator.join(values)
    return variables
