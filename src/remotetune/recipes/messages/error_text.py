"""What another library's error says, short enough to quote in one of ours."""

_LONGEST = 300


def first_line(error: BaseException) -> str:
    """For a library that follows the cause with a trace or with advice of its own."""
    return (str(error).strip() or type(error).__name__).splitlines()[0][:_LONGEST]


def in_one_line(error: BaseException) -> str:
    return (" ".join(str(error).split()) or type(error).__name__)[:_LONGEST]
