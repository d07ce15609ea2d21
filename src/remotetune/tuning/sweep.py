"""The members of a sweep: each one's settings, name and output."""

import contextlib
import hashlib
import json
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from remotetune.display.text import shortest_ends
from remotetune.errors import ConfigError
from remotetune.recipes.config import loading
from remotetune.recipes.config.functions import name_of
from remotetune.recipes.config.loading import ConfigSource, Layer, as_layer, merged, nested
from remotetune.recipes.config.tuning_config import SHORTHANDS, TuningConfig
from remotetune.recipes.output.directory import OutputFolder, new_folder
from remotetune.recipes.output.result import TuningResult
from remotetune.recipes.training.earlier_output import first_free, siblings

MemberSource = Mapping[str, Any] | TuningConfig | str | os.PathLike[str]

_MAX_NAME_BYTES = 80
# In the folder of a sweep that names none, with each member's call.
_UNFINISHED = ".unfinished.json"


@dataclass(frozen=True)
class Member:
    name: str
    settings: Layer


def members_of(
    sources: Iterable[MemberSource], config: ConfigSource, shared: Mapping[str, Any]
) -> tuple[list[Member], Path | None]:
    """With them comes the sweep's folder, if the call names none.

    A name comes from the member alone, so that a longer sweep finds the runs of a shorter.
    """
    if isinstance(sources, Mapping | str | TuningConfig) or not isinstance(sources, Iterable):
        raise _not_settings(f"takes a list, and not a {type(sources).__name__}")
    common = as_layer(shared)
    named, unnamed = loading.shared_output(config, common), new_folder("sweep")
    parent = named or str(unnamed)
    members: dict[str, Layer] = {}
    for source in sources:
        own = _own_settings(source)
        name = Path(source).stem if isinstance(source, str | os.PathLike) else _name(own)
        output = own.get("output") or f"{parent.rstrip('/')}/{name}"
        if not isinstance(output, str | os.PathLike):
            raise _not_settings(f"takes a folder or a URL as a member's output, and not {output!r}")
        output = os.fspath(output)
        place = output.rstrip("/") if "://" in output else os.path.abspath(output)
        if place in members:
            raise ConfigError(
                f"Two members of the sweep would both write to {output}.\n"
                "  Drop one, or give each a seed or an output of its own."
            )
        members[place] = merged([common, own, {"output": output}])
    return list(map(Member, shortest_ends(members), members.values())), None if named else unnamed


@contextlib.contextmanager
def sweep_folder(
    new: Path, calls: Mapping[str, object | None], results: Iterable[object]
) -> Iterator[Path]:
    """The folder in which these calls were left unfinished, or else `new`.

    A member that cannot start has None. The folder is unfinished until `results` are all runs.
    """
    calls = json.loads(json.dumps(calls))

    def is_theirs(folder: OutputFolder) -> bool:
        with contextlib.suppress(OSError, ValueError):
            stored = folder.read(_UNFINISHED)
            pairs = ((stored.get(name), call) for name, call in calls.items())
            return stored.keys() == calls.keys() and all(a == b or not (a and b) for a, b in pairs)
        return False

    left = filter(is_theirs, siblings(OutputFolder(new)))
    with contextlib.ExitStack() as stack:
        folder = first_free(left, OutputFolder(new), stack)
        before = folder.read(_UNFINISHED) if folder.path != new else {}
        folder.write(_UNFINISHED, {name: call or before.get(name) for name, call in calls.items()})
        try:
            yield folder.path
        finally:
            is_done = all(isinstance(result, TuningResult) for result in results)
            if is_done or not any(folder.path.glob("[!.]*")):
                (folder.path / _UNFINISHED).unlink(missing_ok=True)


def _own_settings(source: object) -> Layer:
    if isinstance(source, Mapping):
        return merged(nested(str(name), value) for name, value in source.items())
    if isinstance(source, TuningConfig | str | os.PathLike):
        return as_layer(source)
    raise _not_settings(f"takes a list of settings, and {source!r} is none")


def _not_settings(problem: str) -> ConfigError:
    return ConfigError(
        f"run_tuning.map {problem}.\n"
        '  For example: run_tuning.map([{"lora.rank": 8}, {"lora.rank": 32}], data="train.jsonl")'
    )


def _name(settings: Layer) -> str:
    """Such as `learning_rate=0.001,rank=8`. One that has to leave something out ends in a hash."""
    pairs = sorted(_leaves(settings, ()), key=lambda pair: pair[0])
    words = []
    for path, value in pairs:
        key = path[0] if SHORTHANDS.get(path[0]) == path[-1] else path[-1]
        words.append(key if path[0] == "env" else f"{key}={value}")
    short = (re.sub(r"=.*/(?=.)", "=", word) for word in words)
    name = ",".join(re.sub(r"[^\w.=+-]+", "_", word) for word in short)
    name = name.encode()[:_MAX_NAME_BYTES].decode(errors="ignore")
    if name == ",".join(words) and "env" not in settings:
        return name or "shared"
    return f"{name}-{hashlib.sha256(ascii(pairs).encode()).hexdigest()[:6]}"


def _leaves(value: object, path: tuple[str, ...]) -> Iterator[tuple[tuple[str, ...], str]]:
    if isinstance(value, Mapping):
        for key, inner in value.items():
            yield from _leaves(inner, (*path, str(key)))
    elif isinstance(value, list | tuple):
        yield path, "+".join(name_of(one) if callable(one) else str(one) for one in value)
    elif callable(value):
        yield path, name_of(value)
    elif value is not None or path not in (("train", "steps"), ("train", "epochs")):
        yield path, str(value)
