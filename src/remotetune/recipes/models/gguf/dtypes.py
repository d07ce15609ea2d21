"""The types that weights are exported in, and `llama-quantize`, which makes the smaller ones."""

import shutil
import subprocess
from pathlib import Path

from remotetune.errors import ConfigError, MissingExtraError, OutputError, suggestion

# The gguf package writes these by itself.
DIRECT = ("f32", "f16", "bf16", "q8_0")
# llama.cpp's others need an importance matrix, or a model that was trained for them.
_BY_PROGRAM = (
    *("q6_k", "q5_k_m", "q5_k_s", "q5_k", "q5_1", "q5_0"),
    *("q4_k_m", "q4_k_s", "q4_k", "q4_1", "q4_0", "iq4_nl", "iq4_xs"),
    *("q3_k_l", "q3_k_m", "q3_k_s", "q3_k", "iq3_m", "iq3_s", "q2_k"),
)
_PROGRAM = "llama-quantize"
_USUAL_NAMES = {"float32": "f32", "float16": "f16", "bfloat16": "bf16"}


def checked(dtype: str) -> str:
    """In lower case."""
    name, known = str(dtype).lower(), (*DIRECT, *_BY_PROGRAM)
    if name not in known:
        nearest = suggestion(_USUAL_NAMES.get(name, name), known)
        raise ConfigError(
            f"dtype is {dtype!r}.{nearest}\n  Choose one of {', '.join(known)}. For a type that "
            f"needs an importance matrix, export in f16 and run {_PROGRAM} with --imatrix."
        )
    return name


def check_installed(dtype: str) -> None:
    if dtype not in DIRECT and not shutil.which(_PROGRAM):
        raise MissingExtraError(
            f"The dtype {dtype} needs {_PROGRAM}, which is not on the PATH.\n"
            f"  Install llama.cpp, or choose one of {', '.join(DIRECT)}."
        )


def quantize(source: Path, output: Path, dtype: str) -> None:
    command = [_PROGRAM, str(source), str(output), dtype.upper()]
    done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, check=False)
    if done.returncode:
        said = " ".join(done.stderr.decode(errors="replace").strip().splitlines()[-3:])
        raise OutputError(
            f"{_PROGRAM} failed with status {done.returncode}: {said}\n"
            f"  Make room or upgrade llama.cpp, or choose one of {', '.join(DIRECT)}."
        )
