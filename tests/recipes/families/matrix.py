"""Today's families as test parameters. CI takes one model of each layout, and --thorough all."""

import pytest

from tests import tiny

USUAL = ["qwen3_5", "gemma4", "qwen3_moe", "mistral"]
OTHERS = ["qwen3_5_moe_text", "gemma4_text-experts", "mistral3", "gpt_oss", "mixtral"]
REST = [
    *("qwen3_5_text", "qwen3_5_moe", "qwen3_moe-sparse", "ministral3"),
    *("gemma4_text", "gemma4_unified", "gemma4_unified_text"),
]
EVERY = USUAL + OTHERS + REST


def models(in_ci, among=EVERY):
    return [pytest.param(x, marks=[] if x in in_ci else pytest.mark.thorough) for x in among]


def has_experts(name):
    config = tiny.CONFIGS[name]
    return bool({"num_experts", "num_local_experts"} & config.get("text_config", config).keys())
