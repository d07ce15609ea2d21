"""A model, tokenizer or adapter, in a folder or on the Hugging Face Hub."""

import contextlib
import functools
import json
import os
from dataclasses import dataclass
from http import HTTPStatus
from pathlib import Path
from typing import Any, Self

from remotetune import urls
from remotetune.env_vars import user_env_vars
from remotetune.errors import ModelError
from remotetune.recipes.messages.error_text import first_line
from remotetune.recipes.messages.notices import notice

_TIMEOUT_SECONDS = 5


@dataclass(frozen=True)
class Repository:
    """`name` is a hub name, or an absolute path. A hub `revision` is always a commit."""

    name: str
    revision: str | None

    @classmethod
    def open(cls, name: str, revision: str | None, *, holding: str) -> Self:
        """Find `name`, which must hold the file `holding`."""
        folder = local_folder(name)
        if not folder and "://" in (url := urls.without_file_scheme(name)):
            raise ModelError(
                f"{urls.redacted(url)} is a URL, and a model is a hub name or a folder.\n"
                "  Download it first."
            )
        if not folder and os.path.isfile(name):
            raise ModelError(f"{name} is a file.\n  Name the folder that holds {holding}.")
        if not folder and (name.startswith((".", "/", "~")) or name.count("/") > 1):
            raise ModelError(f"There is no folder {os.path.abspath(name)}.\n  Check the path.")
        path = cls(folder, None).file(holding) if folder else cls(name, revision)._download(holding)
        if path is None:
            raise ModelError(
                f"{name} has no {holding}.\n"
                "  A model has config.json and goes in model.name; an adapter has "
                "adapter_config.json and goes in model.adapter."
            )
        # The hub's cache keeps each file in a folder named for its commit.
        return cls(folder, None) if folder else cls(name, path.parent.name)

    @property
    def is_local(self) -> bool:
        return os.path.isabs(self.name)

    def file(self, filename: str, *, needed: bool = True) -> Path | None:
        """The file on this machine, downloaded if need be. None if there is no such file.

        A hub that does not answer is an error, unless the file is not `needed`: another holds the
        same, or no model of this kind has it.
        """
        from huggingface_hub import is_offline_mode

        if self.is_local:
            path = Path(self.name, filename)
            return path if path.is_file() else None
        if (known := self._known(filename)) is None and not self._is_reachable:
            if needed and is_offline_mode():  # The user has said that the cache is all there is.
                notice(f"Warning: {self.name} has no {filename} in the cache, so it goes without.")
            if not needed or is_offline_mode():
                return None
        if isinstance(known, Path):
            return known
        return None if known is False else self._download(filename)

    def json(self, filename: str, *, needed: bool = True) -> dict[str, Any]:
        """The file's object, which is empty if there is no such file."""
        path = self.file(filename, needed=needed)
        try:
            return dict(json.loads(path.read_bytes())) if path else {}
        except (ValueError, TypeError) as error:
            raise ModelError(
                f"{filename} of {self.name} is not a JSON object: {error}\n"
                "  Fix it, or fetch or save it again."
            ) from None

    def lacks(self, filename: str) -> bool:
        """Fetches nothing, and is false if the hub cannot be asked."""
        from huggingface_hub import file_exists

        if self.is_local:
            return self.file(filename) is None
        if (known := self._known(filename)) is not None:
            return not known
        with contextlib.suppress(Exception):  # The client passes on those of its transport.
            return not file_exists(self.name, filename, revision=self.revision, token=token())
        return False

    def needs_token(self, filename: str) -> bool:
        """Whether the hub refuses this file without a token. False if it cannot be asked."""
        return not self.is_local and self._status(filename, False) == HTTPStatus.UNAUTHORIZED

    def python_files(self) -> list[str]:
        """If the hub cannot be asked, those that have been fetched."""
        config = self.file("config.json")
        listed = not self.is_local and self._listing
        names = listed or (os.listdir(config.parent) if config else [])
        return sorted(name for name in names if name.endswith(".py") and "/" not in name)

    def loading_arguments(self) -> dict[str, Any]:
        """What transformers' `from_pretrained` needs besides the name."""
        return {} if self.is_local else {"revision": self.revision, "token": token()}

    def offline_copy(self) -> Path | None:
        """The commit's folder in the cache, if the hub does not answer."""
        if self.is_local or self._is_reachable:
            return None
        cached = map(self._known, ("config.json", "tokenizer_config.json"))
        return next((path.parent for path in cached if isinstance(path, Path)), None)

    def _known(self, filename: str) -> Path | bool | None:
        """The cached file, or else whether the commit has it, if that is on record."""
        from huggingface_hub import try_to_load_from_cache

        if cached := try_to_load_from_cache(self.name, filename, revision=self.revision):
            return Path(cached) if isinstance(cached, str) else False
        return filename in self._listing if self._listing else None

    @functools.cached_property
    def _listing(self) -> frozenset[str]:
        """The commit's files. The cache keeps the list, to tell offline which ones do not exist."""
        from huggingface_hub import errors, get_cached_repo_tree, snapshot_download
        from huggingface_hub.utils import tqdm

        class NoBar(tqdm):  # type: ignore[misc]
            def __init__(self, *args: Any, **kwargs: Any) -> None:
                super().__init__(*args, **kwargs | {"disable": True})

        def cached() -> frozenset[str]:
            tree = get_cached_repo_tree(self.name, revision=self.revision)
            return frozenset(entry.path for entry in tree)

        with contextlib.suppress(errors.CachedRepoTreeNotFoundError):
            return cached()
        if self._is_reachable:
            with contextlib.suppress(Exception):  # A mirror may serve files and no lists.
                how = {"allow_patterns": [], "tqdm_class": NoBar, "token": token()}
                snapshot_download(self.name, revision=self.revision, **how)
                return cached()
        return frozenset()

    @functools.cached_property
    def _is_reachable(self) -> bool:
        return self._status("config.json", token()) in (HTTPStatus.OK, HTTPStatus.NOT_FOUND)

    def _status(self, filename: str, login: str | bool | None) -> int | None:
        """Of one request, with no second try."""
        from huggingface_hub import errors, get_hf_file_metadata, hf_hub_url

        try:
            url = hf_hub_url(self.name, filename, revision=self.revision)
            get_hf_file_metadata(url, token=login, timeout=_TIMEOUT_SECONDS)
        except errors.HfHubHTTPError as error:
            return int(error.response.status_code)
        except Exception:  # The client passes on those of its transport.
            return None
        return HTTPStatus.OK

    def _download(self, filename: str) -> Path | None:
        from huggingface_hub import errors, hf_hub_download, try_to_load_from_cache

        try:
            return Path(hf_hub_download(self.name, filename, revision=self.revision, token=token()))
        except errors.RemoteEntryNotFoundError:
            return None
        except errors.LocalEntryNotFoundError as error:
            # The client raises this for every failure, and for a mirror's 404 that gives no reason.
            problem: BaseException = error.__cause__ or error
            status = getattr(getattr(problem, "response", None), "status_code", None)
            if status == HTTPStatus.NOT_FOUND and len(self.revision or "") == 40:
                return None
        except errors.HfHubHTTPError as error:
            problem = error
        except Exception as error:  # It looks in the cache after some errors of its transport only.
            with contextlib.suppress(ValueError):  # A name that no repository can have.
                cached = try_to_load_from_cache(self.name, filename, revision=self.revision)
                if isinstance(cached, str):
                    return Path(cached)
            problem = error
        raise ModelError(
            f"{self.name} is not a folder here, and its {filename} cannot be fetched from the "
            f"Hugging Face Hub: {first_line(problem)}\n"
            "  Check the name, the revision and the connection, or try again later. For a gated or "
            "private model, accept its terms, set HF_TOKEN and pass capture_env_vars=['HF_TOKEN']. "
            "To use only what is cached, set HF_HUB_OFFLINE=1."
        )


def local_folder(name: str) -> str | None:
    path = os.path.abspath(os.path.expanduser(urls.without_file_scheme(name)))
    return path if os.path.isdir(path) else None


def token() -> str | None:
    return user_env_vars().get("HF_TOKEN") or None
