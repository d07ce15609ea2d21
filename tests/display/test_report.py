"""report.html and a comparison's page, as Chromium shows them."""

import dataclasses
import json
import shutil

import pytest
from playwright.sync_api import sync_playwright

from remotetune import compare, recipes
from remotetune.recipes.output.evaluation import ScoredRow
from remotetune.recipes.output.result import Sample
from remotetune.recipes.reporting import html_report
from tests import runs

pytestmark = pytest.mark.long

HOSTILE = (
    "</td></table><script>document.title = 'ran'</script>"
    "<img src=missing.png onerror=\"document.title = 'ran'\"> &lt;b&gt; </style>"
)


@pytest.fixture
def show():
    """Opens a file, and fails the test if the page logs anything or asks for anything."""
    events = []
    with sync_playwright() as driver:
        # No name resolves, so neither a page nor the browser itself can reach out.
        browser = driver.chromium.launch(
            executable_path=shutil.which("chromium") or pytest.fail("Install Chromium."),
            args=["--host-resolver-rules=MAP * ~NOTFOUND"],
        )

        def opened(path):
            url = path.absolute().as_uri()
            page = browser.new_page(viewport={"width": 1100, "height": 800})
            for kind in ("console", "pageerror"):
                page.on(kind, lambda event: events.append(str(event)))
            page.on("request", lambda request: request.url == url or events.append(request.url))
            page.goto(url)
            return page

        yield opened
    assert events == []


def curves(page):
    """By each chart's title, the heights of its curves' points."""
    return page.evaluate("""Object.fromEntries([...document.querySelectorAll("figure")].map(one => [
        one.querySelector("figcaption").innerText,
        [...one.querySelectorAll("polyline")].map(line => [...line.points].map(at => at.y)),
    ]))""")


def rows(page):
    return page.evaluate("""[...document.querySelectorAll("tr")].map(
        row => [...row.cells].map(cell => cell.innerText))""")


def test_a_runs_pages_show_its_figures_and_keep_its_texts_as_text(show, checkpoint, tmp_path):
    train = {"steps": 4, "batch_size": 2, "eval_every": 2, "schedule": "cosine"}
    settings = runs.settings(checkpoint("llama"), train=train, samples=[HOSTILE], sample_tokens=2)
    result = recipes.sft(**settings, output="first")
    page = show(result.report)
    assert page.title().endswith("tuned with sft")
    drawn = curves(page)
    assert [len(drawn[title][0]) for title in ("Loss", "Eval loss", "Learning rate")] == [4, 3, 4]
    # The higher a loss, the nearer its point is to the top.
    by_loss = sorted(range(4), key=lambda step: -result.history[step]["loss"])
    assert sorted(range(4), key=drawn["Loss"][0].__getitem__) == by_loss
    table = rows(page)
    assert table[table.index(["Prompt", "Before", "After"]) + 1][0] == HOSTILE
    assert ["train.steps", "4"] in table and {"Speed", "Memory"} < {row[0] for row in table}
    assert f"{result.metrics['eval_loss']:.4f} after" in page.inner_text("body")

    # No tiny model writes a script, so these answers are put in its mouth.
    said = dataclasses.replace(result, samples=[Sample(HOSTILE, HOSTILE, HOSTILE, HOSTILE)])
    config = json.loads((result.output / "config.json").read_text())
    said.metrics["confusion"] = {HOSTILE: {"b": 3}}
    worse = ScoredRow("line 2", *[HOSTILE] * 4, {"chrf": 9}, {"chrf": 5})
    (tmp_path / "said.html").write_text(html_report.as_page(said, config, [worse], ()))
    table = rows(show(tmp_path / "said.html"))
    assert ["line 2\nchrf 9 to 5", *[HOSTILE] * 4] in table
    assert table[table.index(["", HOSTILE, "b"]) + 1] == [HOSTILE, "0", "3"]
    (tmp_path / "cell.html").write_text(said._repr_html_())  # A cell has no policy to help it.
    for page in (show(tmp_path / "said.html"), show(tmp_path / "cell.html")):
        assert [HOSTILE] * 4 in rows(page)
        assert page.locator("script, img").count() == 0
    before, after = (page.locator("table.texts td").nth(n).bounding_box() for n in (1, 2))
    assert (before["y"], before["x"] < after["x"]) == (after["y"], True)

    settings["data"] |= {"system": HOSTILE, "max_length": 256}
    page = show(compare(result, recipes.sft(**settings, output="<b>second")).save("both.html"))
    assert [row[:2] for row in rows(page)][::2] == [["run", "data.system"], ["<b>second", HOSTILE]]
    assert [len(line) for line in curves(page)["Loss"]] == [4, 4]
    assert "<b>second" in page.locator(".legend").first.inner_text()
