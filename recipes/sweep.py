"""Your own remote function around a recipe: QLoRA at several learning rates.

python recipes/sweep.py DATA [MODEL]

For another machine, list remotetune[torch] in your project's requirements.
"""

import sys
from pathlib import Path

from remotetune import Data, recipes, remote

model = sys.argv[2] if len(sys.argv) > 2 else "HuggingFaceTB/SmolLM2-135M-Instruct"


@remote(capture_env_vars=["HF_*"], timeout=3600)
def eval_loss(rate: float, data: Path) -> float:
    result = recipes.sft(
        model={"name": model, "quantize": "nf4"},
        data=data,
        train={"steps": 20, "learning_rate": rate},
        samples=[],
    )
    return result.metrics["eval_loss"]


rates = [1e-4, 1e-3]
losses = eval_loss.map(rates, [Data(sys.argv[1])] * len(rates), max_parallel=1)
for rate, loss in zip(rates, losses, strict=True):
    print(f"Learning rate {rate:g}: eval loss {loss:.3f}")
print("`remotetune jobs` lists the runs, and `remotetune download ID` fetches an adapter.")
