"""Weights & Biases. It is started only when it has no reason to ask for a login."""

import contextlib
import netrc
import os
import tempfile
from collections.abc import Sequence
from typing import Any
from urllib.parse import urlsplit

from remotetune.env_vars import user_env_vars
from remotetune.recipes.messages.notices import notice
from remotetune.recipes.output.metrics import Metrics
from remotetune.recipes.output.result import TuningResult
from remotetune.recipes.tracking.base import TrackedRun, numbers

_SECONDS_TO_CONNECT = 25
_SECONDS_TO_FINISH = 60


def why_off() -> str | None:
    env = user_env_vars()
    if env.get("WANDB_MODE") == "disabled":
        return "WANDB_MODE is disabled"
    if _is_offline() or env.get("WANDB_API_KEY") or env.get("WANDB_IDENTITY_TOKEN_FILE"):
        return None
    host = urlsplit(env.get("WANDB_BASE_URL") or "https://api.wandb.ai").netloc
    with contextlib.suppress(OSError, netrc.NetrcParseError):  # Where `wandb login` keeps the key.
        if netrc.netrc(env.get("NETRC")).hosts.get(host):
            return None
    return "WANDB_API_KEY is not set"


def _is_offline() -> bool:
    return user_env_vars().get("WANDB_MODE") in ("offline", "dryrun")


class Wandb:
    def __init__(self, run: TrackedRun) -> None:
        self._run = run
        self._tracked: Any = None

    def open(self) -> int:
        import wandb

        run, offline = self._run, _is_offline()
        if self._tracked is None:
            self._tracked = wandb.init(
                id=run.id,
                name=os.environ.get("WANDB_NAME") or run.name,
                project=run.config.wandb.project or os.environ.get("WANDB_PROJECT") or "remotetune",
                config=run.parameters,
                # An offline run's files are all that there is, so they go with the output.
                dir=os.environ.get("WANDB_DIR")
                or (run.output if offline else tempfile.gettempdir()),
                resume=None if offline else "allow",
                reinit="create_new",  # The caller's own run, if any, stays the current one.
                settings=wandb.Settings(
                    console="off",
                    silent=True,
                    symlink=False,
                    init_timeout=_SECONDS_TO_CONNECT,
                    finish_timeout=_SECONDS_TO_FINISH,
                ),
            )
            if not offline:
                notice(f"wandb: {self._tracked.url}")
        # Offline, the steps before a resume are in an earlier folder with the same id.
        earlier = run.resumed_after if offline and run.resumed_after else -1
        return max(int(self._tracked.step) - 1, earlier)

    def log(self, lines: Sequence[Metrics]) -> None:
        for line in lines:
            self._tracked.log(numbers(line), step=line["step"], commit=True)

    def close(self, result: TuningResult | None) -> None:
        if result:
            self._tracked.summary.update(result.metrics)
        self._tracked.finish(exit_code=0 if result else 1)
