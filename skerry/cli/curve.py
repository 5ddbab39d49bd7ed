"""A curve drawn in ASCII, which any terminal and any log can show."""

from collections.abc import Mapping
from math import isfinite
from statistics import fmean

_ROWS = 10


def draw_curve(series: Mapping[str, Mapping[int, float]], width: int) -> list[str]:
    """`series` maps a mark to its values by step. Steps that share a column give their mean.

    A later series is drawn over an earlier one. Fewer than two steps give no lines.
    """
    finite = {mark: {s: v for s, v in values.items() if isfinite(v)} for mark, values in series.items()}
    steps = {step for values in finite.values() for step in values}
    if len(steps) < 2:
        return []
    first, last = min(steps), max(steps)
    columns = max(20, min(width - 12, 2 * (last - first) + 1))  # the labels take the rest
    cells: dict[tuple[str, int], list[float]] = {}
    for mark, values in finite.items():
        for step, value in values.items():
            cells.setdefault((mark, round((step - first) / (last - first) * (columns - 1))), []).append(value)
    means = {cell: fmean(values) for cell, values in cells.items()}
    low, high = min(means.values()), max(means.values())
    rows = [[" "] * columns for _ in range(_ROWS if high > low else 1)]
    for (mark, column), mean in means.items():
        rows[round((high - mean) / (high - low) * (_ROWS - 1)) if high > low else 0][column] = mark
    labels = {0: figure(high), len(rows) - 1: figure(low)}
    return [
        *(f"{labels.get(number, ''):>10} |{''.join(row)}".rstrip() for number, row in enumerate(rows)),
        f"{'':>10} +{'-' * columns}",
        f"{'step':>10}  {first} {last:>{columns - len(str(first)) - 1}}",
    ]


def figure(value: float | None, sign: str = "") -> str:
    """Three decimals, or powers of ten where those would show too many digits or none."""
    if value is None:
        return "none"
    return format(value, sign + (".3f" if value == 0 or 0.001 <= abs(value) < 10_000 else ".1e"))
