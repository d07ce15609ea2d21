"""The file that marks an output folder as waiting for a job, until all of its output is there.

It has the job's `id`. `replaces` names what the job writes anew, and `keeps` protects every file.
"""

import contextlib
import json
from pathlib import Path
from typing import Any

NAME = ".job.json"


def read(folder: Path) -> dict[str, Any]:
    """Empty if the file is missing or damaged."""
    with contextlib.suppress(OSError, ValueError, TypeError):
        return dict(json.loads((folder / NAME).read_bytes()))
    return {}
