"""Whether GRPO teaches a model to name a sentence's city and nothing else, as plain PEFT sees it.

python benchmarks/grpo_learning.py [--seeds N...] [--engine NAME] [--steps N] [--prompts N]

The sentences are made here, and those that are scored have other names and cities.
"""

import argparse
import random
import tempfile
from pathlib import Path

from tables import print_table

from remotetune import recipes
from remotetune.recipes.config.sections import DEFAULT_MODEL

SYSTEM = "Be brief."
_SEEN = (
    "Maria Tom Aisha Chen Olga Pedro Yuki Sam Nina Omar",
    "Lisbon Paris Tokyo Berlin Madrid Rome Cairo Oslo Dublin Vienna Prague Athens Sydney Toronto "
    "Boston Chicago Seattle Denver Moscow Warsaw",
)
_UNSEEN = (
    "Lena Ravi Jorge Emma",
    "London Geneva Munich Milan Seoul Bangkok Nairobi Lima Helsinki Brussels Amsterdam Istanbul "
    "Mumbai Houston Atlanta Stockholm",
)
_DAYS = "Monday Tuesday Wednesday Thursday Friday Saturday Sunday"
_SCORED, _TOKENS = 64, 12


def only_the_city(completions: list[str], city: list[str], **_: object) -> list[float]:
    pairs = zip(completions, city, strict=True)
    return [len(own) / len(text) if own in text else 0.0 for text, own in pairs]


def rows_of(words: tuple[str, str], count: int) -> list[dict[str, str]]:
    draw = random.Random(0)
    drawn = ([draw.choice(some.split()) for some in (*words, _DAYS)] for _ in range(count))
    return [
        {"prompt": f"{name} flew to {city} on {day}. Which city?", "city": city}
        for name, city, day in drawn
    ]


def exact_share(adapter: Path | None) -> float:
    """Of greedy answers from transformers and PEFT alone."""
    import peft
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(DEFAULT_MODEL, padding_side="left")
    model = transformers.AutoModelForCausalLM.from_pretrained(DEFAULT_MODEL, dtype="float32")
    model = peft.PeftModel.from_pretrained(model, adapter) if adapter else model
    rows, system = rows_of(_UNSEEN, _SCORED), {"role": "system", "content": SYSTEM}
    chats = [[system, {"role": "user", "content": row["prompt"]}] for row in rows]
    inputs = tokenizer.apply_chat_template(
        chats, add_generation_prompt=True, padding=True, return_tensors="pt"
    )
    whole = model.generate(**inputs, do_sample=False, max_new_tokens=_TOKENS)
    texts = tokenizer.batch_decode(
        whole[:, inputs["input_ids"].shape[1] :], skip_special_tokens=True
    )
    return sum(text == row["city"] for text, row in zip(texts, rows, strict=True)) / len(rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--engine", default="torch")
    parser.add_argument("--steps", type=int, default=40)
    parser.add_argument("--prompts", type=int, default=8, help="in a step")
    given = parser.parse_args()
    table = [["before", "", "", f"{exact_share(None):.0%}", ""]]
    for seed in given.seeds:
        with tempfile.TemporaryDirectory() as output:
            result = recipes.grpo(
                data={"path": rows_of(_SEEN, 200), "eval": 0, "system": SYSTEM},
                rewards=[only_the_city],
                grpo={"max_completion_length": _TOKENS},
                train={"steps": given.steps, "batch_size": given.prompts, "learning_rate": 5e-4},
                samples=[],
                seed=seed,
                engine=given.engine,
                output=output,
            )
            first, last = result.history[0], result.history[-1]
            figures = f"{first['reward']:.2f}", f"{last['reward']:.2f}"
            share = exact_share(result.adapter)
            table.append([str(seed), *figures, f"{share:.0%}", f"{last['elapsed']:.0f}"])
    header = "Seed", "First reward", "Last reward", f"Exact, of {_SCORED} unseen rows", "Seconds"
    print_table(
        f"GRPO, after {given.steps} steps of {given.prompts} prompts on {given.engine}",
        header,
        table,
    )


if __name__ == "__main__":
    main()
