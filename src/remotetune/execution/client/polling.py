"""How long to pause between two looks at a job."""

import time


def pause(since: float, longest: float) -> float:
    """Short at first, so that a short job is not kept waiting, and then the target's own."""
    waited = time.monotonic() - since
    return min(max(waited / 25, longest / 20), longest)
