"""Sends the function's exception to the caller as itself, with its traceback."""

import ast
import contextlib
import io
import sys
import traceback
from collections.abc import Iterator, Mapping
from pathlib import Path
from types import FrameType, TracebackType

from remotetune.errors import SerializationError
from remotetune.execution.serialization import pickling

_MAX_FRAMES = 100
# tblib drops the line at which a function starts, and IPython counts from it.
_FIRST_LINE = "__first_line__"


def pickled(
    error: BaseException, *, secrets: Mapping[str, str], work: Path, project: str | None
) -> bytes:
    """The exception and its causes. Empty if they cannot be pickled at all."""
    from tblib import Traceback, pickling_support

    for link in _chain(error, set()):
        # Pickling takes a few levels of recursion for each frame.
        trace = link.__traceback__
        for _ in range(len(list(traceback.walk_tb(trace))) - _MAX_FRAMES):
            trace = trace and trace.tb_next
        if trace and project:
            # Point frames at the user's own files, since the job's copy of them is removed.
            frames = frame = Traceback(trace, get_locals=_first_line)
            while frame:
                code = frame.tb_frame.f_code
                code.co_filename = code.co_filename.replace(str(work), project, 1)
                frame = frame.tb_next
            trace = frames.as_traceback()
        link.with_traceback(trace)
        # An unpicklable attribute, such as a response's socket, should not cost the class.
        object.__setattr__(link, "args", tuple(map(_picklable, link.args)))
        vars(link).update({name: _picklable(value) for name, value in vars(link).items()})
    # tblib also rebuilds classes whose constructors do not take their own `args`.
    pickling_support.install(error, get_locals=_first_line)
    file = io.BytesIO()
    with contextlib.suppress(SerializationError):
        pickling.dump(error, file, roots={"The exception": error}, secrets=secrets)
        return file.getvalue()
    return b""


def add_note(error: BaseException, note: str) -> None:
    with contextlib.suppress(AttributeError):  # A frozen dataclass takes none.
        error.add_note(note)


def without_columns(error: Exception) -> Exception:
    """tblib's frames keep their lines but not their columns, and would underline at random."""
    for link in _chain(error, set()):
        rebuilt = None
        for frame, line in reversed(list(traceback.walk_tb(link.__traceback__))):
            plain = _frame_at(frame, line)
            rebuilt = TracebackType(rebuilt, plain, max(0, plain.f_lasti), line)
        link.with_traceback(rebuilt)
    return error


def _frame_at(like: FrameType, line: int) -> FrameType:
    """It needs a real instruction: from one of -1, IPython searches backwards without end."""
    first, name = min(_first_line(like)[_FIRST_LINE], line), like.f_code.co_name
    tree, within = ast.parse("here()", mode="eval"), line - first + 1
    for node in ast.walk(tree):
        vars(node).update(lineno=within, end_lineno=within, col_offset=-1, end_col_offset=-1)
    code = compile(tree, like.f_code.co_filename, "eval")
    code = code.replace(co_name=name, co_qualname=name, co_firstlineno=max(0, first))
    frame: FrameType = eval(code, {**like.f_globals, "here": sys._getframe})
    return frame


def _first_line(frame: FrameType) -> dict[str, int]:
    """It is stored as the frame's only local variable."""
    return {_FIRST_LINE: frame.f_locals.get(_FIRST_LINE, frame.f_code.co_firstlineno)}


def _chain(error: BaseException | None, seen: set[int]) -> Iterator[BaseException]:
    if error is not None and id(error) not in seen:
        seen.add(id(error))
        yield error
        members = error.exceptions if isinstance(error, BaseExceptionGroup) else ()
        for link in (error.__cause__, error.__context__, *members):
            yield from _chain(link, seen)


def _picklable(value: object) -> object:
    try:
        pickling.dump(value, io.BytesIO(), roots={}, secrets={})
    except SerializationError:
        return repr(value)
    return value
