"""A model card, whose code gives the run's answers with transformers and PEFT alone."""

import os
from typing import Any

import yaml

from remotetune.recipes.data.schemas.row_schemas import Row, question
from remotetune.recipes.data.templates.dialect import QUESTION
from remotetune.recipes.data.tokenize import ChatEncoder
from remotetune.recipes.models import stored_quantization
from remotetune.recipes.models.export import has_grown
from remotetune.recipes.models.notes import Notes
from remotetune.recipes.models.quantization import HEAD_MODULES
from remotetune.recipes.output.metrics import evaluation
from remotetune.recipes.planning.run_spec import RunSpec

_FOLDER = '"path/to/this/folder"'
_DEQUANTIZERS: dict[str | None, str] = {"fp8": "FineGrainedFP8Config", "mxfp4": "Mxfp4Config"}


def model_card(run: RunSpec, notes: Notes, dtype: str, summary: dict[str, Any]) -> str:
    base, config = run.model.base.name, run.config
    is_adapter = config.lora.rank > 0
    header: dict[str, Any] = {
        "library_name": "peft" if is_adapter else "transformers",
        "pipeline_tag": "text-classification" if run.labels else "text-generation",
        "tags": [*["lora"] * is_adapter, config.task, "remotetune"],
    }
    if not run.model.base.is_local:  # The hub rejects a card whose base model is a folder.
        header["base_model"] = base
    facts = {
        "Data": f"`{run.train_rows.facts.name}`, {summary['train_rows']:,} rows",
        "Steps": f"{summary['steps']:,}, of {config.train.batch_size} rows each",
        "Engine": run.engine + f", on {notes.quantize} weights" * (notes.quantize != "none"),
    }
    facts.update(evaluation(summary))
    title = "LoRA adapter for" if is_adapter else "Tuned from"
    lines = _loading(run, notes, dtype)
    if run.labels:
        lines += ["", *_classifying(notes)]
    else:
        lines += ["", *_answering(run.model.load_encoder(None, notes.chat_template_kwargs), notes)]
    # Only a string can hold a backtick here, and three would end the block.
    code = "\n".join(lines).replace("`", r"\x60")
    return (
        f"---\n{yaml.safe_dump(header)}---\n\n# {title} {os.path.basename(base)}\n\n"
        "Tuned with remotetune. The base model's licence applies.\n\n"
        + "".join(f"- {name}: {value}\n" for name, value in facts.items())
        + f"\n```python\n{code}\n```\n"
        + _caveat(run, notes)
    )


def _loading(run: RunSpec, notes: Notes, dtype: str) -> list[str]:
    kind = "SequenceClassification" if run.labels else "CausalLM"
    is_adapter = run.config.lora.rank > 0
    if not run.labels and run.model.is_multimodal:
        kind = "ImageTextToText"
    # PEFT has no class that loads a multimodal model, and would take its language model alone.
    loads_base = is_adapter and kind == "ImageTextToText"
    by_peft = is_adapter and not loads_base
    loader = f"AutoPeftModelFor{kind}" if by_peft else f"AutoModelFor{kind}"
    names = [*[loader] * (not by_peft), "AutoTokenizer"]
    source, afterwards = ["folder"], []
    if loads_base:
        base = run.model.base
        source = [repr(base.name), *[f"revision={base.revision!r}"] * bool(base.revision)]
        resize = [f"model.resize_token_embeddings({run.model.embeddings})"]
        afterwards = [
            *resize * has_grown(run.model),
            "model = PeftModel.from_pretrained(model, folder)",
        ]
    arguments = [*source, f"dtype={dtype!r}", "device_map='auto'"]
    if is_adapter and stored_quantization.is_dequantized(run.model.config):
        names.append(_DEQUANTIZERS[stored_quantization.method(run.model.config)])
        arguments.append(f"quantization_config={names[-1]}(dequantize=True)")
        # Some versions of transformers give MXFP4's experts bfloat16, whatever the dtype.
        afterwards += ["model.float()"] * (dtype == "float32")
    elif notes.quantize != "none":
        how = ["load_in_8bit=True"]
        if notes.quantize == "nf4":
            how = ["load_in_4bit=True", "bnb_4bit_quant_type='nf4'"]
            how.append(f"bnb_4bit_compute_dtype={dtype!r}")
        how += [f"llm_int8_skip_modules={HEAD_MODULES!r}"] * bool(run.labels)
        names.append("BitsAndBytesConfig")
        arguments.append(f"quantization_config=BitsAndBytesConfig({', '.join(how)})")
    if not run.labels:
        names.append("GenerationConfig")
        owner = "model.get_base_model()" if is_adapter else "model"
        greedy = "GenerationConfig()  # greedy, with no penalties"
        afterwards.append(f"{owner}.generation_config = {greedy}")
    elif is_adapter:
        arguments.append(f"id2label={dict(enumerate(run.labels))!r}")
        pad = run.model.tokenizer.pad_token_id
        afterwards = [f"model.config.get_text_config().pad_token_id = {pad}"]
    return [
        *[f"from peft import {loader if by_peft else 'PeftModel'}"] * is_adapter,
        f"from transformers import {', '.join(names)}",
        "",
        f"folder = {_FOLDER}",
        "tokenizer = AutoTokenizer.from_pretrained(folder)",
        f"model = {loader}.from_pretrained(",
        *(f"    {argument}," for argument in arguments),
        ")",
        *afterwards,
    ]


def _caveat(run: RunSpec, notes: Notes) -> str:
    """Of what transformers cannot quantize as the run did."""
    is_dequantized = stored_quantization.is_dequantized(run.model.config)
    has_experts = run.model.text_config.experts and notes.quantizes_experts
    if notes.quantize == "none" or not (is_dequantized or has_experts):
        return ""
    return (
        f"\nThis code leaves the {'model' if is_dequantized else 'experts'} unquantized, so its "
        "answers may differ a little from the run's.\n"
    )


def _classifying(notes: Notes) -> list[str]:
    limit = f", max_length={notes.max_length}" * bool(notes.max_length)
    return [
        "text = 'Your text here'",
        f"inputs = tokenizer(text, truncation=True{limit}, return_tensors='pt').to(model.device)",
        "logits = model(inputs['input_ids'], attention_mask=inputs['attention_mask']).logits",
        "print(model.config.id2label[logits.argmax().item()])",
    ]


def _answering(encoder: ChatEncoder, notes: Notes) -> list[str]:
    inputs = ["inputs = tokenizer(prompt, return_tensors='pt')"]
    answer = ["answer = tokenizer.decode(written, skip_special_tokens=True)"]
    if notes.prompt_format != "text":
        template = encoder.template
        asked = template.fit(Row("", messages=question(QUESTION, notes.prompt_system))).messages
        # The question may have the system prompt joined to it.
        messages = repr(list(map(template.dialect.spelled, asked)))
        messages = messages.replace(f"'{QUESTION}'", "prompt")
        for quote in "'\"":
            messages = messages.replace(f"{QUESTION}{quote}", f"{quote} + prompt")
        kwargs = f", **{notes.chat_template_kwargs!r}" * bool(notes.chat_template_kwargs)
        inputs = [
            f"messages = {messages}",
            "inputs = tokenizer.apply_chat_template(",
            f"    messages, add_generation_prompt=True, return_tensors='pt'{kwargs}",
            ")",
        ]
        mark = template.frame.lead.strip() or template.frame.closer.strip()
        answer = [
            "text = tokenizer.decode([token for token in written if token not in ends])",
            f"answer = text.split({mark!r})[-1].lstrip()  # without any reasoning",
        ]
        if closing := encoder.before_end(special=True):
            answer.append(f"answer = answer.removesuffix({closing!r})")
    return [
        "prompt = 'Your text here'",
        *inputs,
        f"ends = {list(notes.end_tokens)!r}",
        "output = model.generate(",
        "    inputs['input_ids'].to(model.device),",
        "    attention_mask=inputs['attention_mask'].to(model.device),",
        "    max_new_tokens=256,",
        "    eos_token_id=ends,",
        ")",
        "written = output[0, inputs['input_ids'].shape[1] :].tolist()",
        *answer,
        "print(answer)",
    ]
