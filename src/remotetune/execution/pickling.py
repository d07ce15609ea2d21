"""Pickles calls and results: without secrets, without device memory, and with clear refusals."""

import hashlib
import io
import os
import pickle
import sys
import types
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import IO, Any

import cloudpickle

from remotetune.errors import RemoteTuneError, SerializationError
from remotetune.execution.data import Data
from remotetune.execution.definitions import Definitions, reduce_code
from remotetune.execution.references import path_to
from remotetune.execution.secrets import MASK
from remotetune.execution.warning import warn


def dump(
    value: object,
    file: IO[bytes],
    *,
    roots: Mapping[str, object],
    secrets: Mapping[str, str],
    stage: Callable[[Data], str] | None = None,
) -> set[str]:
    """Write `value`, and return the names of the secrets that were left out of it.

    `roots` names the parts of `value` as the user knows them. `stage` is given for a call: it
    ships a `Data` and says where it will be.
    """
    pickler = (_SealingPickler if secrets else _Pickler)(file, secrets, stage)
    try:
        pickler.dump(value)
        if stage:
            pickler.dump(vars(pickler.definitions))
    except (RemoteTuneError, OSError):
        raise
    except Exception as error:
        culprit = pickler.latest
        raise SerializationError(
            f"{path_to(culprit, roots) or ' or '.join(roots)} cannot travel to another process: "
            f"it is or holds a {type(culprit).__qualname__} ({error}).\n"
            "  Create it where it is used, and pass what is needed to make it instead. "
            "Pass a file as Data(path)."
        ) from None
    return pickler.sealed


def load(file: IO[bytes], *, secrets: Callable[[], Mapping[str, str]]) -> Any:
    return _Unpickler(file, secrets, Path).load()


def load_call(
    file: IO[bytes], *, secrets: Mapping[str, str], locate: Callable[[str], Path]
) -> tuple[Any, Definitions]:
    """`locate` turns what `stage` said into a path."""
    unpickler = _Unpickler(file, lambda: secrets, locate)
    return unpickler.load(), Definitions(**unpickler.load())


class _Pickler(cloudpickle.Pickler):
    def __init__(
        self, file: IO[bytes], secrets: Mapping[str, str], stage: Callable[[Data], str] | None
    ) -> None:
        super().__init__(file)
        self._secrets = sorted(secrets.items(), key=lambda item: -len(item[1]))
        self._stage = stage
        self.sealed: set[str] = set()
        self.definitions = Definitions()
        # The object being reduced when pickling fails is the one that cannot be pickled.
        self.latest: object = None

    def reducer_override(self, value: Any) -> Any:
        self.latest = value
        if isinstance(value, Data) and self._stage:
            return _arrived, (self._stage(value),)
        if isinstance(value, types.CodeType):
            return reduce_code(value, self.dispatch_table[types.CodeType](value))
        if _is_open_file(value):
            # cloudpickle would send a text file's contents as a StringIO, without a word.
            raise TypeError("an open file belongs to its process")
        return _off_device(value) or self.definitions.reduce(value, super().reducer_override(value))


class _SealingPickler(_Pickler):
    """Writes a secret's name in place of its value, also inside a longer text."""

    def persistent_id(self, value: object) -> object:
        if isinstance(value, str | bytes) and type(value) in (str, bytes):
            for name, secret in self._secrets:
                needle: Any = secret if isinstance(value, str) else os.fsencode(secret)
                if needle in value:
                    self.sealed.add(name)
                    # The name is sent as numbers, or a secret within it would be sealed for ever.
                    return list(name.encode()), _fingerprint(secret), value.split(needle)
        return None


class _Unpickler(pickle.Unpickler):
    def __init__(
        self,
        file: IO[bytes],
        secrets: Callable[[], Mapping[str, str]],
        locate: Callable[[str], Path],
    ) -> None:
        super().__init__(file)
        self._secrets = secrets
        self._locate = locate

    def find_class(self, module: str, name: str) -> Any:
        found = super().find_class(module, name)
        return self._locate if found is _arrived else found

    def persistent_load(self, reference: Any) -> Any:
        encoded_name, fingerprint, pieces = reference
        name = bytes(encoded_name).decode()
        secret = self._secrets().get(name, "")
        if _fingerprint(secret) != fingerprint:
            warn(
                f"The result held the value of {name}, which is never stored and is not set to "
                f"that value here. It reads {MASK} instead.",
            )
            secret = MASK
        return (secret if isinstance(pieces[0], str) else os.fsencode(secret)).join(pieces)


def _arrived(location: str) -> Path:
    return Path(location)


def _fingerprint(secret: str) -> int:
    """Enough bits to notice a changed value, and too few to confirm a guess."""
    return int.from_bytes(hashlib.sha256(os.fsencode(secret)).digest()[:2])


def _is_open_file(value: object) -> bool:
    standard = value is sys.stdout or value is sys.stderr
    return isinstance(value, io.IOBase) and not (
        standard or type(value) in (io.StringIO, io.BytesIO)
    )


def _off_device(value: Any) -> Any:
    """Reduce an array to one in host memory. A library that is not loaded made no arrays."""
    torch, jax = sys.modules.get("torch"), sys.modules.get("jax")
    if torch and isinstance(value, torch.Tensor) and value.device.type not in ("cpu", "meta"):
        moved = value.detach().cpu().requires_grad_(value.requires_grad)
        if isinstance(value, torch.nn.Parameter):
            moved = torch.nn.Parameter(moved, value.requires_grad)
        return moved.__reduce_ex__(pickle.HIGHEST_PROTOCOL)
    # A random key has no NumPy form; JAX's own pickling puts it on whatever device there is.
    if (
        jax
        and isinstance(value, jax.Array)
        and not jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key)
    ):
        return jax.device_get(value).copy().__reduce_ex__(pickle.HIGHEST_PROTOCOL)
    return None
