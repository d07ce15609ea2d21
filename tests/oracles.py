"""What plain transformers and PEFT compute, with none of our code."""

import peft
import torch
import transformers


def load(folder, adapter=None):
    """On the class that the checkpoint names."""
    [name] = transformers.AutoConfig.from_pretrained(folder).architectures
    kind = getattr(transformers, name)
    model = kind.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")
    return (peft.PeftModel.from_pretrained(model, adapter) if adapter else model).eval()


def logits(model, ids):
    with torch.no_grad():
        return model(input_ids=torch.tensor(ids)).logits.numpy()


def loss(model, tokenizer, rows):
    """The mean loss per answer token, end token included, with each row run alone."""
    total, count = 0, 0
    for row in rows:
        prompt = prompt_ids(tokenizer, row["prompt"])
        answer = [
            *tokenizer.encode(row["completion"], add_special_tokens=False),
            tokenizer.eos_token_id,
        ]
        output = model(
            input_ids=torch.tensor([prompt + answer]),
            labels=torch.tensor([[-100] * len(prompt) + answer]),
            use_cache=False,
        )
        total, count = total + output.loss * len(answer), count + len(answer)
    return total / count


def prompt_ids(tokenizer, prompt):
    turns = [{"role": "user", "content": prompt}]
    return tokenizer.apply_chat_template(turns, add_generation_prompt=True)["input_ids"]


def tokenizer_of(folder):
    return transformers.AutoTokenizer.from_pretrained(folder)


def text_targets(folder):
    """PEFT's settings for every linear module and expert of the language model."""
    model = load(folder)
    inside = set(model.get_decoder().modules())
    modules = [(name, module) for name, module in model.named_modules() if module in inside]
    linears = [name for name, module in modules if isinstance(module, torch.nn.Linear)]
    stacks = [name for name, _ in modules if name.endswith(".experts")]
    parameters = [f"{name}.{end}" for name in stacks for end in ("gate_up_proj", "down_proj")]
    return {"target_modules": linears, "target_parameters": parameters or None}


def train_adapter(folder, output, rows, **lora):
    """A few steps of plain PEFT, large enough to change the logits plainly."""
    torch.manual_seed(0)
    config = {"r": 4, "lora_alpha": 6, "target_modules": "all-linear", **lora}
    model = peft.get_peft_model(load(folder), peft.LoraConfig(task_type="CAUSAL_LM", **config))
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=2e-2)
    tokenizer = tokenizer_of(folder)
    tokenizer.chat_template = tokenizer.chat_template or "{{ messages[0].content }}"
    for _ in range(3):
        loss(model, tokenizer, rows).backward()
        optimizer.step()
        optimizer.zero_grad()
    model.save_pretrained(output)
    return model.eval()


def answers(folder, prompts, tokens, adapter=None):
    """Greedy, and each alone. A prompt is a user's text or a conversation."""
    model, tokenizer = load(folder, adapter), tokenizer_of(folder)

    def answer(prompt):
        turns = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        ids = tokenizer.apply_chat_template(turns, add_generation_prompt=True)["input_ids"]
        output = model.generate(torch.tensor([ids]), max_new_tokens=tokens, do_sample=False)
        return tokenizer.decode(output[0, len(ids) :], skip_special_tokens=True)

    return list(map(answer, prompts))
