"""LoRA on chat rows, in bfloat16, sharded over a preemptible TPU slice.

After a preemption the job resumes by itself. After Ctrl-C, run this again with the same output.
"""

import argparse

from remotetune import run_tuning

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("data", help='rows such as {"messages": [{"role": ..., "content": ...}, ...]}')
parser.add_argument("--model", default="Qwen/Qwen3-0.6B")
parser.add_argument("--output", default="outputs/sharded-lora")
parser.add_argument("--steps", type=int, default=200)
arguments = parser.parse_args()

result = run_tuning(
    accelerator="tpu-v5e-8",
    spot=True,
    retries=5,
    capture_env_vars=["HF_*"],
    mesh={"dp": 2, "fsdp": 2, "tp": 2},
    model={"name": arguments.model, "dtype": "bfloat16"},
    data=arguments.data,
    lora={"rank": 32},
    train={
        "steps": arguments.steps,
        "batch_size": 16,
        "warmup": 0.1,
        "schedule": "cosine",
        # On matrices alone. Norms and biases never decay.
        "weight_decay": 0.01,
        "save_every": max(1, arguments.steps // 10),
    },
    samples=[],
    output=arguments.output,
)

first, last = result.history[0], result.history[-1]
print(f"Loss: {first['loss']:.3f} -> {last['loss']:.3f}")
print(f"Adapter: {result.adapter}")
