"""A loop of your own: REINFORCE with a leave-one-out baseline, for shorter answers.

For another machine, list remotetune[torch] or remotetune[jax] in your project's requirements.
"""

import argparse
import statistics
from typing import Any

from remotetune import context, recipes, remote

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
parser.add_argument("--steps", type=int, default=12)
arguments = parser.parse_args()

PROMPTS = ["What colour is grass?", "How many legs has a cat?"]
GROUP = 8


def reinforce(xp: Any, logprobs: Any, advantage: Any) -> Any:
    return -advantage * logprobs


@remote
def train(model: str, steps: int) -> list[float]:
    trainer, lengths = recipes.Trainer(model=model, lora={"rank": 8}), []
    for _ in range(steps):
        rows = trainer.sample(PROMPTS, n=GROUP, temperature=1, max_new_tokens=24, returns="tokens")
        rewards = [-len(row["text"]) / 100 for row in rows]
        advantages = []
        for start in range(0, len(rows), GROUP):
            group = rewards[start : start + GROUP]
            advantages += [own - (sum(group) - own) / (GROUP - 1) for own in group]
        trainer.forward_backward(rows, loss=reinforce, inputs={"advantage": advantages})
        line = trainer.optim_step(learning_rate=1e-3)
        lengths.append(statistics.fmean(len(row["text"]) for row in rows))
        print(f"step {line['step']}: {lengths[-1]:.0f} characters")
    trainer.save(context().output_dir / "adapter")
    return lengths


job = train.submit(arguments.model, arguments.steps)
for line in job.logs(follow=True):
    print(line)
first, *_, last = job.result()
print(f"Characters in an answer: {first:.0f} -> {last:.0f}")
print(f"Adapter: {job.download() / 'adapter'}")
