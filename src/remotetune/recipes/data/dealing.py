"""Deals a step's rows to microbatches and dp ranks, from their lengths and what they share.

The ranks take a microbatch each and wait for the largest, so a deal costs the sum of its groups'
largest microbatches. A prefix is computed again in each microbatch that has one of its rows.
"""

import bisect
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

# The numbers of a microbatch's rows, rising.
Hand = list[int]

# Dealing the longest first takes quadratic time, and runs of so many rows are even enough.
_MOST_DEALT_SINGLY = 1024
# Rows are parted freely if what they share is under this part of their tokens.
_CHEAP_TO_REPEAT = 1 / 8


@dataclass(frozen=True)
class Rows:
    """In their trie's order, where two rows share the least that any neighbours between them do."""

    sizes: Sequence[int]
    # The tokens that each shares with the one before.
    shared: Sequence[int]

    def tokens(self, hand: Hand) -> int:
        saved = (min(self.shared[a + 1 : b + 1]) for a, b in itertools.pairwise(hand))
        return sum(self.sizes[row] for row in hand) - sum(saved)


def deal(rows: Rows, limit: int, ranks: int) -> list[list[Hand]]:
    """Groups of at most `ranks` microbatches. Only one of a single row passes `limit` tokens."""
    full = _runs(rows, limit)
    if ranks == 1 or not full:
        return [[hand] for hand in full]
    groups = -(-len(full) // ranks)
    least = bisect.bisect_left(
        range(limit), True, key=lambda size: len(_runs(rows, size)) <= groups * ranks
    )
    deals = [_runs(rows, least), full]
    if ranks < len(rows.sizes) <= _MOST_DEALT_SINGLY:
        counts = range(max(1, groups - 1), groups + 1)
        deals += [_longest_first(rows, count * ranks, limit) for count in counts]

    def cost(hands: list[Hand]) -> tuple[int, int, int]:
        sizes = sorted(map(rows.tokens, hands), reverse=True)
        return sum(sizes[::ranks]), len(sizes[::ranks]), sum(sizes)

    cheapest = min((hands for hands in deals if hands), key=cost)
    best = sorted(cheapest, key=rows.tokens, reverse=True)
    return [best[start : start + ranks] for start in range(0, len(best), ranks)]


def deal_padded(
    widths: Sequence[int], lines: Sequence[int], limit: int, ranks: int
) -> list[list[Hand]]:
    """The widest come first. They go round, since JAX pads a group's microbatches to one shape."""
    groups: list[list[Hand]] = []
    row = 0
    while row < len(widths):
        hands: list[Hand] = [[] for _ in range(ranks)]
        room = [limit // widths[row]] * ranks
        for rank in itertools.cycle(range(ranks)):
            if row == len(widths) or (hands[rank] and lines[row] > room[rank]):
                break
            hands[rank].append(row)
            room[rank] -= lines[row]
            row += 1
        groups.append([hand for hand in hands if hand])
    return groups


def _runs(rows: Rows, limit: int) -> list[Hand]:
    """Neighbours, as many as fit. That repeats the fewest tokens, and may leave ranks uneven."""
    hands: list[Hand] = []
    held = 0
    for row, (size, shared) in enumerate(zip(rows.sizes, rows.shared, strict=True)):
        held += size - shared
        if not hands or held > limit:
            hands.append([])
            held = size
        hands[-1].append(row)
    return hands


def _longest_first(rows: Rows, count: int, limit: int) -> list[Hand]:
    """Each branch goes to the hand that it leaves smallest. Empty if they do not fit."""
    common = min(rows.shared[1:])
    even = common + (rows.tokens(list(range(len(rows.sizes)))) - common) / count
    branches = sorted(_branches(rows, common, min(even, limit)), key=lambda one: -one[0])
    hands: list[Hand] = [[] for _ in range(count)]
    sizes, links = np.zeros(count, np.int64), np.asarray(rows.shared)
    # The most that each row shares with any row of each hand.
    present = np.zeros((count, len(links)), np.int64)
    for size, branch in branches:
        first, last = branch[0], branch[-1]
        grown = sizes + size - present[:, first]
        best = int(grown.argmin())
        if hands[best] and grown[best] > limit:
            return []
        hands[best] += branch
        sizes[best] = grown[best]
        before, after = present[best, :first][::-1], present[best, last + 1 :]
        np.maximum(before, np.minimum.accumulate(links[first:0:-1]), out=before)
        np.maximum(after, np.minimum.accumulate(links[last + 1 :]), out=after)
    return [sorted(hand) for hand in hands if hand]


def _branches(rows: Rows, common: int, largest: float) -> Iterator[tuple[int, Hand]]:
    """Subtrees whose rows are worth keeping together, each with its tokens."""
    left = [list(range(len(rows.sizes)))]
    while left:
        branch = left.pop()
        size = rows.tokens(branch)
        trunk = min((rows.shared[row] for row in branch[1:]), default=None)
        if trunk is None or (size <= largest and trunk - common > _CHEAP_TO_REPEAT * size):
            yield size, branch
            continue
        cuts = [0, *(n for n, row in enumerate(branch) if n and rows.shared[row] == trunk), None]
        left += [branch[start:stop] for start, stop in itertools.pairwise(cuts)]
