"""Draws the README's chart from the table beside TRL in docs/performance.md."""

import re
from pathlib import Path

import matplotlib.pyplot as plt

DOCS = Path(__file__).resolve().parents[1] / "docs"

rows = re.findall(
    r"(?m)^\| `(\S+)`[^|]* \| ([\d.]+) s \| ([\d.]+) s \|", (DOCS / "performance.md").read_text()
)
plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "skerry", "font.size": 10})
figure, axes = plt.subplots(figsize=(7, 3.2), layout="constrained")
ratios = [float(theirs) / float(ours) for _, ours, theirs in rows]
bars = axes.barh([name for name, *_ in rows], ratios, color="#1f6f8b")
labels = [
    f"{ratio:.1f}  ({ours} s to {theirs} s)" for ratio, (_, ours, theirs) in zip(ratios, rows, strict=True)
]
axes.bar_label(bars, labels, padding=4)
axes.axvline(1, color="#d9822b", label="TRL")
axes.set(xlim=(0, 1.4 * max(ratios)), xlabel="times as fast as TRL, on two CPU cores")
axes.invert_yaxis()
axes.spines[["top", "right"]].set_visible(False)
axes.legend(frameon=False, loc="lower right")
figure.savefig(DOCS / "images" / "speed.svg", metadata={"Date": None, "Creator": None})
