"""What a GRPO run tells of its rewards: metrics, groups for the report, and that it is stuck."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Self

from remotetune.recipes.data.tokens import Example
from remotetune.recipes.messages.notices import notice
from remotetune.recipes.models.tensors import Tensor
from remotetune.recipes.output.evaluation import Group, ShownCompletion
from remotetune.recipes.output.metrics import Metrics, finite
from remotetune.recipes.output.verdict import TO_VARY_REWARDS
from remotetune.recipes.scoring.built_in import text_of
from remotetune.recipes.scoring.calls import Completion, Question
from remotetune.recipes.scoring.rewards import Scored, mean_of, spread_of
from remotetune.recipes.tasks.experience import Experience

_GROUPS_SHOWN = 2
_COMPLETIONS_SHOWN = 16
# So many in a row that teach nothing are no longer chance.
_IDLE_BATCHES, _IDLE_GROUPS = 2, 6
# A line of metrics.jsonl has these besides.
_TAKEN = ("step", "loss", "kl", "learning_rate", "grad_norm", "loss_scale", "skipped", "elapsed")


def metrics(
    scored: Scored, groups: int, examples: Sequence[Example], are_cut: Sequence[bool]
) -> Metrics:
    spreads = map(spread_of, scored.totals.reshape(groups, -1))
    ours = {
        "reward": mean_of(scored.totals),
        "reward_std": spread_of(scored.totals),
        **{f"reward_{name}": mean_of(values) for name, values in scored.by_name.items()},
        "equal_rewards_share": statistics.fmean(not spread for spread in spreads),
        "completion_length": statistics.fmean(example.labels for example in examples),
        "truncated_share": statistics.fmean(are_cut),
    }

    def free(name: str) -> str:
        is_taken = name in ours or name in _TAKEN or name.startswith("eval_")
        return f"logged_{name}" if is_taken else name

    return ours | {free(name): value for name, value in scored.logged.items()}


@dataclass
class RewardLog:
    # Some of the first batch, and then of the latest.
    groups: list[Group] = field(default_factory=list)
    idle_batches: int = 0
    idle_groups: int = 0
    has_warned: bool = False

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> Self:
        return cls(list(map(Group.from_json, stored.pop("groups"))), **stored)

    def add(
        self,
        step: int,
        questions: Sequence[Question],
        completions: Sequence[Completion],
        scored: Scored,
        advantages: Tensor,
        learned: Experience,
    ) -> None:
        size = learned.settings.num_generations

        def shown(number: int) -> ShownCompletion:
            one = completions[number]
            turns = one.value if one.whole is None else one.whole
            each = [turns] if isinstance(turns, str) else [[turn] for turn in turns]
            figures = finite({"reward": scored.totals[number], "advantage": advantages[number]})
            figures |= {f"reward_{k}": values[number] for k, values in scored.by_name.items()}
            extras = {k: v[number] for k, v in scored.extras.items() if len(v) == len(completions)}
            return ShownCompletion("\n\n".join(map(text_of, each)), figures, extras)

        starts = range(0, len(questions), size)[:_GROUPS_SHOWN]
        self.groups = [group for group in self.groups if group.step == 1 != step] + [
            Group(
                step,
                questions[n].prompt.shown,
                list(map(shown, range(n, n + size)[:_COMPLETIONS_SHOWN])),
            )
            for n in starts
        ]
        is_idle = not advantages.any() or not learned.examples
        self.idle_batches = is_idle * (self.idle_batches + 1)
        self.idle_groups = is_idle * (self.idle_groups + len(questions) // size)
        if self.idle_batches >= _IDLE_BATCHES and self.idle_groups >= _IDLE_GROUPS:
            self._warn(step, learned, are_equal=not advantages.any())

    def _warn(self, step: int, learned: Experience, *, are_equal: bool) -> None:
        if self.has_warned:
            return
        self.has_warned = True
        cut, limit = learned.metrics["truncated_share"], learned.settings.max_completion_length
        why = "the completions got equal rewards" if are_equal else "all that differed was cut off"
        longer = f" {cut:.0%} were cut off at {limit} tokens, so raise grpo.max_completion_length."
        notice(
            f"Warning: by step {step}, in {self.idle_groups} groups in a row {why}, so nothing is "
            f"learned.{longer * (cut >= 0.5)}{f' {TO_VARY_REWARDS}' * are_equal}"
        )
