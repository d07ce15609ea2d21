"""Chooses which of the user's files are sent with a function."""

import functools
import inspect
import itertools
import os
import sys
import tempfile
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from pathspec import GitIgnoreSpec

from remotetune.errors import BundleError
from remotetune.execution.packaging.credential_filter import excluded, is_imported
from remotetune.execution.packaging.data import Data
from remotetune.execution.packaging.gitignore import IGNORE_FILE, Scope, lines_of
from remotetune.execution.storage import digests
from remotetune.home import home

MAX_BYTES = 100 * 2**20
MAX_FILES = 50_000

# An empty working folder for a caller outside the project, whose relative paths mean other files.
_EMPTY_CWD = ".elsewhere"
_ROOT_MARKERS = ("pyproject.toml", "setup.py", "requirements.txt", ".git")
# A `!pattern` line in the ignore file brings any of these back.
_IGNORED_BY_DEFAULT = GitIgnoreSpec.from_lines(
    [
        *(".*/", "__pycache__/", "node_modules/", "wandb/", "mlruns/", "/outputs/"),
        *("checkpoints/", "checkpoint-*/", "*.ckpt", "*.safetensors", "*.pt", "*.pth", "*.gguf"),
        "pytorch_model*.bin",
    ]
)


@dataclass(frozen=True)
class Bundle:
    """A project's files, with the working folder and import path to use in a copy of them."""

    root: Path | None
    files: dict[str, Path]
    cwd: str
    sys_path: list[str]
    # Among the files: those of data folders, those that the user named, and the one to run.
    data: frozenset[str] = frozenset()
    named: frozenset[str] = frozenset()
    script: str | None = None


def without_project() -> Bundle:
    """For a function that needs only installed packages."""
    return Bundle(None, {}, ".", [os.path.abspath(entry) for entry in sys.path])


def root_here() -> Path:
    """The project that the caller works in."""
    return _root_above(Path.cwd())


def files_of(root: Path, secrets: Mapping[str, str] | None = None) -> dict[str, Path]:
    """A local package's files. It cannot be built or used without its code."""

    def is_needed(name: str) -> bool:
        is_aside = name.startswith(("tests/", "test/", "docs/", "examples/", "scripts/"))
        return name in ("pyproject.toml", "setup.cfg") or (name.endswith(".py") and not is_aside)

    files = _limited(root, _Filter(root))
    left = excluded(root, files, secrets or {}, is_needed=is_needed)
    return {name: path for name, path in files.items() if name not in left}


def project_of(function: Callable[..., object]) -> Bundle:
    return project_around(_folder_of(function))


def project_around(folder: Path, data: Sequence[Data] = ()) -> Bundle:
    """`data` is sent in its place in the project, whatever its size and the ignore rules."""
    root = _root_above(folder)
    places = {_place_in(root, each): each for each in data}
    skip = _Filter(root)
    files = _limited(root, lambda path, is_folder: path in places or skip(path, is_folder))
    # Git may ignore a whole scratch or notebook folder; the modules beside the code are sent.
    if folder != root and not any(folder in path.parents for path in files.values()):
        beside = (path for path in folder.glob("*.py") if path.is_file())
        files |= {path.relative_to(root).as_posix(): path for path in beside}
    named = {place.relative_to(root).as_posix(): each.path() for place, each in places.items()}
    named = {name: path for name, path in named.items() if not path.is_dir()}
    in_folders = {
        (place.relative_to(root) / name).as_posix(): path
        for place, each in places.items()
        if place.is_dir()
        for name, path in each.all_files().items()
    }

    def relocated(entry: str) -> str:
        path = Path(entry).resolve()
        inside = path.is_relative_to(root) and not _is_installed(path)
        return path.relative_to(root).as_posix() if inside else str(path)

    cwd = Path.cwd()
    # These come last for a project that is installed, and so is not on the path as it is.
    own = [".", "src"] if (root / "src").is_dir() else ["."]
    sys_path = list(dict.fromkeys([*map(relocated, sys.path), *own]))
    return Bundle(
        root,
        files | in_folders | named,
        str(cwd.relative_to(root)) if cwd.is_relative_to(root) else _EMPTY_CWD,
        sys_path,
        frozenset(in_folders),
        frozenset(named),
    )


def remove_secrets(bundle: Bundle, secrets: Mapping[str, str]) -> None:
    """Take the files that hold credentials, or one of these values, out of the bundle."""
    if not bundle.root:
        return
    files = {name: path for name, path in bundle.files.items() if name not in bundle.named}

    def is_needed(name: str) -> bool:
        return name == bundle.script or is_imported(name, files)

    for name in excluded(bundle.root, files, secrets, data=bundle.data, is_needed=is_needed):
        del bundle.files[name]


def _place_in(root: Path, data: Data) -> Path:
    place = Path(data.source)
    if data.is_url or not place.is_relative_to(root):
        raise BundleError(
            f"{data.source} is outside the project at {root}, so the script would not find it.\n"
            "  Put it, or a link to it, in the project."
        )
    return place


def _folder_of(function: Callable[..., object]) -> Path:
    """The folder of the user's code: where the function is written, or else where they work."""
    while isinstance(function, functools.partial):
        function = function.func
    source = getattr(inspect.unwrap(function), "__globals__", {}).get("__file__")
    if source and os.path.isfile(source) and not _is_installed(Path(source).resolve()):
        return Path(source).resolve().parent
    return Path.cwd()


def _is_installed(path: Path) -> bool:
    libraries = (Path(prefix, "lib").resolve() for prefix in (sys.prefix, sys.base_prefix))
    return bool({"site-packages", "dist-packages"} & set(path.parts)) or any(
        path.is_relative_to(library) for library in libraries
    )


def _is_shared(folder: Path) -> bool:
    """Whether a folder holds everything a person has, rather than one project."""
    return folder in (Path.home().resolve(), Path(tempfile.gettempdir()).resolve(), folder.parent)


def _root_above(folder: Path) -> Path:
    for candidate in (folder, *folder.parents):
        if _is_shared(candidate):
            break
        if any((candidate / marker).exists() for marker in _ROOT_MARKERS):
            return candidate
    while (folder / "__init__.py").exists() and folder != folder.parent:
        folder = folder.parent
    cwd = Path.cwd()
    return cwd if folder.is_relative_to(cwd) and not _is_shared(cwd) else folder


class _Filter:
    """Says which paths are not sent. Later rules win, as in Git."""

    def __init__(self, root: Path) -> None:
        self._root = root
        self._code_only = _is_shared(root)
        self._home = home()
        self._own_rules = GitIgnoreSpec.from_lines(lines_of(root / IGNORE_FILE))
        self._scopes = {root: _scope_at(root)}
        self._in_packages: set[Path] = set()

    def __call__(self, path: Path, is_folder: bool) -> bool:
        if path.name == ".git" or path == self._home or not os.access(path, os.R_OK):
            return True
        if is_folder and any(os.path.exists(path / name) for name in ("pyvenv.cfg", "conda-meta")):
            return True
        is_package = is_folder and os.path.exists(path / "__init__.py")
        folder = path.parent
        if self._code_only and folder == self._root and not (is_package or path.suffix == ".py"):
            return True
        is_code = is_package or folder in self._in_packages
        name = str(path).removeprefix(str(self._root)).lstrip("/") + "/" * is_folder
        ignored = self._own_rules.check_file(name).include if len(self._own_rules) else None
        if ignored is None:
            ignored = self._scopes[folder].ignores(path, is_folder)
        if ignored is None:  # A package named `checkpoints` is code.
            ignored = not is_code and _IGNORED_BY_DEFAULT.match_file(name)
        if is_folder and not ignored:
            self._scopes[path] = self._scopes[folder].inside(path)
            if is_code:
                self._in_packages.add(path)
        return ignored


def _scope_at(root: Path) -> Scope:
    """With the rules of an enclosing repository, unless they ignore the project as a whole."""
    top = next((each for each in (root, *root.parents) if os.path.exists(each / ".git")), None)
    if not top or (top != root and _is_shared(top)):
        return Scope.of_repository(root, is_real=False)
    scope = Scope.of_repository(top)
    for part in root.relative_to(top).parts:
        scope = scope.down_to(top := top / part)
    return scope


def _limited(root: Path, skip: Callable[[Path, bool], bool]) -> dict[str, Path]:
    files = dict(itertools.islice(digests.walk(root, skip), MAX_FILES + 1))
    sizes = {name: path.stat().st_size for name, path in files.items()}
    if len(files) > MAX_FILES or sum(sizes.values()) > MAX_BYTES:
        largest = sorted(sizes, key=sizes.__getitem__, reverse=True)[:5]
        listing = "".join(f"\n    {sizes[name] / 2**20:8.1f} MiB  {name}" for name in largest)
        raise BundleError(
            f"The project at {root} holds at least {sum(sizes.values()) / 2**20:,.0f} MiB in "
            f"{len(files):,} files; the limit is {MAX_BYTES // 2**20} MiB and {MAX_FILES:,} "
            f"files.\n  The largest:{listing}\n"
            f"  List what the job does not need in .gitignore or {IGNORE_FILE}, and pass large "
            "inputs as Data(path), or to a script with `run --data PATH`."
        )
    return files
