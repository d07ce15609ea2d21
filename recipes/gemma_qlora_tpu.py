"""QLoRA of Gemma 3 on four TPU chips: English to French.

Gemma is gated, so accept its terms and set HF_TOKEN. With WANDB_API_KEY, wandb tracks the run.
"""

import argparse
from pathlib import Path

from remotetune import run_tuning

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", default="google/gemma-3-1b-it")
parser.add_argument(
    "--data", default=Path(__file__).parent / "data/en-fr.csv", help="with columns en and fr"
)
parser.add_argument("--steps", type=int, default=30)
arguments = parser.parse_args()

result = run_tuning(
    accelerator="tpu-v5litepod",
    capture_env_vars=["HF_*", "WANDB_*"],
    # Only the sizes are named here. The mesh is built on the host, from the chips there.
    mesh={"fsdp": 2, "tp": 2},
    model={"name": arguments.model, "quantize": "nf4"},
    data={
        "path": arguments.data,
        "columns": {"prompt": "en", "completion": "fr"},
        "system": "Translate into French.",
    },
    train={"steps": arguments.steps},
    samples=["Where is the airport?", "I am looking for my keys."],
    sample_tokens=24,
    track=["wandb"],
)

for sample in result.samples:
    print(f"{sample.prompt}\n  before: {sample.before!r}\n  after:  {sample.after!r}")
metrics = result.metrics
before, after, peak = (
    metrics[key] / 2**20
    for key in ("memory_before_bytes", "memory_after_bytes", "peak_memory_bytes")
)
# On a CPU, the peak is the whole process's.
print(f"Memory per chip: {before:.1f} MiB before, {after:.1f} after, {peak:.1f} at the peak")
print(f"Eval loss: {metrics['eval_loss_before']:.3f} -> {metrics['eval_loss']:.3f}")
print(f"Adapter: {result.adapter}")
