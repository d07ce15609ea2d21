"""A process's logging set-up, as plain values that another process can take on.

A library's loggers get their handlers from the library, so only their levels are sent.
"""

import logging
import os
import sys
from collections.abc import Iterator
from dataclasses import dataclass


@dataclass(frozen=True)
class Output:
    """A handler. One that cannot be made again writes to the job's log instead."""

    # "stdout", "stderr", or a file within the working folder.
    place: str
    level: int
    # The arguments of `logging.Formatter`.
    formatter: tuple[str | None, str | None, str]


@dataclass(frozen=True)
class Logger:
    level: int
    # The installed package that it is named for. That may need to make the logger itself.
    library: str
    propagate: bool = True
    disabled: bool = False
    outputs: tuple[Output, ...] = ()


_STREAMS = ("stdout", "stderr")
_STYLES = {logging.StrFormatStyle: "{", logging.StringTemplateStyle: "$"}


def read() -> dict[str, Logger]:
    """By name, the loggers that are not as a new one is."""
    found = {}
    for name, logger in loggers():
        if library := library_of(name):
            setup = Logger(logger.level, library)
        else:
            setup = Logger(logger.level, "", logger.propagate, logger.disabled, _outputs(logger))
        if setup != Logger(logging.NOTSET, library):
            found[name] = setup
    return found


def write(name: str, setup: Logger) -> None:
    logger = logging.getLogger(name)
    logger.setLevel(setup.level)
    if setup.library:
        return
    logger.propagate, logger.disabled = setup.propagate, setup.disabled
    for output in setup.outputs:
        # A module of the project may have set it up again, or may do so when it is imported.
        if output.place not in map(_place, logger.handlers):
            logger.addHandler(_handler(output, logger))


def _handler(output: Output, logger: logging.Logger) -> logging.Handler:
    handler: logging.Handler
    if output.place in _STREAMS:
        handler = logging.StreamHandler(getattr(sys, output.place))
    else:
        os.makedirs(os.path.dirname(output.place), exist_ok=True)
        handler = logging.FileHandler(output.place, encoding="utf-8", delay=True)
    handler.setLevel(output.level)
    handler.setFormatter(logging.Formatter(*output.formatter, validate=False))  # type: ignore[arg-type]
    handler.addFilter(lambda _: [*map(_place, logger.handlers)].count(output.place) < 2)
    return handler


def reset() -> None:
    """Make the loggers that are no library's as they are in a new process."""
    logging.disable(logging.NOTSET)
    logging.captureWarnings(False)
    for name, logger in loggers():
        if not library_of(name):
            for handler in logger.handlers[:]:
                logger.removeHandler(handler)
                handler.close()
            logger.filters.clear()
            write(name, Logger(logging.NOTSET if name else logging.WARNING, ""))


def loggers() -> Iterator[tuple[str, logging.Logger]]:
    yield "", logging.root
    for name, logger in list(logging.root.manager.loggerDict.items()):
        if isinstance(logger, logging.Logger):
            yield name, logger


def library_of(name: str) -> str:
    top = name.partition(".")[0]
    if top in sys.stdlib_module_names:
        return top
    file = getattr(sys.modules.get(top), "__dict__", {}).get("__file__") or ""
    return top if top != "__main__" and "-packages/" in file else ""


def _outputs(logger: logging.Logger) -> tuple[Output, ...]:
    """The root's file is the caller's own log. Without a terminal, its lines go to the job's."""
    handlers = [each for each in logger.handlers if not isinstance(each, logging.NullHandler)]
    places = {place: each for each in reversed(handlers) if (place := _place(each))}
    if logger is logging.root:
        places = {place: each for place, each in places.items() if place in _STREAMS}
    if handlers and not places:
        places = {"stderr": min(handlers, key=lambda each: each.level)}
    return tuple(Output(place, each.level, _form(each.formatter)) for place, each in places.items())


def _place(handler: logging.Handler) -> str | None:
    if isinstance(handler, logging.FileHandler):
        path = os.path.relpath(handler.baseFilename)
        return None if path.startswith(os.pardir) else os.path.join(os.curdir, path)
    stream = getattr(handler, "stream", "")
    named = (x for x in _STREAMS if stream in (getattr(sys, x), getattr(sys, f"__{x}__")))
    return next(named, None)


def _form(formatter: logging.Formatter | None) -> tuple[str | None, str | None, str]:
    """Another class may add fields that its format then needs."""
    if type(formatter) is not logging.Formatter:
        return logging.BASIC_FORMAT if formatter else None, None, "%"
    return formatter._fmt, formatter.datefmt, _STYLES.get(type(formatter._style), "%")
