"""GRPO on four TPU chips: arithmetic word problems, rewarded for the right number in a set form.

The problems are made here from one model-written pattern. --data takes others, such as GSM8K's.
"""

import argparse
import random
import re

from remotetune import run_tuning

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", default="Qwen/Qwen2.5-0.5B-Instruct")
parser.add_argument("--data", help="with columns question and answer")
parser.add_argument("--steps", type=int, default=100)
parser.add_argument("--tokens", type=int, default=192, help="of a completion")
arguments = parser.parse_args()


def problem(draw: random.Random) -> dict[str, object]:
    crates, each, sold = draw.randint(3, 19), draw.randint(12, 48), draw.randint(5, 35)
    goods = draw.choice(["pears", "candles", "tiles", "notebooks"])
    question = f"A stall has {crates} crates of {each} {goods}, and sells {sold} {goods}."
    return {"question": f"{question} How many are left?", "answer": crates * each - sold}


def ends_with_answer(completions: list[str], **columns: object) -> list[float]:
    return [float(bool(re.search(r"Answer: \d+\.?\s*$", text))) for text in completions]


result = run_tuning(
    accelerator="tpu-v5litepod",
    task="grpo",
    model=arguments.model,
    data={
        "path": arguments.data or [problem(random.Random(seed)) for seed in range(1000)],
        "system": "Work it out in a few lines, and end with 'Answer: ' and the number.",
    },
    # The built-in one compares a completion's last number with that of the row's answer.
    rewards=["last_number", ends_with_answer],
    grpo={"max_completion_length": arguments.tokens, "reward_weights": [1, 0.2]},
    metrics=["last_number"],
    train={"steps": arguments.steps, "batch_size": 8},
    sample_tokens=arguments.tokens,
)

metrics = result.metrics
print(f"Eval reward: {metrics['eval_reward_before']:.3f} -> {metrics['eval_reward']:.3f}")
print(f"Right: {metrics['eval_last_number_before']:.0%} -> {metrics['eval_last_number']:.0%}")
print(f"Adapter: {result.best}\nReport: {result.report}")
