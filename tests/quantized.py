"""Makes a tiny checkpoint into one that is quantized as published models are."""

import json
import re
import shutil
from pathlib import Path

_MATRIX = re.compile(r"layers\.\d+\..*(proj\w*|w[123])\.weight$")
_FP4 = (0, 0.5, 1, 1.5, 2, 3, 4, 6)


def _rewritten(source, folder, settings, rewrite):
    """`rewrite` gives what takes a tensor's place, or None to keep it."""
    from safetensors.torch import load_file, save_file

    shutil.copytree(source, folder, ignore=shutil.ignore_patterns("model*.safetensors*"))
    tensors = {}
    for path in Path(source).glob("model*.safetensors"):
        for key, tensor in load_file(path).items():
            tensors |= rewrite(key, tensor) or {key: tensor}
    save_file(tensors, Path(folder, "model.safetensors"), {"format": "pt"})
    return declared(folder, settings)


def declared(folder, settings):
    """Changes config.json alone."""
    path = Path(folder, "config.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | {"quantization_config": settings}))
    return str(folder)


def fp8(source, folder, block=(16, 32)):
    """As Qwen's, with a scale for each block, or with no `block` as Ministral 3's."""
    import torch

    def rewrite(key, weight):
        if not _MATRIX.search(key) or "vision" in key:
            return None
        rows, columns = block or weight.shape
        if len(weight) % rows or weight.shape[1] % columns:
            return None
        blocks = weight.unflatten(1, (-1, columns)).unflatten(0, (-1, rows))
        scales = blocks.abs().amax((1, 3), keepdim=True) / 448
        values = (blocks / scales).reshape(weight.shape).to(torch.float8_e4m3fn)
        if block:
            return {key: values, f"{key}_scale_inv": scales[:, 0, :, 0].contiguous()}
        activations = key.removesuffix("weight") + "activation_scale"
        return {key: values, f"{key}_scale_inv": scales.reshape(()), activations: torch.tensor(0.1)}

    scheme = "dynamic" if block else "static"
    settings = {"quant_method": "fp8", "activation_scheme": scheme, "weight_block_size": block}
    return _rewritten(source, folder, settings, rewrite)


def mxfp4(source, folder):
    """As gpt-oss's experts: 32 inputs share a power of two, and two values share a byte."""
    import torch

    def rewrite(key, stack):
        if not key.endswith(("experts.gate_up_proj", "experts.down_proj")):
            return None
        blocks = stack.transpose(1, 2).unflatten(2, (-1, 32))
        exponents = (blocks.abs().amax(3, keepdim=True) / max(_FP4)).log2().ceil()
        distances = (blocks.abs() / 2**exponents)[..., None] - torch.tensor(_FP4)
        codes = (distances.abs().argmin(4) + 8 * (blocks < 0)).to(torch.uint8)
        return {
            f"{key}_blocks": (codes[..., ::2] + 16 * codes[..., 1::2]).contiguous(),
            f"{key}_scales": (exponents[..., 0] + 127).to(torch.uint8).contiguous(),
        }

    kept = [
        "model.layers.*.self_attn",
        "model.layers.*.mlp.router",
        "model.embed_tokens",
        "lm_head",
    ]
    settings = {"quant_method": "mxfp4", "modules_to_not_convert": kept}
    return _rewritten(source, folder, settings, rewrite)


def bitsandbytes(source, folder):
    """In nf4, as transformers saves it."""
    import transformers

    shutil.copytree(source, folder, ignore=shutil.ignore_patterns("model*.safetensors*"))
    (name,) = json.loads(Path(source, "config.json").read_text())["architectures"]
    how = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    kind = getattr(transformers, name)
    kind.from_pretrained(source, quantization_config=how, device_map="cpu").save_pretrained(folder)
    return str(folder)


def dequantized(folder):
    """An FP8 or MXFP4 checkpoint as transformers loads it, in float32."""
    import torch
    import transformers

    config = transformers.AutoConfig.from_pretrained(folder)
    config.quantization_config["dequantize"] = True
    kind = getattr(transformers, config.architectures[0])
    return kind.from_pretrained(folder, config=config, dtype=torch.float32).float()
