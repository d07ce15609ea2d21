"""How large a row may be. Past these it is refused, before it can use up memory or time."""

# In characters. A context of a million tokens holds about a quarter of this.
LONGEST_ROW = 2**24
DEEPEST_NESTING = 100
MAX_MESSAGES = 10_000

TOO_LONG = f"longer than the limit of {LONGEST_ROW:,} characters for a row"
TOO_DEEP = f"nested deeper than the limit of {DEEPEST_NESTING} levels"


def is_too_deep(value: object) -> bool:
    level = [value]
    for _ in range(DEEPEST_NESTING + 1):
        holders = [item for item in level if isinstance(item, list | dict)]
        if not holders:
            return False
        level = [x for item in holders for x in (item.values() if isinstance(item, dict) else item)]
    return True
