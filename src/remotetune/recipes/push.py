"""Uploads an adapter or a model to the Hugging Face Hub."""

import os
from pathlib import Path

from remotetune.errors import ConfigError, OutputError
from remotetune.recipes import hub


def push(folder: str | os.PathLike[str], repository: str, *, private: bool = True) -> str:
    """Upload a folder in one commit, and return the repository's URL.

    Of a run's output folder, only the adapter or the model goes. `private` applies to a
    repository that does not exist yet.
    """
    from huggingface_hub import HfApi

    given = Path(folder).expanduser()
    places = (given, given / "adapter", given / "model")
    found = next((place for place in places if any(place.glob("*.safetensors"))), None)
    if found is None:
        raise OutputError(
            f"{given} holds no adapter or model.\n  Name the output of a finished run or a merge."
        )
    check_push(repository)
    api = HfApi(token=hub.token())
    try:
        created = api.create_repo(repository, private=private, exist_ok=True)
        api.upload_folder(
            repo_id=created.repo_id,
            folder_path=found,
            commit_message="Upload with remotetune",
            ignore_patterns=[".*", "*/.*"],
        )
    except Exception as error:  # The client passes on those of its transport.
        raise OutputError(
            f"Cannot push to {repository}: {' '.join(str(error).split())[:300]}\n"
            f"  Check that HF_TOKEN may write there, then: remotetune push {given} {repository}"
        ) from None
    return str(created)


def check_push(repository: str) -> None:
    from huggingface_hub import get_token
    from huggingface_hub.utils import validate_repo_id

    try:
        validate_repo_id(repository)
    except ValueError as error:
        raise ConfigError(f"Cannot push to {repository!r}: {error}") from None
    if not (hub.token() or get_token()):
        raise ConfigError(
            f"Pushing to {repository} needs a token.\n"
            "  Set HF_TOKEN, and for a job pass capture_env_vars=['HF_TOKEN']."
        )
