"""The real chat templates that TRL ships, on the tiny tokenizer, and rows to put through them."""

import copy
import functools
import importlib.util
import re
from pathlib import Path

from remotetune.recipes.config.sections import DataConfig
from remotetune.recipes.data.loading import load_dataset
from remotetune.recipes.data.tokenize import ChatEncoder
from tests import tiny

FOLDER = Path(importlib.util.find_spec("trl").origin).parent / "chat_templates"
NAMES = sorted(path.stem for path in FOLDER.glob("*.jinja"))

# What the templates' own tokenizers hold as special tokens.
_SPECIAL = re.compile(
    r"<[|\uff5c][^\s<>{}']+?>|<[a-z_]+\|>|\[/?[A-Z_]{4,}\]|<(?:start|end)_of_\w+>|</s>|</assistant>"
)
_PARAMETERS = {
    "type": "object",
    "properties": {"port": {"type": "string", "description": "A port"}},
}
TOOLS = [
    {"type": "function", "function": {"name": name, "description": text, "parameters": _PARAMETERS}}
    for name, text in (("tide", "Looks up high water"), ("wind", "Looks up the breeze"))
]
_tokenizer = functools.cache(tiny.tokenizer)


def source(name):
    return (FOLDER / f"{name}.jinja").read_text()


def tokenizer_for(name):
    tokenizer = copy.deepcopy(_tokenizer())
    tokenizer.chat_template = source(name)
    tokenizer.add_tokens(sorted(set(_SPECIAL.findall(source(name)))), special_tokens=True)
    tokenizer.eos_token = "<|stop|>"
    return tokenizer


def codec_for(name, ends=(), **kwargs):
    """Unless they are named, the model declares none of the template's end tokens."""
    tokenizer = tokenizer_for(name)
    return ChatEncoder(
        tokenizer,
        end_tokens=tokenizer.convert_tokens_to_ids(list(ends)),
        max_length=None,
        context=10**5,
        embeddings=len(tokenizer),
        template_kwargs=kwargs,
    )


def system(text):
    return {"role": "system", "content": text}


def user(text, **more):
    return {"role": "user", "content": text, **more}


def bot(text, **more):
    return {"role": "assistant", "content": text, **more}


def call(name, port):
    function = {"name": name, "arguments": {"port": port}}
    return {"id": f"{name}12345", "type": "function", "function": function}


def result(name, text):
    return {"role": "tool", "content": text, "name": name, "tool_call_id": f"{name}12345"}


def read(*records, task="sft", **settings):
    return load_dataset(tiny.write_rows("rows.jsonl", records), DataConfig(**settings), task)


def learned(encoder, row):
    return [encoder.decode(seq.ids[seq.learned]) for seq in encoder.example(row).sequences]
