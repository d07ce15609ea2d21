"""Keeps jobs on one machine off each other's chips, whichever user or home they belong to."""

import fcntl
import os
import platform
from pathlib import Path

from remotetune.errors import TargetError
from remotetune.execution.host.system.hardware import Chip, find_chips
from remotetune.execution.jobs.protocol import Claim

# Not the temporary folder, which differs between users, nor the home, which hosts may share.
LOCKS = Path("/tmp")


class DeviceLocks:
    """The chips that this process holds. They are free again when it ends."""

    def __init__(self, claim: Claim, visible: str | None) -> None:
        """`visible` is the job's own CUDA_VISIBLE_DEVICES, if it has one."""
        chips = find_chips(visible)
        self._candidates = [chip for chip in chips if claim.family in (None, *chip.families)]
        self._count = claim.count or len(self._candidates)
        self._held: dict[Chip, int] = {}
        if len(self._candidates) < max(self._count, 1):
            if visible is not None:
                raise TargetError(
                    f"CUDA_VISIBLE_DEVICES={visible} leaves too few of {platform.node()}'s GPUs.\n"
                    "  Name more of them, or change the accelerator."
                )
            raise TargetError(
                f"{platform.node()} no longer shows the accelerator that it had at the call.\n"
                "  Check its driver with nvidia-smi."
            )

    def take(self) -> bool:
        """Take all the chips that are needed, or none: half a claim could block another."""
        for chip in self._candidates:
            free = len(self._held) < self._count and chip not in self._held
            if free and (descriptor := _lock(chip)) is not None:
                self._held[chip] = descriptor
        if len(self._held) == self._count:
            return True
        while self._held:
            os.close(self._held.popitem()[1])
        return False

    def env_vars(self) -> dict[str, str]:
        gpus = [chip.id for chip in self._held if chip.kind == "gpu"]
        return {"CUDA_VISIBLE_DEVICES": ",".join(gpus)} if gpus else {}


def _lock(chip: Chip) -> int | None:
    path = LOCKS / f".remotetune-{chip.id}.lock"
    try:
        descriptor = os.open(path, os.O_RDONLY | os.O_CREAT | os.O_EXCL)
        os.fchmod(descriptor, 0o444)
    except FileExistsError:  # Linux refuses O_CREAT on another user's file in /tmp.
        descriptor = os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        os.close(descriptor)
        return None
    return descriptor
