"""Chooses the files of one config and split, from a folder's or a Hub dataset's listing."""

import json
import re
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any

import yaml

from remotetune.display.text import first_few
from remotetune.errors import DataError, suggestion
from remotetune.recipes.data.formats import SUFFIXES, suffix_of
from remotetune.recipes.messages.notices import notice

_SPLIT_WORDS = {
    "train": ("train", "training"),
    "validation": ("validation", "valid", "val", "dev", "eval"),
    "test": ("test", "testing"),
}
_SPLITS = {word: split for split, words in _SPLIT_WORDS.items() for word in words}
_NOT_DATA = re.compile(
    r"(^|/)(\.|~\$|__MACOSX/|(readme|licen[cs]e|requirements)\.txt$|dataset_infos?\.json$)", re.I
)
_DOCUMENTS = re.compile(
    r"(^|/)(readme|licen[cs]e|copying|notice|changelog|citation|requirements)(\b|_)[^/]*$", re.I
)
# As the Hub names the files of any split.
_SHARD = re.compile(r"-\d{5}-of-\d{5}")
_FILLERS = {"data", "dataset", "set", "split", "part", "shard", "of", "v"}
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
    # There the Hub's rules say what is data. A user's own folder may follow none.
    is_on_hub: bool = False

    def choose(self, config: str | None, split: str | None, usual: Sequence[str]) -> list[str]:
        """With no `split` named, the first of the `usual` ones that there is, or the only one."""
        splits = self._saved() or self._of_card(config)
        is_guessed = not splits and not self.is_on_hub
        splits = splits or self._by_name(self._below(config, keeps_text=is_guessed), split)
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
        if is_guessed:
            self._check_is_plain(splits, chosen, is_named=bool(split))
        if len(splits) > 1 and not split:
            notice(f"{self.name} has the splits {listed}, and {chosen} is read.")
        return in_order(splits[chosen])

    def _check_is_plain(self, splits: Splits, chosen: str, *, is_named: bool) -> None:
        """Refuses to guess whether a file was meant to be read."""
        read = splits[chosen]
        texts = [name for name in read if suffix_of(name) == ".txt"]
        if texts and len(texts) < len(read):
            raise DataError(
                f"{self.name} has {first_few(texts)} beside other data, and .txt may be rows or "
                "notes.\n  Name the files with a pattern: end the path with /** for all of them, "
                "or as in /*.jsonl for some."
            )
        others = [name for files in splits.values() if files is not read for name in files]
        if not is_named and (doubtful := _of_no_plain_split(others, read)):
            raise DataError(
                f"Of {self.name}, {first_few(read)} would be read and {first_few(doubtful)} left "
                "out, going by their names alone.\n"
                "  To read every file, end the path with /**. To read only the former, set "
                f"data.split (for eval rows, data.eval_split) to {chosen}."
            )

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
            hint, listed = suggestion(name, configs), ", ".join(list(configs)[:30])
            has = f"no config {name!r}.{hint}" if config else "several configs."
            raise DataError(f"{self.name} has {has}\n  Name one in data.config: {listed}")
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

    def _below(self, folder: str | None, *, keeps_text: bool = False) -> list[str]:
        names = self._matching(folder, "**")
        if folder and not names:
            raise DataError(
                f"{self.name} has no config or subfolder {folder!r}.\n  Check data.config."
            )
        structured = [name for name in names if suffix_of(name) != ".txt"]
        if structured and keeps_text:
            return [n for n in names if suffix_of(n) != ".txt" or not _DOCUMENTS.search(n)]
        if structured and len(structured) < len(names):
            notice(f"The .txt files in {self.name} are not read, since it has other data.")
        return structured or names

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
            raise DataError(f"{name} of {self.name} is damaged: {error}\n  Fix it.") from None
        return values if isinstance(values, dict) else {}


def _split_of(path: str) -> str | None:
    """A folder that is named for a split decides, and then the last such word in the path."""
    *folders, _ = path.lower().split("/")
    words = [*folders, *reversed(re.findall("[a-z]+", path.lower()))]
    return next((_SPLITS[word] for word in words if word in _SPLITS), None)


def _of_no_plain_split(others: Sequence[str], read: Sequence[str]) -> list[str]:
    """chat_test is a split beside chat or chat_train, and blood_test is none beside support."""
    topics = {frozenset(), *map(_topic, read)}
    has_named_split = all(map(_split_of, read))

    def is_plain(path: str) -> bool:
        *folders, name = path.lower().split("/")
        if _SHARD.search(name) or _SPLITS.keys() & folders:
            return True
        opens_with_split = re.split("[^a-z]", name)[0] in _SPLITS
        is_alike = _topic(path) in topics or (has_named_split and opens_with_split)
        return is_alike and bool(_split_of(path))

    return [path for path in others if not is_plain(path)]


def _topic(path: str) -> frozenset[str]:
    """The words of a file's name that say neither its split nor its format."""
    name = PurePosixPath(path.lower()).name.rpartition(suffix_of(path))[0]
    return frozenset(re.findall(r"[^\W\d_]+", name)).difference(_SPLITS, _FILLERS)


def _front_matter(card: str) -> object:
    found = re.match(r"\s*---\n(.*?)\n---", card, re.DOTALL)
    return yaml.safe_load(found[1]) if found else None
