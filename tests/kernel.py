"""A real Jupyter kernel, driven as a notebook's front end drives it."""

import contextlib
import textwrap
from dataclasses import dataclass, field

from jupyter_client.manager import KernelManager


@dataclass
class Cell:
    id: str
    stdout: str = ""
    stderr: str = ""
    # Each drawing of each display, and the cell's value, by MIME type.
    drawings: list = field(default_factory=list)
    displays: int = 0
    value: dict = field(default_factory=dict)
    error: str = ""
    traceback: str = ""
    is_over: bool = False

    def take(self, kind, content):
        if kind == "stream":
            setattr(self, content["name"], getattr(self, content["name"]) + content["text"])
        elif kind in ("display_data", "update_display_data"):
            self.drawings.append(content["data"])
            self.displays += kind == "display_data"
        elif kind == "execute_result":
            self.value = content["data"]
        elif kind == "error":
            self.error, self.traceback = content["ename"], "\n".join(content["traceback"])
        self.is_over = kind == "status" and content["execution_state"] == "idle"


class Kernel:
    def __init__(self, manager, client):
        self._manager, self._client = manager, client

    def run(self, code):
        cell = self.finish(self.start(code))
        assert not cell.error, cell.traceback
        return cell

    def text(self, code):
        return self.run(code).value["text/plain"]

    def start(self, code):
        return Cell(self._client.execute(textwrap.dedent(code), stop_on_error=False))

    def finish(self, cell):
        return self.follow(cell, lambda: cell.is_over)

    def follow(self, cell, until):
        while not until():
            assert not cell.is_over, cell.traceback
            message = self._client.get_iopub_msg(timeout=180)
            if message["parent_header"].get("msg_id") == cell.id:
                cell.take(message["msg_type"], message["content"])
        return cell

    def interrupt(self):
        self._manager.interrupt_kernel()

    def restart(self):
        self._manager.restart_kernel()
        self._client.wait_for_ready(timeout=60)


@contextlib.contextmanager
def started():
    manager = KernelManager()
    manager.start_kernel()
    client = manager.client()
    try:
        client.start_channels()
        client.wait_for_ready(timeout=60)
        yield Kernel(manager, client)
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)
