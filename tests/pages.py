"""Reads the manual's pages: their examples, links and anchors."""

import re
import shlex
import textwrap
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/**/*.md"))]

_FENCE = re.compile(
    r"^(?:[ ]*<!-- (?P<mark>not run|file): (?P<value>\S.*?) -->\n+)?"
    r"(?P<fence>[ ]*`{3,})(?P<language>\w*).*\n(?P<text>(?s:.*?))^(?P=fence)$",
    re.MULTILINE,
)
_LANGUAGES = {"py": "python", "bash": "sh", "shell": "sh", "zsh": "sh"}
_SUBSTITUTION = re.compile(r"""(?:(\w+)=)?"?[$<]\(([^()]*)\)"?""")


@dataclass(frozen=True)
class Block:
    line: int
    language: str
    text: str
    # From `<!-- not run: REASON -->` on the line before the fence.
    excuse: str | None
    # From `<!-- file: NAME -->`: the page's later blocks find the text in this file.
    file: str | None


@dataclass(frozen=True)
class Command:
    """`VARIABLE=value remotetune WORDS < stdin > stdout`, or `capture=$(remotetune WORDS)`."""

    words: list[str]
    variables: dict[str, str]
    stdin: str | None = None
    stdout: str | None = None
    capture: str | None = None


def blocks(page):
    found = []
    for match in _FENCE.finditer(page):
        marks = {match["mark"]: match["value"]}
        found.append(
            Block(
                line=page.count("\n", 0, match.start("fence")) + 1,
                language=_LANGUAGES.get(match["language"], match["language"]),
                text=textwrap.dedent(match["text"]),
                excuse=marks.get("not run"),
                file=marks.get("file"),
            )
        )
    return found


def commands(script):
    """Only remotetune's own. No shell sees a script, so that no other program can start."""
    found = []
    for line in script.replace("\\\n", " ").splitlines():
        for capture, inner in _SUBSTITUTION.findall(line):
            found += _commands_of(inner, capture or None)
        found += _commands_of(_SUBSTITUTION.sub("", line), None)
    return found


def _commands_of(line, capture):
    lexer = shlex.shlex(line, posix=True, punctuation_chars=True)
    lexer.whitespace_split = True
    parts = [[]]
    for word in lexer:
        if word in ("|", "||", "&", "&&", ";"):
            parts.append([])
        else:
            parts[-1].append(word)
    for words in parts:
        variables, files = {}, {}
        while words and (assigned := re.fullmatch(r"(\w+)=(.*)", words[0])):
            variables[assigned[1]] = assigned[2]
            del words[0]
        if words[1:2] == ["-m"]:
            del words[:2]
        if not words or Path(words[0]).name != "remotetune":
            continue
        while len(words) > 2 and words[-2] in ("<", ">", ">>"):
            files[words[-2][0]] = words[-1]
            del words[-2:]
        yield Command(words[1:], variables, files.get("<"), files.get(">"), capture)


def prose(page):
    return _FENCE.sub("", page)


def links(page):
    """Those without a scheme, as (path, anchor)."""
    targets = re.findall(r"\]\(([^)\s]+)\)", prose(page))
    return [target.partition("#")[::2] for target in targets if not re.match(r"\w+:", target)]


def anchors(page):
    """As GitHub makes them from the headings."""
    titles = re.findall(r"^#+ (.+)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}
