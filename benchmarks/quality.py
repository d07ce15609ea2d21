"""How far 30 steps cut the eval loss, on each engine, with and without nf4.

python benchmarks/quality.py DATA [--model NAME]
"""

import argparse
import tempfile

from remotetune import run_tuning
from remotetune.recipes.config.sections import DEFAULT_MODEL


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data")
    parser.add_argument("--model", default=DEFAULT_MODEL)
    arguments = parser.parse_args()

    print("| Weights | Engine | Eval loss before | After | Cut | Largest step-loss gap to torch |")
    print("|---|---|---|---|---|---|")
    for quantize in ("none", "nf4"):
        curves = {}
        for engine in ("torch", "jax"):
            with tempfile.TemporaryDirectory() as output:
                result = run_tuning(
                    model={"name": arguments.model, "quantize": quantize},
                    data=arguments.data,
                    train={"steps": 30, "batch_size": 8},
                    engine=engine,
                    output=output,
                )
            curves[engine] = [line["loss"] for line in result.history]
            gap = max(abs(a - b) for a, b in zip(curves["torch"], curves[engine], strict=True))
            before, after = result.metrics["eval_loss_before"], result.metrics["eval_loss"]
            cells = [quantize, engine, f"{before:.4f}", f"{after:.4f}", f"{1 - after / before:.0%}"]
            print("|", " | ".join([*cells, f"{gap:.0e}" if gap else ""]), "|", flush=True)


if __name__ == "__main__":
    main()
