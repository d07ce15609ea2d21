"""An adapter with a run's notes, and the tokens that such a run makes of a chat."""

import datetime

from tests import oracles, tiny
from tests.recipes.export import published
from tests.templates import user

SYSTEM = 'Say "hi" in \'C:\\new\' {{ x }} {% y -%} {# z #} """ é\u00a0😀\r\n\tMESSAGE\n'
QUESTION = "Two  teas for table 1234,   it's Zoë's  🎂!\n\nOK? x   42"
DAY = datetime.date(2025, 3, 4)


def adapt(folder, **notes):
    targets = {"target_modules": oracles.text_targets(folder)["target_modules"]}
    model = oracles.train_adapter(folder, "adapter", tiny.ORDERS[:1], **targets)
    published.edit("adapter/remotetune.json", **{"prompt_format": "chat"} | notes)
    return model


def chat_tokens(tokenizer, messages, **kwargs):
    """transformers' own, on the day of the run, with a system message where training puts it."""
    source = tokenizer.chat_template
    has_no_system = "System role not supported" in source or "system" not in source
    if has_no_system and "raise_exception" in source and messages[0]["role"] == "system":
        messages = [user(f"{messages[0]['content']}\n\n{messages[1]['content']}"), *messages[2:]]
    dated = source.replace('strftime_now("%d %b %Y")', DAY.strftime('"%d %b %Y"'))
    return tokenizer.apply_chat_template(
        messages, add_generation_prompt=True, chat_template=dated, **kwargs
    )["input_ids"]
