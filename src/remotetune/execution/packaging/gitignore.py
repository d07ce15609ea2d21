"""Reads Git's ignore rules, from everywhere that Git does."""

import functools
import os
import re
import subprocess
from dataclasses import dataclass
from pathlib import Path

from pathspec import GitIgnoreSpec

from remotetune.execution.storage import digests

IGNORE_FILE = ".remotetuneignore"

# pathspec applies a folder's pattern to all that is in it, and Git does not. With this mark
# after both the pattern and the name, only the entry itself can match.
_END = "\0"

_configs: dict[object, tuple[dict[Path, object], dict[str, str]]] = {}


class Rules:
    """One file's patterns, for what is below `base`."""

    def __init__(self, base: Path, lines: list[str], *, ignore_case: bool = False) -> None:
        self._prefix = len(os.path.join(base, ""))
        self._ignore_case = ignore_case
        text = "\n".join(lines)
        self._specs = _compiled(text.lower() if ignore_case else text)

    def __bool__(self) -> bool:
        return bool(len(self._specs[True]))

    def ignores(self, path: Path, is_folder: bool) -> bool | None:
        """Whether the last pattern that matches ignores the path. None if none matches."""
        name = str(path)[self._prefix :]
        name = name.lower() if self._ignore_case else name
        return self._specs[is_folder].check_file(name + _END).include


@dataclass(frozen=True)
class Scope:
    """The rules that hold in one folder, the weakest first."""

    rules: tuple[Rules, ...]
    ignore_case: bool

    @classmethod
    def of_repository(cls, top: Path, *, is_real: bool = True) -> "Scope":
        """Without `is_real`, the user's rules hold as they would in a new repository there."""
        own, common = _git_folders(top) if is_real else (None, None)
        settings = _settings(top if is_real else Path(top.anchor), own, common)
        ignore_case = settings.get("core.ignorecase", "").lower() in ("true", "yes", "on", "1")
        default = str(_user_folder() / "ignore")
        files = [top / os.path.expanduser(settings.get("core.excludesfile", default))]
        files += [common / "info/exclude"] if common else []
        rules = (Rules(top, lines_of(file), ignore_case=ignore_case) for file in files)
        return cls(tuple(filter(None, rules)), ignore_case).with_rules_of(top)

    def inside(self, folder: Path) -> "Scope":
        """A submodule, like any repository within another, has only its own rules."""
        if os.path.exists(folder / ".git"):
            return self.of_repository(folder)
        return self.with_rules_of(folder)

    def with_rules_of(self, folder: Path) -> "Scope":
        rules = Rules(folder, lines_of(folder / ".gitignore"), ignore_case=self.ignore_case)
        return Scope((*self.rules, rules), self.ignore_case) if rules else self

    def down_to(self, folder: Path) -> "Scope":
        """For a folder that is sent whatever Git says: rules that ignore all of it are dropped."""
        kept = tuple(rules for rules in self.rules if not rules.ignores(folder, True))
        return Scope(kept, self.ignore_case).with_rules_of(folder)

    def ignores(self, path: Path, is_folder: bool) -> bool | None:
        for rules in reversed(self.rules):
            if (ignored := rules.ignores(path, is_folder)) is not None:
                return ignored
        return None


def lines_of(path: Path) -> list[str]:
    try:
        return path.read_text("utf-8-sig", errors="replace").splitlines()
    except OSError:
        return []


@functools.lru_cache(maxsize=1024)
def _compiled(text: str) -> tuple[GitIgnoreSpec, GitIgnoreSpec]:
    """The patterns for files, and those for folders."""
    for_files, for_folders = [], []
    for line in text.splitlines():
        line = re.sub(r"(?<!\\) +$", "", line)
        pattern = re.sub(r"(?<=/)\*\*$", "**/*", line.removesuffix("/"))
        if pattern and not pattern.startswith("#"):
            for_folders.append(pattern + _END)
            if not line.endswith("/"):
                for_files.append(pattern + _END)
    return GitIgnoreSpec.from_lines(for_files), GitIgnoreSpec.from_lines(for_folders)


def _git_folders(top: Path) -> tuple[Path, Path]:
    """A work tree's own Git folder, and the one that it shares with linked work trees."""
    own = top / ".git"
    for line in lines_of(own)[:1]:
        own = top / line.removeprefix("gitdir:").strip()
    return own, own.joinpath(*lines_of(own / "commondir")[:1])


def _user_folder() -> Path:
    return Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config", "git")


def _settings(top: Path, own: Path | None, common: Path | None) -> dict[str, str]:
    """Git is asked, as it follows includes, and is asked again once one of its files changes."""
    env = [(name, value) for name, value in os.environ.items() if name.startswith("GIT_CONFIG")]
    files = [Path.home() / ".gitconfig", _user_folder() / "config"]
    files += [own / "config.worktree", common / "config"] if own and common else []
    key = top, *files, *env
    versions, settings = _configs.get(key, ({}, {}))
    if versions and all(_version(file) == known for file, known in versions.items()):
        return settings
    command = ["git", "-C", str(top), "config", "--list", "--null", "--show-origin"]
    try:
        listed = os.fsdecode(subprocess.run(command, capture_output=True).stdout).split("\0")
    except OSError:  # Without Git, its defaults hold.
        listed = []
    settings = {}
    for origin, entry in zip(listed[::2], listed[1::2], strict=False):
        name, has_value, value = entry.partition("\n")
        if name in ("core.ignorecase", "core.excludesfile"):
            settings[name] = value if has_value else "true"
        files.append(top / origin.removeprefix("file:"))
    _configs[key] = {file: _version(file) for file in set(files)}, settings
    return settings


def _version(file: Path) -> object:
    try:
        return digests.version(file.stat()) or object()
    except OSError:
        return None
