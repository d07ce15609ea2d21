"""SFT as a cluster job that takes its settings from the environment.

DATA_URL       a file in a bucket, whose column `text` has the chat template applied already
OUTPUT_URL     a folder in a bucket; run this again, and it resumes from what is there
MODEL          a hub name or a folder
ANSWER_MARKER  what comes just before each answer; ChatML's by default
REGISTER_AS    a name for the merged model in the registry of MLFLOW_TRACKING_URI

Any other setting is a variable too, such as REMOTETUNE_TARGET=slurm://login/gpu,
REMOTETUNE_ACCELERATOR=a100 or REMOTETUNE_TRAIN__EPOCHS=3.
"""

import os
import sys

from remotetune import run_tuning

if sys.argv[1:] or not {"DATA_URL", "OUTPUT_URL"} <= os.environ.keys():
    sys.exit(__doc__)

result = run_tuning(
    model=os.environ.get("MODEL", "HuggingFaceTB/SmolLM2-135M-Instruct"),
    data={
        "path": os.environ["DATA_URL"],
        "answer_marker": os.environ.get("ANSWER_MARKER", "<|im_start|>assistant\n"),
    },
    output=os.environ["OUTPUT_URL"],
    merge=True,
    track=["mlflow"],
    mlflow={"register_as": os.environ.get("REGISTER_AS")},
    # A checkpoint goes to the bucket every ten minutes, and a new attempt starts from it.
    retries=3,
    capture_env_vars=["HF_*", "MLFLOW_*", "AWS_*"],
)

print(f"Trained for {result.metrics['steps']} steps, to a loss of {result.history[-1]['loss']:.3f}")
print(f"Model and tokenizer: {os.environ['OUTPUT_URL'].rstrip('/')}/merged")
print(f"A copy on this machine: {result.output / 'merged'}")
