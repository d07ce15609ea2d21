"""Chooses the files of one config and split, from a folder's or a hub data set's listing."""

import json
import re
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any

import yaml

from remotetune.errors import DataError, suggestion
from remotetune.recipes.data.formats import SUFFIXES, suffix_of
from remotetune.recipes.notices import notice

_SPLIT_WORDS = {
    "train": ("train", "training"),
    "validation": ("validation", "valid", "val", "dev", "eval"),
    "test": ("test", "testing"),
}
_SPLITS = {word: split for split, words in _SPLIT_WORDS.items() for word in words}
_NOT_DATA = re.compile(
    r"(^|/)(\.|~\$|__MACOSX/|(readme|licen[cs]e|requirements)\.txt$|dataset_infos?\.json$)", re.I
)
_CARD, _SAVED_SPLITS, _SAVED_STATE = "README.md", "dataset_dict.json", "state.json"

# The files of each split.
Splits = dict[str, list[str]]


def is_data(name: str) -> bool:
    return suffix_of(name) in SUFFIXES and not _NOT_DATA.search(name)


def in_order(names: Collection[str]) -> list[str]:
    """part-2 comes before part-10."""
    return sorted(names, key=lambda name: re.sub(r"\d+", lambda n: n[0].zfill(20), name))


@dataclass(frozen=True)
class Listing:
    # As messages show it.
    name: str
    # Below the top, with slashes.
    files: Collection[str]
    fetch: Callable[[str], Path]

    def choose(self, config: str | None, split: str | None, usual: Sequence[str]) -> list[str]:
        """With no `split` named, the first of the `usual` ones that there is, or the only one."""
        splits = self._saved() or self._of_card(config)
        splits = splits or self._by_name(self._below(config), split)
        if not (splits := {name: files for name, files in splits.items() if files}):
            raise DataError(f"{self.name} holds no data file.\n  Use one of: {', '.join(SUFFIXES)}")
        listed = ", ".join(splits)
        wanted = [split, _SPLITS.get(split)] if split else [*usual, *[listed] * (len(splits) == 1)]
        if not (chosen := next((name for name in wanted if name in splits), None)):
            lacks = f"{(split or usual[0])!r}.{suggestion(split or '', splits)}"
            raise DataError(
                f"{self.name} has no split {lacks}\n"
                f"  Name one of these in data.split or data.eval_split: {listed}"
            )
        if len(splits) > 1 and not split:
            notice(f"{self.name} has the splits {listed}, and {chosen} is read.")
        return in_order(splits[chosen])

    def _saved(self) -> Splits:
        """What `save_to_disk` wrote. Its folders may also hold the leftovers of `map`."""

        def shards(folder: str) -> list[str]:
            state = self._parsed(folder + _SAVED_STATE, json.loads)
            return [folder + shard["filename"] for shard in state.get("_data_files", ())]

        names = self._parsed(_SAVED_SPLITS, json.loads).get("splits", ())
        own = shards("")
        return {"train": own} if own else {name: shards(f"{name}/") for name in names}

    def _of_card(self, config: str | None) -> Splits:
        described = self._parsed(_CARD, _front_matter).get("configs") or ()
        configs = {str(one.get("config_name")): one for one in described if isinstance(one, dict)}
        if not configs:
            return {}
        defaults = [name for name, one in configs.items() if one.get("default")]
        default = list(configs) if len(configs) == 1 else [*defaults, "default"]
        if (name := config or default[0]) not in configs:
            has = (
                f"no config {name!r}.{suggestion(name, configs)}" if config else "several configs."
            )
            raise DataError(
                f"{self.name} has {has}\n  Name one in data.config: {', '.join(list(configs)[:30])}"
            )
        folder, entries = configs[name].get("data_dir"), configs[name].get("data_files")
        if not entries:
            return self._by_name(self._below(folder))
        if isinstance(entries, dict):
            entries = [{"split": split, "path": paths} for split, paths in entries.items()]
        splits: Splits = {}
        for one in entries if isinstance(entries, list) else [entries]:
            entry = one if isinstance(one, dict) else {"path": one}
            split, paths = entry.get("split", "train"), entry.get("path", [])
            for pattern in paths if isinstance(paths, list) else [paths]:
                splits.setdefault(split, []).extend(self._matching(folder, pattern))
        return splits

    def _matching(self, folder: str | None, pattern: str) -> list[str]:
        from fsspec.utils import glob_translate

        matches = re.compile(glob_translate(str(PurePosixPath(folder or "", pattern)))).match
        return [name for name in self.files if matches(name) and is_data(name)]

    def _below(self, folder: str | None) -> list[str]:
        names = self._matching(folder, "**")
        if folder and not names:
            raise DataError(
                f"{self.name} has no config or subfolder {folder!r}.\n  Check data.config."
            )
        tables = [name for name in names if suffix_of(name) != ".txt"]
        if tables and len(tables) < len(names):
            notice(f"The .txt files in {self.name} are not read, since it has other data.")
        return tables or names

    def _by_name(self, names: list[str], asked: str | None = None) -> Splits:
        """A split that is `asked` for under a name of its own, such as train_sft, is found too."""
        splits: Splits = {}
        own = re.compile(rf"(^|/){re.escape(asked or '')}[-./]")
        for name in in_order(names):
            split = asked if asked not in _SPLITS and own.search(name) else None
            splits.setdefault(split or _split_of(name) or "other", []).append(name)
        if "train" not in splits and "other" in splits:
            splits["train"] = splits.pop("other")
        return splits

    def _parsed(self, name: str, parse: Callable[[str], Any]) -> dict[str, Any]:
        if name not in self.files:
            return {}
        try:
            values = parse(self.fetch(name).read_text("utf-8-sig", "replace"))
        except (json.JSONDecodeError, yaml.YAMLError) as error:
            raise DataError(f"{name} of {self.name} is damaged: {error}\n  Mend it.") from None
        return values if isinstance(values, dict) else {}


def _split_of(path: str) -> str | None:
    """A folder that is named for a split decides, and then the last such word in the path."""
    *folders, _ = path.lower().split("/")
    words = [*folders, *reversed(re.findall("[a-z]+", path.lower()))]
    return next((_SPLITS[word] for word in words if word in _SPLITS), None)


def _front_matter(card: str) -> object:
    found = re.match(r"\s*---\n(.*?)\n---", card, re.DOTALL)
    return yaml.safe_load(found[1]) if found else None
