"""Collects bad rows, to report the first several at once or to count them as skipped."""

from dataclasses import dataclass, field

from remotetune.errors import DataError

_SHOWN = 5
# Past this many, more reading would only delay the refusal.
_MAX_COUNTED = 1000
_LONGEST = 300


@dataclass
class BadRows:
    # Of the file or the dataset.
    name: str
    skips: bool
    count: int = 0
    first: list[str] = field(default_factory=list)
    remedy: str = "Fix or remove them."

    def add(self, problem: str) -> None:
        self.count += 1
        if self.count <= _SHOWN:
            self.first.append(problem[:_LONGEST])
        if self.count == _MAX_COUNTED and not self.skips:
            raise self._refusal(f"at least {self.count:,} bad rows")

    def finish(self, total: int) -> list[str]:
        """Refuses, or gives the notice that rows are skipped."""
        if not self.count:
            return []
        if not self.skips or self.count == total:
            raise self._refusal(f"{self.count:,} bad row(s) of {total:,}", self.count < total)
        return [f"{self.count:,} bad row(s) of {total:,} in {self.name} are skipped:{self._listed}"]

    @property
    def _listed(self) -> str:
        return "".join(f"\n  {problem}" for problem in self.first)

    def _refusal(self, amount: str, has_good_rows: bool = True) -> DataError:
        way_out = " To go on without them, set data.skip_bad_rows." * has_good_rows
        return DataError(f"{self.name} has {amount}:{self._listed}\n  {self.remedy}{way_out}")
