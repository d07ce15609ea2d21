"""Pickles calls and results: without secrets, without device memory, and with clear refusals."""

import hashlib
import os
import pickle
import pkgutil
import sys
import types
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from io import BytesIO, IOBase, StringIO
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any

import cloudpickle

from remotetune import migration
from remotetune.errors import RemoteTuneError, SerializationError
from remotetune.execution.jobs.secrets import MASK
from remotetune.execution.jobs.warning import warn
from remotetune.execution.serialization.definitions import Definitions, reduce_code
from remotetune.execution.serialization.object_path import names_used_by, path_to
from remotetune.execution.serialization.process_state import ProcessState

# Every worker imports this module, and needs neither.
if TYPE_CHECKING:
    from remotetune.execution.serialization.device_globals import DeviceGlobals
    from remotetune.execution.serialization.secret_scan import SecretScan

# Each library's default generator. A call gets the worker's, which is new, and not a copy.
_GENERATORS = {"random": "_inst", "numpy.random.mtrand": "_rand", "torch": "default_generator"}
_MANY = 16


@dataclass(frozen=True)
class CallContext:
    """What only a call needs, and a result does not."""

    # Ships a `Data` and says where it will be. None for any other object.
    stage: Callable[[object], str | None]
    state: ProcessState
    scan: "SecretScan"
    # None where the host has the caller's own devices.
    devices: "DeviceGlobals | None"


def dump(
    value: object,
    file: IO[bytes],
    *,
    roots: Mapping[str, object],
    secrets: Mapping[str, str],
    context: CallContext | None = None,
) -> dict[str, str]:
    """Write `value`, and return the secrets that were left out of it.

    `roots` names the parts of `value` as the user knows them.
    """
    pickler = (_RedactingPickler if secrets or context else _Pickler)(file, secrets, context)
    try:
        if context:
            pickler.dump(context.state)
        pickler.dump(value)
        if context:
            pickler.dump(vars(pickler.definitions))
    except (RemoteTuneError, OSError):
        raise
    except Exception as error:
        culprit = pickler.latest
        raise SerializationError(
            f"{path_to(culprit, roots) or ' or '.join(roots)} cannot be sent to another process: "
            f"it is or holds a {type(culprit).__qualname__} ({error}).\n"
            "  Create it where it is used, and pass what is needed to make it instead. "
            "Pass a file as Data(path)."
        ) from None
    return pickler.redacted


def load(file: IO[bytes], *, secrets: Callable[[], Mapping[str, str]]) -> Any:
    return _Unpickler(file, secrets, Path).load()


def load_call(
    file: IO[bytes],
    secrets: Mapping[str, str],
    locate: Callable[[str], Path],
    enter: Callable[[ProcessState], None],
) -> tuple[Any, Definitions]:
    """`locate` turns what `stage` said into a path. `enter` is called before the rest is read."""
    unpickler = _Unpickler(file, lambda: secrets, locate)
    enter(unpickler.load())
    return unpickler.load(), Definitions(**unpickler.load())


class _Pickler(cloudpickle.Pickler):
    def __init__(
        self, file: IO[bytes], secrets: Mapping[str, str], context: CallContext | None
    ) -> None:
        super().__init__(file)
        self._captured = secrets
        self._context = context
        self._list_secrets()
        self._generators = {
            id(found): f"{module}:{name}"
            for module, name in _GENERATORS.items()
            if context and (found := getattr(sys.modules.get(module), name, None))
        }
        self._numbers: dict[int, _Numbers] = {}
        self.redacted: dict[str, str] = {}
        self.definitions = Definitions()
        # The object being reduced when pickling fails is the one that cannot be pickled.
        self.latest: object = None

    def reducer_override(self, value: Any) -> Any:
        self.latest = value
        if self._context and (location := self._context.stage(value)):
            return _staged_path, (location,)
        if id(value) in self._generators:
            return pkgutil.resolve_name, (self._generators[id(value)],)
        if isinstance(value, types.CodeType):
            return reduce_code(value, self.dispatch_table[types.CodeType](value))
        if _is_open_file(value):
            # cloudpickle would send a text file's contents as a StringIO, without a word.
            raise TypeError("an open file belongs to its process")
        reduced = _off_device(value)
        reduced = reduced or self.definitions.reduce(value, super().reducer_override(value))
        if self._context and reduced is not NotImplemented and type(value) is types.FunctionType:
            self._consider(names_used_by(value))
        elif self._context and isinstance(value, tuple):
            self._consider(zip(getattr(value, "_fields", ()), value, strict=False))
        if (devices := self._context and self._context.devices) and reduced is not NotImplemented:
            if isinstance(value, types.FunctionType):
                devices.rewrite(value, reduced[2][1]["__globals__"])
            elif isinstance(value, type):
                devices.check_class(value)
        return reduced

    def _consider(self, named: Iterable[tuple[object, object]]) -> None:
        if self._context and self._context.scan.consider(named):
            self._list_secrets()

    def _list_secrets(self) -> None:
        found = self._context.scan.candidates if self._context else {}
        self._secrets = sorted({**found, **self._captured}.items(), key=lambda pair: -len(pair[1]))


class _RedactingPickler(_Pickler):
    """Writes a secret's name in place of its value, also inside a longer text."""

    def persistent_id(self, value: Any) -> object:
        kind = type(value)
        if kind is not str and kind is not bytes:
            # Globals, keyword arguments and an object's attributes all pass as a dictionary.
            if kind is dict:
                self._consider(value.items())
            elif kind is list and len(value) >= _MANY and self._context:
                return self._as_numbers(value)
            return None
        for name, secret in self._secrets:
            if (needle := secret if kind is str else os.fsencode(secret)) in value:
                self.redacted[name] = secret
                # The name is sent as numbers, or a secret within it would be redacted for ever.
                return list(name.encode()), _fingerprint(secret), value.split(needle)
        if kind is str and self._context and self._context.scan.search(value):
            self._list_secrets()
            return self.persistent_id(value)
        return None

    def _as_numbers(self, items: list[object]) -> "_Numbers | None":
        """Looking at each token of a dataset would take ten times as long as sending it."""
        if id(items) not in self._numbers and set(map(type, items)) <= {int, float, bool}:
            self._numbers[id(items)] = _Numbers(items)
        return self._numbers.get(id(items))


@dataclass(frozen=True)
class _Numbers:
    items: list[object]

    def __reduce__(self) -> tuple[Any, ...]:
        return pickle.loads, (pickle.dumps(self.items, pickle.HIGHEST_PROTOCOL),)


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
        found = super().find_class(migration.current_module(module), name)
        if found is cloudpickle.cloudpickle.subimport:
            return migration.import_module
        return self._locate if found is _staged_path else found

    def persistent_load(self, reference: Any) -> Any:
        if isinstance(reference, list):  # Numbers, which came in one piece.
            return reference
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


def _staged_path(location: str) -> Path:
    return Path(location)


def _fingerprint(secret: str) -> int:
    """Enough bits to notice a changed value, and too few to confirm a guess."""
    return int.from_bytes(hashlib.sha256(os.fsencode(secret)).digest()[:2])


def _is_open_file(value: object) -> bool:
    is_exempt = value is sys.stdout or value is sys.stderr or type(value) in (StringIO, BytesIO)
    return isinstance(value, IOBase) and not is_exempt


def _off_device(value: Any) -> Any:
    """Reduce an array to one in host memory. A library that is not loaded made no arrays."""
    torch, jax = sys.modules.get("torch"), sys.modules.get("jax")
    if torch and isinstance(value, torch.Tensor) and value.device.type not in ("cpu", "meta"):
        moved = value.detach().cpu().requires_grad_(value.requires_grad)
        if isinstance(value, torch.nn.Parameter):
            moved = torch.nn.Parameter(moved, value.requires_grad)
        return moved.__reduce_ex__(pickle.HIGHEST_PROTOCOL)
    # A random key has no NumPy form; JAX's own pickling puts it on whatever device there is.
    is_array = jax and isinstance(value, jax.Array)
    if jax and is_array and not jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key):
        return jax.device_get(value).copy().__reduce_ex__(pickle.HIGHEST_PROTOCOL)
    return None
