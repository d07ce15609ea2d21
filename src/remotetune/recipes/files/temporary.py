"""Temporary folders that last as long as whatever reads from them."""

import shutil
import tempfile
import weakref
from pathlib import Path


class TempFolders:
    """Its folders go when nothing refers to it any more, or else when the process ends.

    A warm worker or a notebook's kernel outlives many calls, and a tokenizer or weights are read
    long after their folder was found. A copy in another process removes nothing of this one's.
    """

    def folder(self) -> Path:
        folder = tempfile.mkdtemp(prefix="remotetune-")
        weakref.finalize(self, shutil.rmtree, folder, ignore_errors=True)
        return Path(folder)
