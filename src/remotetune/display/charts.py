"""Line charts as inline SVG, which needs no script in a browser and no library here."""

import itertools
from collections.abc import Iterator, Mapping

from markupsafe import Markup

from remotetune.display import html
from remotetune.display.scales import Curves, Scale, axes_of, downsampled
from remotetune.display.text import one_line

_WIDTH, _HEIGHT = 420, 230
_LEFT, _RIGHT, _TOP, _BOTTOM = 58, 16, 10, 36
# Okabe and Ito's colours, which most colour-blind readers can tell apart.
_COLORS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#888888")
_DASHES = ("none", "6 3", "2 3")
_POINTS_IN_ALL = 4000
_MAX_POINTS = 600
_MAX_DOTS = 30


def chart(title: str, curves: Curves) -> Markup:
    """Empty if no curve has a point. A curve keeps its colour whether or not the others have."""
    if not any(curves.values()):
        return Markup()
    x_axis, y_axis = axes_of(curves)
    most = min(_MAX_POINTS, max(50, _POINTS_IN_ALL // len(curves)))
    drawn = [(n, name, curve) for n, (name, curve) in enumerate(curves.items()) if curve]
    shapes = [
        *_axes(x_axis, y_axis),
        *(_line(n, curve, x_axis, y_axis, most) for n, _, curve in drawn),
    ]
    legend = [_key(n, ("━━", "╍╍", "┉┉")[_dash(n)], name) for n, name, _ in drawn]
    return _figure(title, _HEIGHT, shapes, legend if len(curves) > 1 else [])


def shares(title: str, parts: Mapping[str, int], limit: int | None) -> Markup:
    """The parts end to end in one bar, and a frame around as much as the limit allows."""
    scale = (_WIDTH - 2) / max(sum(parts.values()), limit or 0, 1)
    starts = itertools.accumulate(parts.values(), initial=0)
    shapes = [
        f'<rect x="{1 + start * scale:.1f}" y="6" width="{count * scale:.1f}" height="20" '
        f'fill="{_color(n)}"/>'
        for n, (start, count) in enumerate(zip(starts, parts.values(), strict=False))
    ]
    if limit:
        frame = f'x="1" y="2" width="{limit * scale:.1f}" height="28"'
        shapes.append(f'<rect {frame} fill="none" stroke="currentColor"/>')
    return _figure(title, 32, shapes, [_key(n, "■", name) for n, name in enumerate(parts)])


def row(*charts: Markup) -> Markup:
    return Markup('<div class="charts">{}</div>').format(Markup().join(charts))


def _key(number: int, sign: str, name: str) -> Markup:
    key = Markup('<span><b style="color: {}">{}</b> {}</span>')
    return key.format(_color(number), sign, one_line(name))


def _figure(title: str, height: int, shapes: list[str], legend: list[Markup]) -> Markup:
    """The shapes hold numbers only."""
    return Markup(
        '<figure>{}<svg viewBox="0 0 {} {}" role="img" aria-label="{}" font-size="11" '
        'fill="currentColor">{}</svg><div class="legend">{}</div></figure>'
    ).format(
        html.element("figcaption", title),
        _WIDTH,
        height,
        title,
        Markup("".join(shapes)),
        Markup(" ").join(legend),
    )


def _axes(x_axis: Scale, y_axis: Scale) -> Iterator[str]:
    for tick in y_axis.ticks:
        y = _y(y_axis, tick)
        yield f'<path d="M{_LEFT} {y}H{_WIDTH - _RIGHT}" stroke="#8884"/>'
        yield f'<text x="{_LEFT - 6}" y="{y}" dy="4" text-anchor="end">{tick:.6g}</text>'
    below = _HEIGHT - _BOTTOM + 16
    for tick in x_axis.ticks:
        yield f'<text x="{_x(x_axis, tick)}" y="{below}" text-anchor="middle">{tick:,.0f}</text>'
    middle = (_LEFT + _WIDTH - _RIGHT) // 2
    yield f'<text x="{middle}" y="{below + 15}" text-anchor="middle" opacity=".7">step</text>'


def _line(number: int, curve: Mapping[int, float], x_axis: Scale, y_axis: Scale, most: int) -> str:
    places = [(_x(x_axis, step), _y(y_axis, value)) for step, value in downsampled(curve, most)]
    points, color = " ".join(f"{x},{y}" for x, y in places), _color(number)
    dots = (f'<circle cx="{x}" cy="{y}" r="2.2" fill="{color}"/>' for x, y in places)
    return (
        f'<polyline points="{points}" fill="none" stroke="{color}" stroke-width="1.6" '
        f'stroke-linejoin="round" stroke-dasharray="{_DASHES[_dash(number)]}"/>'
        + ("".join(dots) if len(places) <= _MAX_DOTS else "")
    )


def _color(number: int) -> str:
    return _COLORS[number % len(_COLORS)]


def _dash(number: int) -> int:
    return number // len(_COLORS) % len(_DASHES)


def _x(scale: Scale, value: float) -> float:
    return round(_LEFT + scale.fraction(value) * (_WIDTH - _LEFT - _RIGHT), 1)


def _y(scale: Scale, value: float) -> float:
    return round(_HEIGHT - _BOTTOM - scale.fraction(value) * (_HEIGHT - _TOP - _BOTTOM), 1)
