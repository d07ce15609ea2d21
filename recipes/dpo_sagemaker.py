"""DPO as a SageMaker training job. With no --image, its container is rehearsed on this machine.

The image needs remotetune[torch,s3], and ENTRYPOINT ["remotetune", "sagemaker"].
"""

import argparse
import json
import os
import subprocess
import sys
import time
from pathlib import Path

from remotetune import Data, context, remote

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
parser.add_argument(
    "--data",
    default=str(Path(__file__).parent / "data/preferences.jsonl"),
    help="prompt, chosen and rejected; with --image, an s3:// URL",
)
parser.add_argument("--image", help="the training image's URI")
parser.add_argument("--role", help="with --image, the execution role's ARN")
parser.add_argument("--output", help="with --image, an s3:// URL")
arguments = parser.parse_args()

values = {
    "base_model": arguments.model,
    "n_epochs": 2,
    "learning_rate": 2e-4,
    "per_device_train_batch_size": 2,
    "gradient_accumulation_steps": 4,
    "max_prompt_length": 512,
    "max_completion_length": 512,
    "lora_rank": 16,
    "dpo_beta": 0.1,
    "dpo_loss_type": "sigmoid",
}
hyperparameters = {name: json.dumps(value) for name, value in values.items()}


@remote(target="simulate", capture_env_vars=["HF_*"])
def rehearse(data: Path) -> dict:
    root = context().output_dir
    (root / "input/config").mkdir(parents=True, exist_ok=True)
    (root / "input/config/hyperparameters.json").write_text(json.dumps(hyperparameters))
    entry_point = [sys.executable, "-m", "remotetune", "sagemaker", "--root", root, "train"]
    subprocess.run(entry_point, env=os.environ | {"SM_CHANNEL_TRAINING": str(data)}, check=True)
    return json.loads((root / "output/training-metrics.json").read_text())


def submit() -> str:
    import boto3

    name = f"remotetune-dpo-{time.strftime('%Y%m%d-%H%M%S')}"
    source = {"S3DataSource": {"S3DataType": "S3Prefix", "S3Uri": arguments.data}}
    boto3.client("sagemaker").create_training_job(
        TrainingJobName=name,
        RoleArn=arguments.role,
        AlgorithmSpecification={"TrainingImage": arguments.image, "TrainingInputMode": "File"},
        HyperParameters=hyperparameters,
        InputDataConfig=[{"ChannelName": "training", "DataSource": source}],
        OutputDataConfig={"S3OutputPath": arguments.output},
        CheckpointConfig={"S3Uri": f"{arguments.output.rstrip('/')}/{name}/checkpoints"},
        ResourceConfig={"InstanceType": "ml.g5.xlarge", "InstanceCount": 1, "VolumeSizeInGB": 100},
        StoppingCondition={"MaxRuntimeInSeconds": 6 * 3600},
    )
    return name


if not arguments.image:
    metrics = rehearse(Data(arguments.data))
    print(f"Loss: {metrics['history'][0]['loss']:.3f} -> {metrics['history'][-1]['loss']:.3f}")
    print("`remotetune jobs` lists the job, and `remotetune download ID` fetches model.tar.gz.")
elif arguments.role and arguments.output and arguments.data.startswith("s3://"):
    print(f"Started {submit()}")
else:
    parser.error("--image needs --role, --output, and --data in S3")
