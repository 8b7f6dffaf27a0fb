"""Draws the README's chart of each network's lead over the quickest Ethos-U."""

from collections.abc import Mapping
from pathlib import Path

import matplotlib
import numpy as np
from matplotlib.figure import Figure


def draw(leads: Mapping[str, Mapping[int, float]], path: Path) -> None:
    """Writes the chart. `leads` holds the Ethos-U's cycles divided by ours, by network and by bit width."""
    figure = Figure(figsize=(7.5, 4.2), layout="constrained")
    axes = figure.subplots()
    widths, places = list(next(iter(leads.values()))), np.arange(len(leads))
    height = 0.8 / len(widths)
    for index, bits in enumerate(widths):
        lengths = [lead[bits] for lead in leads.values()]
        bars = axes.barh(places + index * height, lengths, height, label=f"bitdial at {bits} bits")
        axes.bar_label(bars, fmt="{:.2f}x", padding=3, fontsize=8)
    axes.axvline(1, color="grey", linestyle=":", zorder=0, label="Ethos-U at 8 bits")
    axes.set_yticks(places + (0.8 - height) / 2, list(leads))
    axes.invert_yaxis()
    axes.xaxis.set_major_formatter("{x:g}x")
    axes.set_xlabel("Cycles of the quickest Ethos-U with 256 MACs (estimated), divided by the RTL's")
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside upper center", ncols=len(widths) + 1, frameon=False)
    with matplotlib.rc_context({"svg.hashsalt": "bitdial", "svg.fonttype": "none"}):
        figure.savefig(path, metadata={"Date": None} if path.suffix == ".svg" else None)
