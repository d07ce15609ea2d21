"""Carries a job's environment variables past a scheduler that stores and shows what it is given.

They are split into two strings of random bytes. One goes in the job's submit environment, and the
other in its private folder. Neither says anything alone, and the second is removed after use.
"""

import base64
import os
from pathlib import Path

from remotetune.execution.jobs.protocol import EnvVars

VARIABLE = "REMOTETUNE_SEALED"
PAD = "pad"


def split(env_vars: EnvVars) -> tuple[bytes, str]:
    """The pad, and the value for `VARIABLE`."""
    raw = env_vars.to_json()
    pad = os.urandom(len(raw))
    return pad, base64.b64encode(_xor(raw, pad)).decode()


def join(folder: Path, encrypted: str | None = None) -> EnvVars:
    raw = base64.b64decode(encrypted or os.environ.pop(VARIABLE))
    return EnvVars.from_json(_xor(raw, (folder / PAD).read_bytes()))


def _xor(one: bytes, other: bytes) -> bytes:
    return bytes(a ^ b for a, b in zip(one, other, strict=True))
