"""A curve as an SVG image, for a page that can hold nothing but Markdown."""

import math
from collections.abc import Mapping, Sequence
from html import escape
from statistics import fmean

Curve = Sequence[tuple[float, float]]  # steps and values

_WIDTH, _HEIGHT, _LEFT, _RIGHT, _TOP, _BOTTOM = 720, 250, 52, 700, 36, 212
_COLOURS = ("#2563eb", "#ea580c", "#16a34a", "#9333ea", "#db2777", "#0891b2")
_POINTS = 200


def thinned(curve: Curve) -> Curve:
    """Means of neighbouring steps, so that a week's curve is as small as an hour's."""
    finite = [point for point in curve if math.isfinite(point[1])]
    size = max(1, math.ceil(len(finite) / _POINTS))
    parts = [finite[start : start + size] for start in range(0, len(finite), size)]
    return [(fmean(step for step, _ in part), fmean(value for _, value in part)) for part in parts]


def chart(curves: Mapping[str, Curve], steps: int) -> str:
    """The first curve is a line, and the others are dots. Nothing if there is no value."""
    curves = {name: thinned(curve) for name, curve in curves.items()}
    if not (values := [value for curve in curves.values() for _, value in curve]):
        return ""
    levels = _ticks(min(values), max(values))
    steps = max(steps, *(math.ceil(curve[-1][0]) for curve in curves.values() if curve))

    def x(step: float) -> float:
        return round(_LEFT + (_RIGHT - _LEFT) * step / steps, 1)

    def y(value: float) -> float:
        return round(_BOTTOM - (_BOTTOM - _TOP) * (value - levels[0]) / (levels[-1] - levels[0]), 1)

    shapes = [f'<text x="{(_LEFT + _RIGHT) / 2}" y="{_HEIGHT - 4}" text-anchor="middle">step</text>']
    for level in levels:
        shapes.append(f'<path d="M{_LEFT} {y(level)}H{_RIGHT}" stroke="#888" opacity=".25"/>')
        shapes.append(f'<text x="{_LEFT - 8}" y="{y(level) + 4}" text-anchor="end">{level:.4g}</text>')
    for step in (round(tick) for tick in _ticks(0, max(steps, 5)) if tick <= steps):
        shapes.append(f'<text x="{x(step)}" y="{_BOTTOM + 18}" text-anchor="middle">{step}</text>')
    legend = []
    for index, (name, curve) in enumerate(curves.items()):
        colour, points = _COLOURS[index % len(_COLOURS)], [(x(step), y(value)) for step, value in curve]
        if index == 0 and len(points) > 1:
            line = " ".join(f"{across},{down}" for across, down in points)
            shapes.append(f'<polyline points="{line}" fill="none" stroke="{colour}" stroke-width="2"/>')
        else:
            shapes += [
                f'<circle cx="{across}" cy="{down}" r="4" fill="{colour}"/>' for across, down in points
            ]
        legend += [f'<tspan fill="{colour}" dx="16">&#9679; {escape(name)}</tspan>'] if points else []
    shapes.append(f'<text x="{_LEFT - 16}" y="18">{"".join(legend)}</text>')
    style = f'width="{_WIDTH}" height="{_HEIGHT}" font-family="sans-serif" font-size="13" fill="#777"'
    return f'<svg xmlns="http://www.w3.org/2000/svg" {style}>{"".join(shapes)}</svg>'


def _ticks(low: float, high: float) -> list[float]:
    """A few round numbers that enclose the range."""
    high = max(high, low + 1e-3 * max(1, abs(low)))
    power = 10.0 ** math.floor(math.log10((high - low) / 6))
    gap = next(power * factor for factor in (1, 2, 5, 10, 20) if (high - low) / (power * factor) <= 6)
    return [index * gap for index in range(math.floor(low / gap), math.ceil(high / gap) + 1)]
