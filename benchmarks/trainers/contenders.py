"""Who races on each piece of work."""

from collections.abc import Callable
from functools import partial
from importlib.util import find_spec

from trainers import on_jax, on_torch, ours
from trainers.isolation import UNSLOTH
from trainers.work import Measurement, Work

OURS = "remotetune"

# What its process needs, and the trainer.
Contender = tuple[str, Callable[[Work], Measurement]]


def own(engine: str) -> dict[str, Contender]:
    return {OURS: (engine, partial(ours.measure, engine=engine))}


def torch_peers(*, on_cpu: bool, padding_free: bool = True) -> dict[str, Contender]:
    """Those that are installed."""
    variants = {"TRL, padded": {}}
    if padding_free:
        variants["TRL, padding-free"] = {"padding_free": True}
    if not on_cpu and find_spec("liger_kernel"):
        variants["TRL with Liger"] = {"use_liger_kernel": True}
        if padding_free:
            variants["TRL with Liger, padding-free"] = {
                "use_liger_kernel": True,
                "padding_free": True,
            }
    peers: dict[str, Contender] = {
        key: ("torch", partial(on_torch.trl_trainer, options=x)) for key, x in variants.items()
    }
    peers["PEFT loop"] = "torch", on_torch.bare_loop
    if UNSLOTH.exists():
        peers["Unsloth"] = "unsloth", on_torch.unsloth_trainer
    return peers


def jax_peers() -> dict[str, Contender]:
    return {"Tunix": ("jax", on_jax.tunix_trainer)}
