"""Takes the Triton code that torch writes for our kernels, with no GPU.

`interpret FOLDER` runs that code in Triton's interpreter and saves it. `build FOLDER` compiles what
was saved for each GPU. Triton can do only one of these in a process.
"""

import ast
import collections
import json
import re
import runpy
import sys
import types
from pathlib import Path
from unittest import mock

import triton
import triton.language as tl

CAPABILITIES = (75, 80, 86, 89, 90)
# Neither is a whole number of blocks.
ROWS, WIDTH = 5, 1100
BLOCKS = {"XBLOCK": 2, "R0_BLOCK": 256}


def loaded(path):
    [name] = re.findall(r"def (triton_\w+)", path.read_text())
    return runpy.run_path(str(path))[name]


class Interpreted:
    """Stands for what torch launches, whose choice of block sizes needs a device."""

    def __init__(self, path, source):
        signature = ast.literal_eval(re.search(r"'signature': ({.*?})", source)[1])
        path.with_suffix(".json").write_text(json.dumps(signature))
        bare = re.sub(r"@triton_heuristics.*?(?=@triton.jit)", "", source, flags=re.S)
        path.write_text(bare.replace("triton_helpers.set_driver_to_cpu()", ""))
        self.signature, self.kernel = signature, loaded(path)
        # The interpreter has none of NVIDIA's library.
        self.kernel.fn.__globals__["libdevice"] = types.SimpleNamespace(
            exp=lambda x: tl.exp(x),
            log=lambda x: tl.log(x),
            sqrt=lambda x: tl.sqrt(x),
            rsqrt=lambda x: tl.rsqrt(x),
            tanh=lambda x: 2 / (1 + tl.exp(-2 * x)) - 1,
        )

    def run(self, *arguments, stream):
        blocks = {name: size for name, size in BLOCKS.items() if name in self.signature}
        blocks["XBLOCK"] *= 1 if "r0_numel" in self.signature else 1024
        count = dict(zip(self.signature, arguments, strict=False))["xnumel"]
        self.kernel[triton.cdiv(count, blocks["XBLOCK"]),](*arguments, **blocks)


def calls():
    import torch

    from remotetune.recipes.engines.torch import logprobs
    from remotetune.recipes.engines.torch.modules import mlp, norm, rotation

    torch.manual_seed(0)
    # A T4 has no bfloat16.
    x, y, z = torch.randn(3, ROWS, WIDTH).half()
    weight, column = torch.rand(WIDTH).half() + 0.5, torch.rand(ROWS, 1) + 5
    heads = (torch.randn(ROWS, count, 2, 16).half() for count in (4, 2, 1, 1))
    return [
        (norm._NORM, x, weight, 1, 1e-5),
        (norm._NORM_GRADIENT, x, y, column, weight, 0, True),
        (mlp._GATE, x, y, "SiLUActivation"),
        (mlp._GATE_GRADIENT, x, y, z, "GELUTanh"),
        (rotation._ROTATION, *heads, True),
        (logprobs._LOG_TOTAL, x),
        (logprobs._LOSS_GRADIENT, x, column, torch.randint(WIDTH, (ROWS, 1))),
    ]


def interpret(folder):
    """For each kernel: its launches, the number that it claims, and its largest relative error."""
    import torch
    from torch._inductor import async_compile, config

    from remotetune.recipes.engines.torch.modules import kernels

    launches, found = collections.Counter(), {}

    def take(_, name, source, **__):
        launches[kernel] += 1
        return Interpreted(folder / f"{kernel.function.__name__}_{launches[kernel]}.py", source)

    with (
        config.patch(cpu_backend="triton", compile_threads=1, force_disable_caches=True),
        mock.patch.object(async_compile.AsyncCompile, "triton", take),
        mock.patch("torch.utils._triton.triton_hash_with_backend", str),
        mock.patch("torch._dynamo.device_interface.CpuInterface.raise_if_triton_unavailable"),
    ):
        for kernel, *arguments in calls():
            got = kernels._compile(kernel.function)(*map(kernels._with_any_rows, arguments))
            wanted = kernel.function(
                *(x.float() if getattr(x, "dtype", 0) == torch.half else x for x in arguments)
            )
            pairs = zip(*(x if isinstance(x, tuple) else [x] for x in (got, wanted)), strict=True)
            error = max(float((a - b).norm() / b.norm()) for a, b in pairs)
            found[kernel.function.__name__] = launches[kernel], kernel.launches, error
    return found


def build(folder):
    """The size of each binary."""
    from triton.backends.compiler import GPUTarget

    sizes = {}
    for path in sorted(folder.glob("*.py")):
        signature = json.loads(path.with_suffix(".json").read_text())
        blocks = {name: size for name, size in BLOCKS.items() if name in signature}
        source = triton.compiler.ASTSource(loaded(path), signature, blocks)
        for capability in CAPABILITIES:
            binary = triton.compile(source, GPUTarget("cuda", capability, 32)).asm["cubin"]
            sizes[f"{path.stem} sm_{capability}"] = len(binary)
    return sizes


if __name__ == "__main__":
    print(json.dumps({"interpret": interpret, "build": build}[sys.argv[1]](Path(sys.argv[2]))))
