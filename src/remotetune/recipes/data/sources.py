"""Finds the files that a data setting names: here, at a URL, or on the Hugging Face Hub."""

import contextlib
import glob
import os
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import urlsplit

from remotetune import urls
from remotetune.errors import DataError, suggestion
from remotetune.recipes.config.sections import ON_HOST
from remotetune.recipes.data import cache
from remotetune.recipes.data.formats import SUFFIXES, suffix_of
from remotetune.recipes.data.splits import Listing, in_order, is_data
from remotetune.recipes.files import hub
from remotetune.recipes.messages.error_text import first_line

_HUB = "hf://datasets/"
_SLICE = re.compile(r"(.*?)\[(-?\d+%?)?:(-?\d+%?)?\]")


@dataclass(frozen=True)
class Wanted:
    config: str | None = None
    # Perhaps with a slice, as in train[:1000].
    split: str | None = None
    # The splits to take if none is named, best first.
    usual: Sequence[str] = ("train",)

    @property
    def bounds(self) -> tuple[str | None, str | None]:
        found = _SLICE.fullmatch(self.split or "")
        return (found[2], found[3]) if found else (None, None)

    @property
    def split_name(self) -> str | None:
        found = _SLICE.fullmatch(self.split or "")
        return (found[1] if found else self.split) or None


@dataclass(frozen=True)
class Files:
    """Each under the name that messages show."""

    name: str
    paths: dict[str, Path]


@contextlib.contextmanager
def found(source: str, wanted: Wanted) -> Iterator[Files]:
    """What had to be fetched is gone afterwards."""
    source = urls.without_file_scheme(source.removeprefix(ON_HOST))
    if source.startswith(_HUB) and suffix_of(source) not in SUFFIXES:
        yield _on_hub(source.removeprefix(_HUB).rstrip("/"), wanted)
    elif "://" in source:
        with cache.scratch() as folder:
            yield _at_url(source, wanted, folder)
    else:
        yield _here(source, wanted)


def _here(source: str, wanted: Wanted) -> Files:
    path = Path(os.path.expanduser(source)).absolute()
    if path.is_file():
        return _listed(path.name, [path.name], lambda _: path, wanted)
    if path.is_dir():
        names = glob.glob("**", root_dir=path, recursive=True)
        files = {name for name in names if (path / name).is_file()}
        return _chosen(Listing(path.name, files, path.joinpath), wanted)
    if glob.has_magic(source):
        matches = filter(os.path.isfile, glob.glob(os.path.expanduser(source), recursive=True))
        top = os.path.dirname(re.split(r"[*?[]", os.path.expanduser(source))[0]) or "."
        names = [name for match in matches if is_data(name := os.path.relpath(match, top))]
        return _listed(path.name, names, Path(top).joinpath, wanted)
    owner, slash, rest = source.partition("/")
    is_hub_name = re.fullmatch(r"\w[\w.-]*/[\w.-]+(@.+)?", source) and not os.path.exists(owner)
    if slash and is_hub_name and suffix_of(rest) not in SUFFIXES:
        return _on_hub(source, wanted)
    beside = os.listdir(path.parent) if os.access(path.parent / ".", os.R_OK) else []
    raise DataError(
        f"{path} does not exist.{suggestion(path.name, beside)}\n"
        "  Give a file, a folder, a pattern, a URL, or a Hub dataset as owner/name. "
        f"For a path that only the job's host has, write {ON_HOST}{source}"
    )


def _at_url(url: str, wanted: Wanted, folder: Path) -> Files:
    name = urls.redacted(url).rstrip("/").rpartition("/")[2]
    if urlsplit(url).scheme in ("http", "https"):
        path = urls.download(url, folder)
        return _listed(path.name, [path.name], lambda _: path, wanted)
    import fsspec

    with urls.translating_errors(url, "fetch", DataError):
        filesystem, root = fsspec.url_to_fs(url)
        filesystem.invalidate_cache()
        is_file = filesystem.isfile(root := root.rstrip("/"))
        is_folder = not is_file and not glob.has_magic(root)
        top = root if is_folder else re.split(r"[*?[]", root)[0].rpartition("/")[0]
        paths = [root] if is_file else (filesystem.find if is_folder else filesystem.glob)(root)
        if not paths:
            filesystem.info(root)  # Says whether it is missing or forbidden.
    names = [path.removeprefix(top).lstrip("/") for path in paths]

    def fetch(name: str) -> Path:
        path = folder / str(len(os.listdir(folder)))
        with urls.translating_errors(url, "fetch", DataError):
            filesystem.get_file(f"{top}/{name}", str(path))
        return path

    if is_folder:
        return _chosen(Listing(name, names, fetch), wanted)
    return _listed(name, names if is_file else list(filter(is_data, names)), fetch, wanted)


def _on_hub(source: str, wanted: Wanted) -> Files:
    from huggingface_hub import HfApi

    name, _, revision = source.partition("@")
    api = HfApi(token=hub.token())

    @contextlib.contextmanager
    def explaining() -> Iterator[None]:
        try:
            yield
        except Exception as error:  # The client passes on those of its transport.
            raise DataError(
                f"{name} is not a file or folder here, and cannot be fetched as a dataset from "
                f"the Hugging Face Hub: {first_line(error)}\n"
                "  Check the name and the connection. For a gated or private one, set HF_TOKEN."
            ) from None

    with explaining():
        info = api.dataset_info(name, revision=revision or None)

    def fetch(filename: str) -> Path:
        with explaining():
            return Path(api.hf_hub_download(name, filename, repo_type="dataset", revision=info.sha))

    files = {sibling.rfilename for sibling in info.siblings or ()}
    return _chosen(Listing(name, files, fetch, is_on_hub=True), wanted)


def _chosen(listing: Listing, wanted: Wanted) -> Files:
    names = listing.choose(wanted.config, wanted.split_name, wanted.usual)
    return Files(listing.name, {name: listing.fetch(name) for name in names})


def _listed(name: str, names: list[str], fetch: Callable[[str], Path], wanted: Wanted) -> Files:
    """Files that the user has named, which have no splits to choose from."""
    if not names:
        raise DataError(f"No data file matches {name}.\n  Check the pattern.")
    if wanted.split_name not in (None, "train"):
        raise DataError(
            f"The split {wanted.split!r} is asked for, and {name} is not a folder or a dataset.\n"
            "  Leave the split out. A file of eval rows goes in data.eval."
        )
    return Files(name, {name: fetch(name) for name in in_order(names)})
