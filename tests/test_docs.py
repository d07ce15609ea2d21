"""The manual's examples run, its links lead somewhere, and what it quotes is the code's."""

import ast
import os
import re
import runpy
from pathlib import Path
from types import SimpleNamespace

import pytest

import remotetune
from remotetune import errors, recipes, targets
from remotetune.execution.host.system import warm_pool
from remotetune.recipes.config.tuning_config import setting_fields
from tests import pages, reader

TEXTS = {str(page.relative_to(pages.ROOT)): page.read_text("utf-8") for page in pages.PAGES}
EXAMPLES = {
    name: [
        block
        for block in pages.blocks(text)
        if block.file
        or block.language == "python"
        or (block.language == "sh" and pages.commands(block.text))
    ]
    for name, text in TEXTS.items()
}
_ACCOUNTS = ("HF_TOKEN", "AWS_", "GOOGLE_", "RAY_", "MLFLOW_TRACKING_", "WANDB_API_", "WANDB_BASE_")


@pytest.fixture(scope="module")
def shared_home(tmp_path_factory):
    """The pages share their warm workers, since a start costs more than a page's training."""
    folder = tmp_path_factory.mktemp("manual")
    yield folder
    warm_pool.dismiss(folder, with_chips=False)


@pytest.fixture
def follower(shared_home, checkpoint, monkeypatch):
    """Reads in a scratch folder, with no account, no hub and no target but this machine."""
    for name in [name for name in os.environ if name.startswith(_ACCOUNTS)]:
        monkeypatch.delenv(name)
    for name, value in {
        "REMOTETUNE_HOME": shared_home,
        "REMOTETUNE_TARGET": "simulate",
        "REMOTETUNE_KEEP_WARM": 120,
        "REMOTETUNE_SAMPLE_TOKENS": 4,
        "REMOTETUNE_ENV__WANDB_MODE": "offline",  # Or a tracked run would need its own worker.
        "HF_HOME": shared_home / "hub",
        "HF_HUB_OFFLINE": 1,
    }.items():
        monkeypatch.setenv(name, str(value))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("remotetune.execution.targets._schemes", lambda: [])
    reader.write_files(checkpoint)
    return reader.Reader(checkpoint)


@pytest.mark.long
@pytest.mark.filterwarnings("ignore:capture_env_vars names")
@pytest.mark.parametrize("name", [name for name, found in EXAMPLES.items() if found])
def test_a_pages_examples_run(name, follower):
    for block in EXAMPLES[name]:
        try:
            (reader.parse if block.excuse else follower.follow)(block)
        except Exception as error:
            error.add_note(f"In the example at {name}:{block.line}")
            raise


def test_blocks_and_commands_are_found_however_they_are_written():
    page = """
1. Indented:

   <!-- not run: a reason -->
   ```python
   x = 1
   ```

```bash
pip install remotetune  # not a command of ours
A=1 python -m remotetune tune \\
    --data "a b.csv" > out.txt && remotetune predict < in.txt | head
ID=$(.venv/bin/remotetune run --detach a.py)
```
"""
    python, script = pages.blocks(page)
    assert python == pages.Block(5, "python", "x = 1\n", "a reason", None)
    assert (script.language, script.excuse) == ("sh", None)
    assert pages.commands(script.text) == [
        pages.Command(["tune", "--data", "a b.csv"], {"A": "1"}, stdout="out.txt"),
        pages.Command(["predict"], {}, stdin="in.txt"),
        pages.Command(["run", "--detach", "a.py"], {}, capture="ID"),
    ]


@pytest.mark.parametrize(
    ("language", "text", "is_run", "error"),
    [
        ("python", "import asyncio\nawait asyncio.sleep(0)\n1 / 0", True, "division by zero"),
        ("python", "data = 'https://example.invalid/a.csv'", True, "has no stand-in"),
        ("sh", "remotetune data missing.csv", True, "exited with 2"),
        ("python", "def f(:", False, "invalid syntax"),
        ("sh", "remotetune jobs --no-such-flag", False, "remotetune jobs"),
        ("sh", "remotetune tune --train.stpes 1", False, "remotetune tune"),
    ],
)
def test_a_wrong_example_fails(follower, language, text, is_run, error):
    with pytest.raises(Exception, match=error):
        (follower.follow if is_run else reader.parse)(pages.Block(1, language, text, None, None))


def test_links_and_anchors_resolve():
    broken = []
    for page in [*pages.PAGES, pages.ROOT / "recipes/README.md"]:
        for path, anchor in pages.links(page.read_text("utf-8")):
            to = page.parent / (path or page.name)
            if not to.exists() or (anchor and anchor not in pages.anchors(to.read_text("utf-8"))):
                broken.append(f"{page.name}: {path}#{anchor}")
    assert broken == []


def test_the_settings_that_the_pages_name_exist():
    known = setting_fields()
    sections = "|".join({name.partition(".")[0] for name in known if "." in name})
    pattern = re.compile(rf"`(?:--)?((?:{sections})\.(?!py\b|tar\b|jsonl?\b|csv\b)\w+)[`. =]")
    named = {(name, key) for name, text in TEXTS.items() for key in pattern.findall(text)}
    assert ("docs/sharding.md", "train.save_every") in named
    assert {(name, key) for name, key in named if key not in known} == set()


@pytest.mark.parametrize("name", ["CONTRIBUTING.md", "docs/architecture.md"])
def test_the_source_files_that_a_page_names_exist(name):
    folders = ("src", "tests", "docs", "benchmarks")
    files = [f"/{path}" for top in folders for path in Path(pages.ROOT, top).rglob("*.py")]
    # Of the files that a contributor is shown how to add, only the folder exists.
    text = re.sub(r"\b(rated|docker)\.py", "__init__.py", TEXTS[name])
    named = set(re.findall(r"(?<![\w/*])[\w/]+\.py\b", text))
    assert named
    assert {one for one in named if not any(file.endswith(f"/{one}") for file in files)} == set()


@pytest.fixture(scope="module")
def generator():
    return SimpleNamespace(**runpy.run_path(str(pages.ROOT / "docs/generate.py")))


@pytest.mark.parametrize("name", ["settings", "api"])
def test_a_generated_page_is_current(name, generator):
    written = getattr(generator, f"{name}_page")()
    assert TEXTS[f"docs/{name}.md"] == written, "Run: python docs/generate.py"


def test_every_public_name_has_a_docstring(generator):
    public = dict(generator.public_errors())
    for module in (remotetune, recipes, targets):
        for name, one in generator.public_objects(module):
            public |= {name: one, **dict(generator.public_members(name, one))}
    assert {"run_tuning.map", "Job.result", "recipes.merge", "DataError"} <= public.keys()
    assert [name for name, one in public.items() if not generator.docstring(one)] == []


def test_the_errors_page_quotes_the_sources_messages():
    """A line of a `text` block is `Class: fixed words ... more fixed words`, or has no class."""
    quoted = [block for block in pages.blocks(TEXTS["docs/errors.md"]) if block.language == "text"]
    strings = "\0".join(_strings_of_the_source())
    stale = []
    for line in (line for block in quoted for line in block.text.splitlines()):
        kind, message = re.fullmatch(r"(?:(\w+(?:Error|Warning)): )?(.*)", line).groups()
        stale += [kind] if kind and not hasattr(errors, kind) else []
        stale += [words for words in message.split("...") if words.strip() not in strings]
    assert quoted
    assert stale == []


def _strings_of_the_source():
    for path in Path(pages.ROOT, "src").rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.Constant) and isinstance(node.value, str):
                yield node.value
