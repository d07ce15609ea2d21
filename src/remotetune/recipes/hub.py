"""A model, tokenizer or adapter, in a folder or on the Hugging Face Hub."""

import contextlib
import hashlib
import json
import os
from dataclasses import dataclass
from http import HTTPStatus
from pathlib import Path
from typing import Any, Self

from remotetune import urls
from remotetune.errors import ModelError
from remotetune.recipes.causes import first_line
from remotetune.variables import user_variables

_SAMPLED_BYTES = 2**25
_SECONDS_TO_ASK = 5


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
                f"{urls.shown(url)} is a URL, and a model is a hub name or a folder.\n"
                "  Download it first."
            )
        if not folder and os.path.isfile(name):
            raise ModelError(f"{name} is a file.\n  Name the folder that holds {holding}.")
        if not folder and (name.startswith((".", "/", "~")) or name.count("/") > 1):
            raise ModelError(f"There is no folder {os.path.abspath(name)}.\n  Check the path.")
        path = cls(folder or name, revision).file(holding)
        if path is None:
            raise ModelError(
                f"{name} has no {holding}.\n"
                "  A model has config.json and goes in model.name; an adapter has "
                "adapter_config.json and goes in model.adapter."
            )
        # The hub's cache keeps each file in a folder named for its commit.
        return cls(folder, None) if folder else cls(name, path.parent.name)

    def file(self, filename: str) -> Path | None:
        """The file on this machine, downloaded if need be. None if there is no such file."""
        if os.path.isabs(self.name):
            path = Path(self.name, filename)
            return path if path.is_file() else None
        return self._download(filename)

    def json(self, filename: str) -> dict[str, Any]:
        """The file's table, which is empty if there is no such file."""
        path = self.file(filename)
        try:
            return dict(json.loads(path.read_bytes())) if path else {}
        except (ValueError, TypeError) as error:
            raise ModelError(
                f"{filename} of {self.name} is not a JSON table: {error}\n"
                "  Mend it, or fetch or save it again."
            ) from None

    def lacks(self, filename: str) -> bool:
        """Fetches nothing, and is false if the hub cannot be asked."""
        from huggingface_hub import file_exists, try_to_load_from_cache

        if os.path.isabs(self.name):
            return self.file(filename) is None
        if isinstance(try_to_load_from_cache(self.name, filename, revision=self.revision), str):
            return False
        with contextlib.suppress(Exception):  # The client passes on those of its transport.
            return not file_exists(self.name, filename, revision=self.revision, token=token())
        return False

    def needs_token(self, filename: str) -> bool:
        """Whether the hub refuses this file to a stranger. False if the hub cannot be asked."""
        from huggingface_hub import errors, get_hf_file_metadata, hf_hub_url

        if os.path.isabs(self.name):
            return False
        try:
            url = hf_hub_url(self.name, filename, revision=self.revision)
            get_hf_file_metadata(url, token=False, timeout=_SECONDS_TO_ASK)
        except errors.HfHubHTTPError as error:
            return bool(error.response.status_code == HTTPStatus.UNAUTHORIZED)
        except Exception:  # The client passes on those of its transport.
            return False
        return False

    def python_files(self) -> list[str]:
        """If the hub cannot be asked, those that have been fetched."""
        from huggingface_hub import list_repo_files

        config = self.file("config.json")
        names = os.listdir(config.parent) if config else []
        if not os.path.isabs(self.name):
            with contextlib.suppress(Exception):
                names = list_repo_files(self.name, revision=self.revision, token=token())
        return [name for name in names if name.endswith(".py") and "/" not in name]

    def fingerprint(self) -> str | None:
        """Tells one folder's contents from another's, without reading gigabytes of weights."""
        if not os.path.isabs(self.name):
            return None
        total = hashlib.sha256()
        for path in sorted(Path(self.name).iterdir()):
            if path.name == "config.json" or path.suffix in (".safetensors", ".bin"):
                with path.open("rb") as file:
                    file.seek(max(0, path.stat().st_size - _SAMPLED_BYTES) // 2)
                    total.update(file.read(_SAMPLED_BYTES))
        return f"content {total.hexdigest()[:16]}"

    def loading_arguments(self) -> dict[str, Any]:
        """What transformers' `from_pretrained` needs besides the name."""
        return {} if os.path.isabs(self.name) else {"revision": self.revision, "token": token()}

    def _download(self, filename: str) -> Path | None:
        from huggingface_hub import errors, hf_hub_download

        try:
            return Path(hf_hub_download(self.name, filename, revision=self.revision, token=token()))
        except errors.LocalEntryNotFoundError as error:
            if self.revision and len(self.revision) == 40 and not filename.endswith(".safetensors"):
                return None  # Offline, a cached commit simply lacks its optional files.
            problem: Exception = error
        except errors.EntryNotFoundError:
            return None
        except (OSError, ValueError) as error:
            problem = error
        raise ModelError(
            f"{self.name} is not a folder here, and its {filename} cannot be fetched from the "
            f"Hugging Face Hub: {first_line(problem)}\n"
            "  Check the name, the revision and the connection. For a gated or private model, "
            "accept its terms, set HF_TOKEN and pass capture_env_vars=['HF_TOKEN']."
        )


def local_folder(name: str) -> str | None:
    path = os.path.abspath(os.path.expanduser(urls.without_file_scheme(name)))
    return path if os.path.isdir(path) else None


def token() -> str | None:
    return user_variables().get("HF_TOKEN") or None
