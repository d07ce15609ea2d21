"""Chooses the display that suits this process."""

import contextlib
import os
import sys

from remotetune.display.base import Display, JobLogDisplay
from remotetune.display.status import writes_to_job_log


def new_display() -> Display:
    if writes_to_job_log():
        return JobLogDisplay()
    if _is_notebook():
        from remotetune.display.notebook import NotebookDisplay

        return NotebookDisplay()
    if _is_terminal():
        from remotetune.display.terminal import TerminalDisplay

        return TerminalDisplay()
    return Display()


def _is_notebook() -> bool:
    """Jupyter, Colab and VS Code all give IPython a kernel, whose streams replace ours."""
    shell = getattr(sys.modules.get("IPython"), "get_ipython", lambda: None)()
    return hasattr(shell, "kernel") and hasattr(sys.stderr, "pub_thread")


def _is_terminal() -> bool:
    with contextlib.suppress(AttributeError, ValueError):
        return sys.stderr.isatty() and os.environ.get("TERM") != "dumb"
    return False
