"""Train what a YAML file describes: classifier.yaml or full_tuning.yaml, beside this script.

`remotetune tune FILE` runs the same. A variable such as REMOTETUNE_MODEL overrides the file.
Both files ask for two hosts: set REMOTETUNE_TARGET to simulate or a cluster, or REMOTETUNE_HOSTS=1.
"""

import argparse

from remotetune import run_tuning

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("config")
result = run_tuning(parser.parse_args().config)

validations = [line for line in result.history if "eval_loss" in line]
for epoch, line in enumerate(validations, 1):
    accuracy = f", accuracy {line['eval_accuracy']:.1%}" if "eval_accuracy" in line else ""
    print(
        f"Epoch {epoch}: rate {line['learning_rate']:.2e}, loss {line['eval_loss']:.4f}{accuracy}"
    )
print(f"Saved to {result.adapter}")
