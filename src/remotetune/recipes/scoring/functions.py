"""Finds the functions that the settings name, and calls them."""

import contextlib
import functools
import hashlib
import inspect
import json
import os
import pkgutil
import runpy
import sys
import threading
import traceback
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from remotetune.errors import ConfigError, suggestion
from remotetune.recipes.config.functions import Function, as_text, name_of, unwrapped
from remotetune.recipes.config.tuning_config import TuningConfig
from remotetune.recipes.messages.error_text import in_one_line
from remotetune.recipes.scoring.built_in import BUILT_IN

if TYPE_CHECKING:
    import asyncio

_SCORING = ("metrics", "rewards")


@dataclass(frozen=True)
class NamedFunction:
    name: str
    function: Function
    # Taken where the function was given, since a host may not have its source.
    digest: str

    @property
    def is_built_in(self) -> bool:
        return any(self.function is one for one in BUILT_IN.values())

    @property
    def compares_answers(self) -> bool:
        """Whether it is a built-in that needs the rows' own."""
        return self.is_built_in and bool(self.taken({"references": ()}))

    def taken(self, arguments: Mapping[str, Any]) -> Mapping[str, Any]:
        """Those of the arguments that it has a parameter for."""
        parameters = inspect.signature(self.function).parameters
        takes_all = any(one.kind is one.VAR_KEYWORD for one in parameters.values())
        return {key: value for key, value in arguments.items() if takes_all or key in parameters}


@dataclass(frozen=True)
class UserCode:
    """It travels beside the settings, which stay JSON."""

    metrics: tuple[NamedFunction, ...] = ()
    callbacks: tuple[NamedFunction, ...] = ()
    rewards: tuple[NamedFunction, ...] = ()
    tools: tuple[NamedFunction, ...] = ()
    # Whether the metrics and rewards have been tried on some rows.
    is_tried: bool = False

    @classmethod
    def of(cls, config: TuningConfig) -> Self:
        run_file = functools.cache(_run_file)

        def named(setting: str) -> tuple[NamedFunction, ...]:
            given, known = getattr(config, setting), BUILT_IN if setting in _SCORING else {}
            return _named(given, (_found(one, setting, known, run_file) for one in given))

        made = cls(named("metrics"), named("callbacks"), named("rewards"), named("tools"))
        for callback in made.callbacks:
            _check_takes_one(callback)
        return made

    @property
    def own(self) -> list[Function]:
        """Those that are the user's."""
        every = *self.rewards, *self.tools, *self.metrics, *self.callbacks
        return [one.function for one in every if not one.is_built_in]

    @property
    def reads_records(self) -> bool:
        return not all(metric.is_built_in for metric in (*self.rewards, *self.metrics))


def call_all(calls: Sequence[Callable[[], Any]]) -> list[Any]:
    """Each one's result or exception. Those that are `async` run together."""
    results: list[Any] = []
    waiting = {}
    for number, call in enumerate(calls):
        results.append(result := _result_of(call))
        if inspect.isawaitable(result):
            waiting[number] = _started(result)
    for number, wait in waiting.items():
        results[number] = _result_of(wait)
    return results


def described(error: BaseException) -> str:
    """With the line of the user's code that it came through last."""
    frames = traceback.extract_tb(error.__traceback__)
    own = [x for x in frames if x.filename != __file__ and "/lib/python" not in x.filename]
    where = f" ({Path(own[-1].filename).name}, line {own[-1].lineno})" if own else ""
    return f"{type(error).__name__}: {in_one_line(error)}{where}"


def _result_of(call: Callable[[], Any]) -> Any:
    try:
        return call()
    except Exception as error:  # The user's code raises what it likes.
        return error
    except SystemExit as error:
        return RuntimeError(f"it called exit({error.code!r})")


def _started(work: Awaitable[Any]) -> Callable[[], Any]:
    import asyncio

    async def awaited() -> Any:
        try:
            return await work
        except SystemExit as error:  # It would end the loop's thread, and nobody would hear.
            return _result_of(functools.partial(sys.exit, error.code))

    return asyncio.run_coroutine_threadsafe(awaited(), _event_loop(os.getpid())).result


@functools.cache
def _event_loop(_process: int) -> "asyncio.AbstractEventLoop":
    """In a thread, since a notebook's own is busy. It lasts, since clients are bound to one."""
    import asyncio

    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, daemon=True).start()
    return loop


def _named(given: Sequence[Function | str], found: Iterable[Function]) -> tuple[NamedFunction, ...]:
    named: dict[str, NamedFunction] = {}
    for one, function in zip(given, found, strict=True):
        names = (f"{name_of(one)}_{n}" for n in range(2, len(given) + 2))
        name = next(name for name in (name_of(one), *names) if name not in named)
        named[name] = NamedFunction(name, function, _digest(function))
    return tuple(named.values())


def _found(
    given: Function | str,
    setting: str,
    built_in: Mapping[str, Function],
    run_file: Callable[[Path], dict[str, Any]],
) -> Function:
    if not isinstance(given, str):
        return given
    place, _, name = given.rpartition(":")
    if not place and name.lower() in built_in:
        return built_in[name.lower()]
    if not place:
        known = f", or one of {', '.join(built_in)}" * bool(built_in)
        raise ConfigError(
            f"{setting} has {given!r}, which is no function's name.{suggestion(name, built_in)}\n"
            f"  Write path/to/file.py:name or package.module:name{known}."
        )
    try:
        if "<" in given:
            raise LookupError("it was given as an object, and has no name to be found by")
        if place.endswith(".py"):
            found = run_file(Path(os.path.expanduser(place)).resolve()).get(name)
        else:
            _add_to_path(Path.cwd())
            found = pkgutil.resolve_name(given)
        if not callable(found):
            raise LookupError(f"{place} has no function {name!r}")
    except Exception as error:  # Importing runs the user's code.
        cause = error.args[0] if type(error) is LookupError else described(error)
        raise ConfigError(
            f"Cannot load {given} for {setting}: {cause}\n"
            f"  Fix it there, or pass the function itself in {setting}=[...]."
        ) from error
    function: Function = found
    return function


def _run_file(path: Path) -> dict[str, Any]:
    """As no module that can be imported, so that its functions are sent whole."""
    _add_to_path(path.parent)
    return runpy.run_path(str(path), run_name=f"<{path.stem}>")


def _add_to_path(folder: Path) -> None:
    """It stays there, for the imports that the function makes later and for its job."""
    if str(folder) not in sys.path:
        sys.path.append(str(folder))


def _digest(function: Function) -> str:
    inner = inspect.unwrap(unwrapped(function))
    code = getattr(inner, "__code__", None) or getattr(type(inner).__call__, "__code__", None)
    source = as_text(function)
    if code and function not in BUILT_IN.values():
        try:
            source = inspect.getsource(code)
        except OSError:  # Typed at a prompt.
            source = code.co_code.hex()
    if isinstance(function, functools.partial):  # An object's own text may hold its address.
        bound = function.args, function.keywords
        source += json.dumps(bound, skipkeys=True, default=lambda one: type(one).__name__)
    return hashlib.sha256(source.encode()).hexdigest()[:16]


def _check_takes_one(callback: NamedFunction) -> None:
    try:
        with contextlib.suppress(ValueError):  # Some built-in functions have no signature.
            inspect.signature(callback.function).bind({})
    except TypeError as error:
        raise ConfigError(
            f"The callback {callback.name} cannot be called with a step's metrics: {error}.\n"
            f"  Give it one parameter: def {callback.name}(metrics)"
        ) from None
