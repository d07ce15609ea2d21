"""Where SageMaker puts a job's inputs, and where it looks for the results."""

import json
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from remotetune.errors import ConfigError, DataError
from remotetune.recipes.data.splits import is_data

_EVAL_NAMES = ("eval", "validation", "valid", "val", "dev", "test")
# torch.distributed's customary one.
_PORT = "29500"


@dataclass(frozen=True)
class Container:
    """The training toolkit's environment variables override each folder under `root`."""

    root: Path

    @property
    def model(self) -> Path:
        return _folder("SM_MODEL_DIR", self.root / "model")

    @property
    def output(self) -> Path:
        return _folder("SM_OUTPUT_DIR", self.root / "output")

    @property
    def run(self) -> Path:
        """SageMaker keeps the checkpoints folder across interruptions, if the job has one."""
        kept = self.root / "checkpoints"
        data = _folder("SM_OUTPUT_DATA_DIR", self.output / "data")
        return (kept if kept.is_dir() else data) / "run"

    def config(self, name: str) -> dict[str, Any]:
        path = _folder("SM_INPUT_CONFIG_DIR", self._input / "config") / name
        try:
            return dict(json.loads(path.read_bytes())) if path.exists() else {}
        except (OSError, ValueError, TypeError) as error:
            raise ConfigError(f"{path} is not a JSON object: {error}") from None

    def channel(self, *names: str) -> Path | None:
        """The first of these that has anything in it."""
        for name in names:
            path = _folder(f"SM_CHANNEL_{name.upper()}", self._input / "data" / name)
            if path.is_file() or (path.is_dir() and any(path.iterdir())):
                return path
        return None

    @property
    def training(self) -> Path | None:
        return self.channel("training", "train")

    @property
    def validation(self) -> Path | None:
        return self.channel("validation", "eval")

    def training_file(self) -> Path:
        if not (channel := self.training):
            raise DataError(
                f"The training channel is missing or empty ({self._input / 'data' / 'training'}).\n"
                "  Give the job a channel named training, with a data file."
            )
        files = _files(channel)
        others = [path for path in files if len(files) == 1 or not _is_for_eval(path)]
        return _only(others, channel, "data.path")

    def eval_file(self, besides: object) -> Path | None:
        if own := self.validation:
            return _only(_files(own), own, "data.eval")
        channel = self.training
        files = [path for path in _files(channel) if path != besides] if channel else []
        # A test set is for the end, so it serves only where there is nothing else.
        found = filter(_is_for_eval, files)
        return min(found, key=lambda path: "test" in path.name.lower(), default=None)

    def join_instances(self) -> None:
        """Give each instance of the job a rank, unless a launcher such as torchrun has."""
        resources = self.config("resourceconfig.json")
        hosts = sorted(resources.get("hosts", []))
        if len(hosts) > 1 and os.environ.get("GROUP_WORLD_SIZE") == "1":
            raise ConfigError(
                f"The job has {len(hosts)} instances, and torchrun has joined only this one's "
                "processes.\n  Give it --nnodes and a rendezvous endpoint, or use one instance."
            )
        if len(hosts) > 1 and "RANK" not in os.environ:
            rank = hosts.index(resources["current_host"])
            os.environ.update(RANK=str(rank), WORLD_SIZE=str(len(hosts)))
            os.environ.update(LOCAL_RANK="0", LOCAL_WORLD_SIZE="1")
            os.environ.setdefault("MASTER_ADDR", hosts[0])
            os.environ.setdefault("MASTER_PORT", _PORT)
            if interface := resources.get("network_interface_name"):
                os.environ.setdefault("NCCL_SOCKET_IFNAME", interface)
                os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)

    @property
    def _input(self) -> Path:
        return _folder("SM_INPUT_DIR", self.root / "input")


def _folder(variable: str, default: Path) -> Path:
    return Path(os.environ.get(variable) or default).absolute()


def _files(channel: Path) -> list[Path]:
    found = [channel] if channel.is_file() else sorted(channel.rglob("*"))
    files = [path for path in found if is_data(path.name)]
    return [path for path in files if path.suffix.lower() != ".txt"] or files


def _is_for_eval(path: Path) -> bool:
    words = "".join(letter if letter.isalpha() else " " for letter in path.stem.lower()).split()
    return "train" not in words and any(word in _EVAL_NAMES for word in words)


def _only(files: list[Path], channel: Path, setting: str) -> Path:
    if len(files) != 1:
        found = ", ".join(path.name for path in (files or sorted(channel.rglob("*")))[:10])
        raise DataError(
            f"{channel} should hold one data file to use, and has: {found}.\n"
            f"  Leave one there, or name it in the hyperparameter {setting}."
        )
    return files[0]
