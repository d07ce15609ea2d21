"""Rewards that tell a random model's completions apart, and settings for short runs with them."""


def low_ids(completion_ids, **_):
    return [sum(token < 200 for token in ids) / len(ids) for ids in completion_ids]


def last_id(completion_ids, **_):
    """It passes over some."""
    return [ids[-1] % 7 or None for ids in completion_ids]


def settings(**grpo):
    return {"rewards": [low_ids], "grpo": {"num_generations": 4, "max_completion_length": 6} | grpo}
