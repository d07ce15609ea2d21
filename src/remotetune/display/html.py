"""The pieces of a page or of a cell's output. Whatever is not `Markup` is escaped on its way in."""

from collections.abc import Sequence

from markupsafe import Markup

from remotetune.display.text import Rows, as_text

# Greys are translucent and text inherits its colour, which suits light and dark themes alike.
_STYLE = Markup("""<style>
.remotetune { font-family: system-ui, sans-serif; line-height: 1.4; }
.remotetune table { border-collapse: collapse; margin: .6em 0; table-layout: auto; }
.remotetune table tr th, .remotetune table tr td { text-align: left; vertical-align: top;
  padding: .3em .8em; border-bottom: 1px solid #8884; white-space: pre-wrap;
  overflow-wrap: break-word; max-width: 44em; unicode-bidi: isolate; }
.remotetune table.texts { width: 100%; table-layout: fixed; }
.remotetune pre { white-space: pre-wrap; overflow-wrap: anywhere; }
.remotetune summary { cursor: pointer; }
.remotetune .scrolls { overflow-x: auto; }
.remotetune .run progress { width: 14em; margin-right: .5em; }
.remotetune .charts { display: grid; gap: .5em 1.5em;
  grid-template-columns: repeat(auto-fit, minmax(min(320px, 100%), 1fr)); }
.remotetune figure { margin: .6em 0; max-width: 520px; }
.remotetune figcaption { font-weight: 600; text-align: left; }
.remotetune figure svg { width: 100%; height: auto; }
.remotetune .legend span { margin-right: 1em; font-size: .9em; display: inline-block; }
.remotetune .tiles { display: flex; flex-wrap: wrap; gap: .6em; margin: .8em 0; }
.remotetune .tiles div { padding: .5em .9em; border-radius: 6px; background: #8881; }
.remotetune .tiles small { display: block; opacity: .7; }
</style>""")

# The policy holds even if something were to escape its escaping.
_PAGE = Markup("""<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta name="color-scheme" content="light dark">
<meta http-equiv="Content-Security-Policy"
  content="default-src 'none'; style-src 'unsafe-inline'; img-src data:">
<link rel="icon" href="data:,">
<title>{title}</title>
<body style="max-width: 1100px; margin: 1.5em auto; padding: 0 1em; font-size: 15px">
{body}
</body>
</html>
""")


def fragment(*parts: Markup) -> str:
    """For a notebook, whose MathJax would otherwise typeset what is between dollar signs."""
    frame = Markup('<div class="remotetune tex2jax_ignore mathjax_ignore">{}{}</div>')
    return str(frame.format(_STYLE, Markup("\n").join(parts)))


def page(title: str, *parts: Markup) -> str:
    body = Markup(fragment(element("h1", title), *parts))
    return str(_PAGE.format(title=as_text(title), body=body))


def element(tag: str, text: object) -> Markup:
    return Markup("<{0}>{1}</{0}>").format(tag, as_text(str(text)))


def table(rows: Rows, header: Sequence[object] = (), *, of_texts: bool = False) -> Markup:
    """A row's first cell is its heading, unless the rows are texts, which share the width."""
    lines = [[element("th", cell) for cell in header]] if header else []
    for first, *others in rows:
        lines.append(
            [element("td" if of_texts else "th", first), *(element("td", one) for one in others)]
        )
    body = Markup("\n").join(Markup("<tr>{}</tr>").format(Markup().join(line)) for line in lines)
    frame = Markup('<div class="scrolls"><table class="{}">{}</table></div>')
    return frame.format("texts" * of_texts, body)


def tiles(figures: Sequence[tuple[str, str]]) -> Markup:
    each = (element("small", name) + element("b", value) for name, value in figures)
    return Markup('<div class="tiles">{}</div>').format(
        Markup().join(map(Markup("<div>{}</div>").format, each))
    )


def folded(title: str, content: Markup) -> Markup:
    return Markup("<details>{}{}</details>").format(element("summary", title), content)
