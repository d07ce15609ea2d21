"""A stand-in for libtpu, which needs a TPU and which not every package index serves."""

import re
import zipfile
from importlib import metadata


def write_libtpu(folder):
    """An empty wheel of the version that JAX's tpu extra asks for. JAX then runs on the CPU."""
    [version] = re.findall(r"libtpu==([\d.]*\d)", " ".join(metadata.requires("jax")))
    files = {
        "METADATA": f"Metadata-Version: 2.1\nName: libtpu\nVersion: {version}\n",
        "WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
        "RECORD": "",
    }
    folder.mkdir()
    with zipfile.ZipFile(folder / f"libtpu-{version}-py3-none-any.whl", "w") as wheel:
        for name, text in files.items():
            wheel.writestr(f"libtpu-{version}.dist-info/{name}", text)
