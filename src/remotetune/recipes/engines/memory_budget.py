"""How much a pass may hold, and what it gives up when a device has run out of memory."""

from dataclasses import dataclass
from typing import Self

from remotetune.errors import ConfigError
from remotetune.recipes.config.tuning_config import TuningConfig
from remotetune.recipes.engines.base import Engine

# By whether the device is a CPU. Below these, a pass takes hardly less time for fewer tokens.
_FEWEST_AT_SPEED = {True: 128, False: 1024}


def usual_tokens(*, on_cpu: bool) -> int:
    """Of a microbatch."""
    return 512 if on_cpu else 2048


@dataclass
class MemoryBudget:
    micro_batch_tokens: int
    is_checkpointing: bool
    # Whether the settings leave that to the run.
    may_checkpoint: bool
    has_dropout: bool

    @classmethod
    def of(cls, config: TuningConfig, engine: Engine) -> Self:
        train = config.train
        return cls(
            train.micro_batch_tokens or usual_tokens(on_cpu=engine.device.is_cpu),
            bool(train.gradient_checkpointing),
            train.gradient_checkpointing is None,
            bool(config.lora.rank and config.lora.dropout),
        )

    def start_checkpointing(self, engine: Engine) -> bool:
        """Whether that is a change, and both the settings and the model allow it."""
        if not self.may_checkpoint:
            return False
        self.may_checkpoint = False
        try:
            engine.set_checkpointing(True)
        except ConfigError:
            return False
        self.is_checkpointing = True
        return True

    def lower(self, engine: Engine, largest: int, largest_row: int, *, trains: bool) -> str | None:
        """Says what the next try has, if there is less to try. The sizes are the failed one's."""
        half = max(1, min(largest, self.micro_batch_tokens) // 2)
        can_split = largest > largest_row
        # Checkpointing costs a third more time, and keeps dropout's masks as they are.
        is_slower = half < _FEWEST_AT_SPEED[engine.device.is_cpu]
        wants_checkpointing = trains and (self.has_dropout or is_slower or not can_split)
        if wants_checkpointing and self.start_checkpointing(engine):
            return "gradient checkpointing"
        if not can_split:
            return None
        self.micro_batch_tokens = half
        return f"microbatches of up to {half:,} tokens"
