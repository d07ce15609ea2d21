"""Uploads an adapter or a model to the Hugging Face Hub."""

import os
from pathlib import Path

from remotetune.errors import ConfigError, OutputError, RemoteTuneError
from remotetune.recipes.files import hub
from remotetune.recipes.files.atomic import holds_weights
from remotetune.recipes.files.temporary import TempFolders
from remotetune.recipes.messages.error_text import in_one_line
from remotetune.recipes.messages.library_logs import quietly
from remotetune.recipes.messages.notices import notice
from remotetune.recipes.output.checkpoint_weights import is_checkpoint, unpack_checkpoint
from remotetune.recipes.output.result import ADAPTER, MODEL, TuningResult


@quietly
def push(folder: str | os.PathLike[str], repository: str, *, private: bool = True) -> str:
    """Upload an adapter or a model to the Hugging Face Hub in one commit, and return its URL.

    Args:
        folder: An adapter, a model, a checkpoint, or a run's output, of which the weights go.
        repository: The name on the Hub, as `owner/name`.
        private: Applies to a repository that does not exist yet.

    Raises:
        ConfigError: There is neither `HF_TOKEN` nor a login, or the name is not valid.
        OutputError: The folder holds no adapter or model, or the upload failed.
    """
    from huggingface_hub import HfApi

    given = Path(os.path.expanduser(folder))
    scratch = TempFolders()
    top = unpack_checkpoint(given, scratch.folder()) if is_checkpoint(given) else given
    places = (top / ADAPTER, top / MODEL, top)
    found = next((place for place in places if holds_weights(place, "*.safetensors")), None)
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
            # transformers would prefer an earlier push's single file to this one's shards.
            delete_patterns="model*.safetensors*" if any(found.glob("model*")) else None,
        )
    except Exception as error:  # The client passes on those of its transport.
        raise OutputError(
            f"Cannot push to {repository}: {in_one_line(error)}\n"
            f"  Check that HF_TOKEN may write there, then: remotetune push {given} {repository}"
        ) from None
    return str(created)


def push_result(result: TuningResult, repository: str | None) -> None:
    """A run's own push, whose failure is no failure of the run."""
    if repository:
        try:
            notice(f"Pushed to {push(result.adapter, repository)}.")
        except RemoteTuneError as error:
            notice(f"Warning: the run is finished and kept. {error}")


def check_push(repository: str) -> None:
    from huggingface_hub import get_token
    from huggingface_hub.utils import validate_repo_id

    try:
        validate_repo_id(repository)
    except ValueError as error:
        raise ConfigError(
            f"Cannot push to {repository!r}: {error}\n  Name the repository as owner/name."
        ) from None
    if not (hub.token() or get_token()):
        raise ConfigError(
            f"Pushing to {repository} needs a token.\n"
            "  Set HF_TOKEN, and for a job pass capture_env_vars=['HF_TOKEN']."
        )
