"""What DPO and classification reach on public data.

python benchmarks/tasks.py dpo PAIRS
python benchmarks/tasks.py classify TRAIN TEST
"""

import argparse
import tempfile
from typing import Any

from remotetune import run_tuning


def tune(**settings: Any) -> tuple[dict[str, Any], list[dict[str, Any]]]:
    with tempfile.TemporaryDirectory() as output:
        result = run_tuning(**settings, output=output, samples=[])
    return result.metrics, result.history


def dpo(pairs: str) -> None:
    print("| Engine | Eval loss | Accuracy | Reward margin | Largest step-loss gap to torch |")
    print("|---|---|---|---|---|")
    curves = {}
    for engine in ("torch", "jax"):
        metrics, history = tune(task="dpo", data=pairs, train={"steps": 30}, engine=engine)
        curves[engine] = [line["loss"] for line in history]
        gap = max(abs(a - b) for a, b in zip(curves["torch"], curves[engine], strict=True))
        scores = (metrics[f"eval_{name}"] for name in ("loss", "accuracy", "reward_margin"))
        cells = [engine, *(f"{score:.3f}" for score in scores), f"{gap:.0e}" if gap else ""]
        print("|", " | ".join(cells), "|", flush=True)


def classify(train: str, test: str) -> None:
    metrics, history = tune(
        task="classify",
        model="distilbert/distilbert-base-uncased",
        data={"path": train, "eval": test},
        train={"epochs": 2, "batch_size": 32},
    )
    print(f"Accuracy {metrics['eval_accuracy']:.1%} after {history[-1]['elapsed']:.0f} s")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("task", choices=["dpo", "classify"])
    parser.add_argument("files", nargs="+")
    arguments = parser.parse_args()
    {"dpo": dpo, "classify": classify}[arguments.task](*arguments.files)
