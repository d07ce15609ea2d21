"""The settings that a library keeps for its whole process, and that change what code does."""

import contextlib
import functools
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

# By library, and then by setting.
Values = dict[str, dict[str, Any]]

_NOT_SENT = object()


@dataclass(frozen=True)
class _Setting:
    # Both take the library's module.
    read: Callable[[Any], Any]
    write: Callable[[Any, Any], object]
    # A caller's default is not sent, so that the job's environment variables can still decide.
    default: object


def _methods(getter: str, setter: str, default: object) -> _Setting:
    return _Setting(
        lambda module: _part(module, getter)(),
        lambda module, value: _part(module, setter)(value),
        default,
    )


def _attribute(name: str, default: object) -> _Setting:
    owner, _, last = name.rpartition(".")
    return _Setting(
        lambda module: _part(module, name),
        lambda module, value: setattr(_part(module, owner), last, value),
        default,
    )


def _of_jax(name: str, default: object) -> _Setting:
    return _Setting(
        lambda jax: _plain(getattr(jax.config, name)),
        lambda jax, value: jax.config.update(name, value),
        default,
    )


def _of_decimal(name: str, default: object) -> _Setting:
    return _Setting(
        lambda decimal: getattr(decimal.getcontext(), name),
        lambda decimal, value: setattr(decimal.getcontext(), name, value),
        default,
    )


def _part(module: Any, name: str) -> Any:
    return functools.reduce(getattr, name.split("."), module) if name else module


def _plain(value: Any) -> Any:
    """A member of an enum would import its library when it is unpickled."""
    return getattr(value, "value", value)


def _nest(asyncio: Any, wanted: bool) -> None:
    """nest_asyncio cannot be undone. Without it on the host, only a nested loop is refused."""
    for name in ("nest_asyncio", "nest_asyncio2") * wanted:
        with contextlib.suppress(ImportError):
            __import__(name).apply()
            return


def _keras_policy(keras: Any) -> str | None:
    """Asking Keras would fix its value, and `set_floatx` would then do nothing."""
    policy = sys.modules[_KERAS_STATE].get_global_attribute("dtype_policy")
    return str(policy.name) if policy else None


def _set_keras_policy(keras: Any, name: str | None) -> None:
    if name:
        keras.config.set_dtype_policy(name)
    else:
        sys.modules[_KERAS_STATE].set_global_attribute("dtype_policy", None)


_KERAS_STATE = "keras.src.backend.common.global_state"
_PRINTING = ("precision", "threshold", "edgeitems", "linewidth", "suppress", "sign", "floatmode")
_DECIMAL = {"prec": 28, "rounding": "ROUND_HALF_EVEN"}
_JAX = {
    "jax_enable_x64": False,
    "jax_default_matmul_precision": None,
    "jax_default_prng_impl": "threefry2x32",
    "jax_threefry_partitionable": True,
    "jax_numpy_rank_promotion": "allow",
    "jax_numpy_dtype_promotion": "standard",
    "jax_debug_nans": False,
    "jax_debug_infs": False,
    "jax_disable_jit": False,
}
_SETTINGS: dict[str, dict[str, _Setting]] = {
    "sys": {
        "recursion": _methods("getrecursionlimit", "setrecursionlimit", 1000),
        "digits": _methods("get_int_max_str_digits", "set_int_max_str_digits", 4300),
        "excepthook": _attribute("excepthook", _NOT_SENT),
    },
    "gc": {
        "enabled": _Setting(
            lambda gc: gc.isenabled(), lambda gc, on: gc.enable() if on else gc.disable(), _NOT_SENT
        )
    },
    "csv": {"field": _methods("field_size_limit", "field_size_limit", 131072)},
    "socket": {"timeout": _methods("getdefaulttimeout", "setdefaulttimeout", None)},
    "decimal": {name: _of_decimal(name, default) for name, default in _DECIMAL.items()},
    "multiprocessing": {
        "start": _Setting(
            lambda module: module.get_start_method(allow_none=True),
            lambda module, method: module.set_start_method(method, force=True),
            _NOT_SENT,
        )
    },
    "asyncio": {"nested": _Setting(lambda aio: hasattr(aio, "_nest_patched"), _nest, False)},
    "numpy": {
        "errors": _Setting(lambda np: np.geterr(), lambda np, to: np.seterr(**to), None),
        "printing": _Setting(
            lambda np: {key: np.get_printoptions()[key] for key in _PRINTING},
            lambda np, to: np.set_printoptions(**to),
            None,
        ),
    },
    "torch": {
        "dtype": _Setting(
            lambda torch: str(torch.get_default_dtype()).removeprefix("torch."),
            lambda torch, name: torch.set_default_dtype(getattr(torch, name)),
            "float32",
        ),
        "gradients": _methods("is_grad_enabled", "set_grad_enabled", True),
        "anomalies": _methods("is_anomaly_enabled", "set_anomaly_enabled", False),
        "products": _methods(
            "get_float32_matmul_precision", "set_float32_matmul_precision", "highest"
        ),
        "deterministic": _Setting(
            lambda torch: (
                torch.are_deterministic_algorithms_enabled(),
                torch.is_deterministic_algorithms_warn_only_enabled(),
            ),
            lambda torch, to: torch.use_deterministic_algorithms(to[0], warn_only=to[1]),
            (False, False),
        ),
        "cudnn.benchmark": _attribute("backends.cudnn.benchmark", False),
        "cudnn.deterministic": _attribute("backends.cudnn.deterministic", False),
        "cudnn.allow_tf32": _attribute("backends.cudnn.allow_tf32", True),
        "threads": _methods("get_num_threads", "set_num_threads", _NOT_SENT),
        "device": _Setting(
            lambda torch: torch.get_default_device().type,
            lambda torch, name: torch.set_default_device(None if name == "cpu" else name),
            "cpu",
        ),
    },
    "jax": {name: _of_jax(name, default) for name, default in _JAX.items()},
    "keras": {
        "floatx": _methods("config.floatx", "config.set_floatx", "float32"),
        "policy": _Setting(_keras_policy, _set_keras_policy, None),
    },
}
LIBRARIES = tuple(_SETTINGS)


def read(library: str) -> dict[str, Any]:
    """Without those that this version of the library does not have."""
    values = {}
    for name, setting in _SETTINGS[library].items():
        with contextlib.suppress(AttributeError, KeyError, RuntimeError):
            values[name] = setting.read(sys.modules[library])
    return values


def changed() -> Values:
    """Those that are sent with a call, and that this process has set."""
    values: Values = {}
    for library in filter(sys.modules.get, LIBRARIES):
        for name, value in read(library).items():
            default = _SETTINGS[library][name].default
            if default is not _NOT_SENT and value != default:
                values.setdefault(library, {})[name] = value
    return values


def write(library: str, values: Mapping[str, Any]) -> None:
    now = read(library)
    for name in now.keys() & values.keys():
        if values[name] != now[name]:
            _SETTINGS[library][name].write(sys.modules[library], values[name])
