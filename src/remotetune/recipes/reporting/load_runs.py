"""Reads what runs have written, finished or not, without their weights."""

import contextlib
import json
import os
import tempfile
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from remotetune import urls
from remotetune.errors import OutputError
from remotetune.recipes.config.tuning_config import TuningConfig, setting_fields
from remotetune.recipes.output.bucket import Bucket
from remotetune.recipes.output.directory import CONFIG, FORMAT_VERSION, METRICS, SUMMARY
from remotetune.recipes.output.metrics import Metrics


@dataclass(frozen=True)
class StoredRun:
    location: str
    settings: dict[str, Any]
    # What tells one run from another; it has the digests of the data and of a model's folder.
    identity: dict[str, Any]
    # Empty until the run has finished.
    summary: dict[str, Any]
    history: list[Metrics]
    held_out_rows: list[int]

    @property
    def eval_rows(self) -> str | None:
        """The same for runs that were evaluated on the same rows. None if there were none."""
        get = self.identity.get
        if self.held_out_rows:
            splits = [source.get("split") for source in get("data.mix") or ()]
            rows = [get("data.path"), get("data.split"), splits, self.held_out_rows]
        elif isinstance(get("data.eval"), str):
            rows = [get("data.eval"), get("data.eval_split")]
        else:
            return None
        return json.dumps([rows, get("data.sheet"), get("data.text_rows")])


def settings_of(config: Mapping[str, Any]) -> dict[str, Any]:
    """A config.json by dotted names. A setting that is newer than the file has its default."""
    defaults, found = TuningConfig().model_dump(mode="json"), {}
    for name in setting_fields():
        section, _, key = name.rpartition(".")
        stored, usual = (one.get(section, {}) if section else one for one in (config, defaults))
        found[name] = stored.get(key, usual[key])
    return found


def format_value(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def read_runs(location: str) -> list[StoredRun]:
    """The run in a folder or bucket, or else those in the folders right inside it."""
    location = urls.without_file_scheme(location).rstrip("/") or location
    with _as_folder(location) as (folder, shown):
        if (folder / CONFIG).exists():
            return [_read(folder, shown)]
        inner = sorted(path.parent for path in folder.glob(f"*/{METRICS}"))
        runs = [_read(one, f"{shown}/{one.name}") for one in inner if (one / CONFIG).exists()]
    if not runs:
        raise OutputError(
            f"{shown} holds no run: there is no {CONFIG} in it or right below it.\n"
            "  Name a run's output folder, or a sweep's. `remotetune download ID` fetches a job's."
        )
    return runs


@contextlib.contextmanager
def _as_folder(location: str) -> Iterator[tuple[Path, str]]:
    if "://" not in location:
        path = os.path.expanduser(location)
        yield Path(path), os.path.abspath(path)
        return
    with tempfile.TemporaryDirectory() as scratch:
        bucket = Bucket(location, Path(scratch))
        near = (name for name in bucket.names() if name.count("/") < 2)
        bucket.pull([name for name in near if Path(name).name in (CONFIG, METRICS, SUMMARY)])
        yield Path(scratch), urls.redacted(location)


def _read(folder: Path, shown: str) -> StoredRun:
    def content(name: str) -> bytes:
        return (folder / name).read_bytes() if (folder / name).exists() else b""

    try:
        config = json.loads(content(CONFIG))
        if config["format_version"] <= FORMAT_VERSION:
            summary = dict(json.loads(content(SUMMARY) or "{}"))
            # A run that is still going may be in the middle of its last line.
            lines = map(json.loads, content(METRICS).split(b"\n")[:-1])
            history = [{**line, "step": int(line["step"])} for line in lines]
            identity, held_out = dict(config["identity"]), list(config.get("held_out_rows", ()))
            return StoredRun(shown, settings_of(config), identity, summary, history, held_out)
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        cause = f"{error} is missing" if isinstance(error, KeyError) else error
        raise OutputError(
            f"{shown} is not a run's output folder, or is damaged: {cause}.\n"
            f"  Name the folder that holds {CONFIG} and {METRICS}."
        ) from None
    raise OutputError(
        f"{shown} is in format {config['format_version']}, and this remotetune reads formats up "
        f"to {FORMAT_VERSION}.\n  Upgrade remotetune."
    )
