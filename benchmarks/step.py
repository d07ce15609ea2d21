"""Where one step of the torch engine spends its time, from the trace of `train.profile_steps`.

python benchmarks/step.py FOLDER [WORK]
"""

import argparse
import collections
import gzip
import json
import tempfile
from pathlib import Path
from typing import Any

import workloads
from tables import print_table

from remotetune import recipes
from remotetune.recipes.config.sections import DEFAULT_MODEL

# An operation counts for the innermost of these that it lies in.
PARTS = {
    "mkldnn::_linear_pointwise": "Products in oneDNN: frozen matrices, adapters and the head",
    **dict.fromkeys(("_Projection", "_Mlp"), "Gates, and sums around the products"),
    "_Rotation": "Rotation",
    "_InBlocks": "Attention",
    "_Norm": "Norms",
    "aten::log_softmax": "The head's softmax",
    "Optimizer.step": "The optimizer",
}


def shares(events: list[dict[str, Any]]) -> dict[str, float]:
    """Milliseconds by part."""
    timed = [event for event in events if event.get("cat") in ("cpu_op", "user_annotation")]
    spent: dict[str, float] = collections.defaultdict(float)
    rest = "Residual sums, Python and the rest"
    spent[rest] = max(x["ts"] + x["dur"] for x in timed) - min(x["ts"] for x in timed)
    within = [(float("inf"), rest)]
    for event in sorted(timed, key=lambda event: event["ts"]):
        if part := next((v for k, v in PARTS.items() if event["name"].startswith(k)), None):
            while within[-1][0] <= event["ts"]:
                within.pop()
            spent[part] += event["dur"]
            spent[within[-1][1]] -= event["dur"]
            within.append((event["ts"] + event["dur"], part))
    return {part: spent[part] / 1000 for part in sorted(spent, key=spent.__getitem__)[::-1]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("work", nargs="?", choices=workloads.WORKLOADS, default="instructions")
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        work = workloads.prepare(given.work, given.folder, Path(scratch), DEFAULT_MODEL, 4, 8)
        result = getattr(recipes, work.task)(
            model=work.model,
            data={"path": work.data, "eval": 0, "shuffle": False},
            train={"profile_steps": [work.steps]},
            engine="torch",
            device="cpu",
            samples=[],
            output=Path(scratch, "run"),
        )
        [trace] = result.output.rglob("trace.json.gz")
        spent = shares(json.loads(gzip.decompress(trace.read_bytes()))["traceEvents"])
    rows = [[part, f"{ms:.0f}", f"{ms / sum(spent.values()):.0%}"] for part, ms in spent.items()]
    print_table(f"One step on {given.work}", ("Part", "Milliseconds", "Share"), rows)


if __name__ == "__main__":
    main()
