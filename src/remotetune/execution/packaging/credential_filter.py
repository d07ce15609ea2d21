"""Keeps the files that hold credentials on this machine, and says so."""

import functools
import os
import re
import sys
from collections.abc import Callable, Container, Mapping
from pathlib import Path

from remotetune.display.text import first_few
from remotetune.errors import BundleError
from remotetune.execution.jobs.warning import warn
from remotetune.execution.packaging import credential_files
from remotetune.execution.packaging.credential_files import Finding
from remotetune.execution.packaging.gitignore import IGNORE_FILE, Rules, lines_of
from remotetune.execution.storage import digests

_MAX_NAMED = 30


def excluded(
    root: Path,
    files: digests.Files,
    secrets: Mapping[str, str],
    *,
    data: Container[str] = (),
    is_needed: Callable[[str], bool] = lambda name: False,
) -> set[str]:
    """The names of those files below `root` that stay here. If one is needed, that is an error."""
    secrets = dict(secrets)
    found = {
        name: finding
        for name, path in files.items()
        if (finding := credential_files.find(name, path, secrets, is_data=name in data))
    }
    rules = functools.cache(_own_rules)
    found = {name: each for name, each in found.items() if not _is_included(root / name, rules)}
    reported = {name: each for name, each in found.items() if not credential_files.is_usual(name)}
    if needed := {name: each for name, each in reported.items() if is_needed(name)}:
        raise BundleError(
            f"The job cannot do without these files, and secrets stay here: {_listed(needed)}.\n"
            f"  {_remedy(root, next(iter(needed)))}"
        )
    if reported:
        warn(
            f"These files stay here, so the job will not find them: {_listed(reported)}.\n"
            f"  {_remedy(root, next(iter(reported)))}"
        )
    return set(found)


def is_imported(name: str, files: digests.Files) -> bool:
    """Whether a project's file is a module that this process has loaded or its code imports."""
    path = files[name]
    if path.suffix != ".py":
        return False
    loaded = {
        module
        for module, each in list(sys.modules.items())
        if isinstance(source := getattr(each, "__dict__", {}).get("__file__"), str)
        and os.path.basename(source) == path.name
        and os.path.realpath(source) == os.path.realpath(path)
    }
    if loaded:  # The main script's functions are pickled by value.
        return bool(loaded - {"__main__", "__mp_main__"})
    module = re.escape(os.fsencode(path.parent.name if path.stem == "__init__" else path.stem))
    importing = re.compile(
        rb"(?:(?:^|[;:])[ \t]*(?:from|import)\s[^\n(#]*(?:\([^)]*)?|import_module\([^)]*)\b%s\b"
        % module,
        re.MULTILINE,
    )
    sources = (each.read_bytes() for each in files.values() if each.suffix == ".py")
    return any(re.search(module, source) and importing.search(source) for source in sources)


def _own_rules(folder: Path) -> Rules:
    """A `!*` is part of a list of what to leave, and asks for no secret."""
    return Rules(folder, [line for line in lines_of(folder / IGNORE_FILE) if line.strip("!*/ ")])


def _is_included(path: Path, rules: Callable[[Path], Rules]) -> bool:
    """Whether the nearest rule that matches is a `!pattern`."""
    matches = (rules(folder).ignores(path, False) for folder in path.parents)
    return next((ignored for ignored in matches if ignored is not None), None) is False


def _listed(found: Mapping[str, Finding]) -> str:
    named = [f"{name} {x.what}{f' (line {x.line})' * bool(x.line)}" for name, x in found.items()]
    return first_few(named, _MAX_NAMED)


def _remedy(root: Path, name: str) -> str:
    pattern = re.sub(r"[\[*?\\]", r"\\\g<0>", name)
    return (
        "Put a secret in .env and name it in capture_env_vars. To send a file as it is, add a line "
        f"such as `!{pattern}` to {root / IGNORE_FILE}."
    )
