"""The settings of grpo. Their defaults are TRL's."""

from typing import Annotated, Literal

from pydantic import BeforeValidator

from remotetune.recipes.config.sections import Count, Section, separated, setting


def _as_scale(value: object) -> object:
    """TRL takes true and false too."""
    return {"true": "group", "false": "none"}.get(str(value).lower(), value)


def _numbers(value: object) -> object:
    return [value] if isinstance(value, int | float) else separated(value)


class GrpoConfig(Section):
    num_generations: int = setting(
        8, "completions of each prompt, which make a group", ge=2, le=4096
    )
    max_completion_length: Count = setting(512, "the tokens of one, with any results of tools")
    temperature: float = setting(
        1.0, "for sampling, and for the logprobs that are learned", ge=1e-3
    )
    top_p: float = setting(1.0, "draw from the likeliest tokens with this probability", gt=0, le=1)
    top_k: int = setting(0, "draw from this many of the likeliest tokens; 0 for all", ge=0)
    beta: float = setting(0.0, "the weight of the KL divergence from the reference", ge=0)
    epsilon: float = setting(0.2, "how far a token's ratio may move before it is clipped", ge=0)
    epsilon_high: float | None = setting(None, "the same upwards; epsilon by default", ge=0)
    loss: Literal["dapo", "grpo", "dr_grpo"] = setting(
        "dapo", "how the tokens' losses are averaged"
    )
    scale_rewards: Annotated[
        Literal["group", "batch", "none"],
        BeforeValidator(_as_scale, Literal["group", "batch", "none"] | bool),
    ] = setting("group", "whose standard deviation an advantage is divided by")
    reward_weights: Annotated[
        tuple[float, ...] | None, BeforeValidator(_numbers, list[float] | float | str | None)
    ] = setting(None, "one for each of rewards; 1 by default")
    num_iterations: Count = setting(1, "optimizer steps on each batch of completions")
    mask_truncated_completions: bool = setting(False, "learn nothing from one that is cut off")
    max_turns: Count | None = setting(None, "with tools, the model's turns in one completion")
