"""What DPO and classification reach on public data, and how exact a merge is.

python benchmarks/tasks.py dpo PAIRS
python benchmarks/tasks.py classify TRAIN TEST
python benchmarks/tasks.py merge INSTRUCTIONS
"""

import argparse
import json
import tempfile
from pathlib import Path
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


def merge(instructions: str) -> None:
    import peft
    import torch
    import transformers

    with tempfile.TemporaryDirectory() as output:
        result = run_tuning(train={"steps": 10}, samples=[], merge=True, output=output)
        tokenizer = transformers.AutoTokenizer.from_pretrained(result.output / "merged")
        merged = transformers.AutoModelForCausalLM.from_pretrained(result.output / "merged")
        adapted = peft.AutoPeftModelForCausalLM.from_pretrained(result.adapter, dtype=torch.float32)
        rows = json.loads(Path(instructions).read_bytes())[:8]
        turns = (("user", "instruction"), ("assistant", "output"))
        chats = [[{"role": role, "content": row[key]} for role, key in turns] for row in rows]

        @torch.no_grad()
        def logits(model: Any) -> Any:
            inputs = (tokenizer.apply_chat_template(chat, return_tensors="pt") for chat in chats)
            return torch.cat([model(**one).logits[0] for one in inputs])

        expected = logits(adapted)
        print(f"The adapter's largest logit: {expected.abs().max():.0f}")
        for name, model in (("our merge", merged), ("PEFT's merge", adapted.merge_and_unload())):
            print(f"Largest gap to {name}: {(logits(model) - expected).abs().max():.2e}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    tasks: dict[str, Any] = {"dpo": dpo, "classify": classify, "merge": merge}
    parser.add_argument("task", choices=tasks)
    parser.add_argument("files", nargs="+")
    arguments = parser.parse_args()
    tasks[arguments.task](*arguments.files)
