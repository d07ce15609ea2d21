"""How fast each kind of device computes and communicates, from its maker's nominal figures."""

import re
from typing import NamedTuple

from remotetune.accelerators import Kind


class Speed(NamedTuple):
    """Of one device."""

    # TFLOP/s of dense products, in 16 bits and in float32.
    narrow: float
    wide: float
    # GB/s: of its memory, and one way to another device of its host or TPU slice.
    memory: float
    link: float


_SPEEDS = {
    "cpu": Speed(0.1, 0.1, 20, 2),
    "p4": Speed(5.5, 5.5, 192, 16),
    "p100": Speed(9.3, 9.3, 732, 16),
    "t4": Speed(65, 8.1, 320, 16),
    "v100": Speed(125, 15.7, 900, 150),
    "l4": Speed(121, 30, 300, 32),
    "a10g": Speed(70, 35, 600, 32),
    "l40s": Speed(362, 92, 864, 32),
    "a100": Speed(312, 19.5, 1555, 300),
    "a100-80gb": Speed(312, 19.5, 2039, 300),
    "h100": Speed(989, 67, 3350, 450),
    "h200": Speed(989, 67, 4800, 450),
    "b200": Speed(2250, 75, 8000, 900),
    # A TPU makes six passes for float32, and a ring uses two of its links.
    "v2": Speed(23, 4, 300, 60),
    "v3": Speed(61, 10, 450, 80),
    "v4": Speed(275, 46, 1200, 90),
    "v5e": Speed(197, 33, 819, 90),
    "v5p": Speed(459, 77, 2765, 180),
    "v6e": Speed(918, 153, 1640, 180),
    "7x": Speed(1153, 192, 3690, 90),
}
# As CUDA and JAX name them, where that is not the catalogue's name.
_SPELLINGS = {
    "a100-80gb": r"a100\b.*80gb",
    "v5e": "v5 lite",
    "v6e": "v6 lite",
    "v5p": "v5$",
    "7x": "tpu7x",
}
_USUAL = {"cpu": "cpu", "gpu": "a100", "tpu": "v6e"}


def family_named(name: str) -> str:
    """The catalogue's family for a framework's name of a device, or else that name."""
    patterns = [*_SPELLINGS.items(), *((family, family) for family in _SPEEDS)]
    return next((family for family, x in patterns if re.search(rf"\b{x}\b", name.lower())), name)


def speed_of(family: str, kind: Kind) -> Speed:
    return _SPEEDS.get(family) or _SPEEDS[_USUAL[kind]]
