"""The rotation of queries and keys that a model's rope settings describe. Imports no framework."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

KINDS = ("default", "linear", "llama3", "proportional", "yarn")


class Rope(NamedTuple):
    # The angle per position of each pair of dimensions. A head may have more, which do not turn.
    frequencies: tuple[float, ...]
    # What the dimensions that turn are multiplied by.
    gain: float


def kind_of(settings: Mapping[str, Any]) -> str:
    return str(settings.get("rope_type", settings.get("type", "default")))


def rope_of(settings: Mapping[str, Any], head_dim: int) -> Rope:
    kind, theta = kind_of(settings), float(settings["rope_theta"])
    turning = int(head_dim * settings.get("partial_rotary_factor", 1))
    size = head_dim if kind == "proportional" else turning
    frequencies = theta ** -(np.arange(0, size, 2) / size)
    frequencies[turning // 2 :] = 0
    factor = settings.get("factor") or 1
    if kind in ("linear", "proportional"):
        frequencies /= factor
    elif kind == "llama3":
        # Fast dimensions stay, slow ones are stretched by the factor, and those between blend.
        turns = frequencies * settings["original_max_position_embeddings"] / (2 * math.pi)
        limits = settings["low_freq_factor"], settings["high_freq_factor"]
        frequencies *= np.interp(turns, limits, (1 / factor, 1))
    elif kind == "yarn":
        frequencies *= np.interp(np.arange(size // 2), _yarn_blend(settings, size), (1, 1 / factor))
    return Rope(tuple(frequencies.tolist()), _yarn_gain(settings) if kind == "yarn" else 1.0)


def _yarn_blend(settings: Mapping[str, Any], size: int) -> tuple[float, float]:
    """The last pair of dimensions that stays, and the first that is wholly stretched."""

    def pair_with(turns: float) -> float:
        period = settings["original_max_position_embeddings"] / turns
        return size / 2 * math.log(period / (2 * math.pi), settings["rope_theta"])

    first = pair_with(settings.get("beta_fast") or 32)
    last = pair_with(settings.get("beta_slow") or 1)
    if settings.get("truncate", True):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, size - 1)
    return first, last + 0.001 * (first == last)


def _yarn_gain(settings: Mapping[str, Any]) -> float:
    if (given := settings.get("attention_factor")) is not None:
        return float(given)
    growth = 0.1 * math.log(max(settings["factor"], 1))
    above, below = settings.get("mscale"), settings.get("mscale_all_dim")
    return float((1 + growth * above) / (1 + growth * below) if above and below else 1 + growth)
