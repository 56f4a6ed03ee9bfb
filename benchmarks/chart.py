"""Draws the speed results."""

import matplotlib
from matplotlib.figure import Figure


def draw(rows, path):
    matplotlib.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "cuprum"})
    figure = Figure(figsize=(7.5, 0.8 + 0.22 * len(rows)), layout="constrained")
    axes = figure.subplots()
    labels = [f"{row['workload']} ({row['against']})" for row in rows]
    axes.barh(labels, [row["ratio"] for row in rows], color="#b87333")
    for label, row in zip(labels, rows, strict=True):
        axes.text(row["ratio"], label, f" {row['ratio']:.2f}", va="center")
    axes.axvline(1, color="grey", linewidth=0.8, linestyle=":")
    axes.margins(x=0.1)
    axes.invert_yaxis()
    axes.set_xlabel("cuprum's time over the peer's (shorter is better)")
    figure.savefig(path, metadata={"Date": None, "Creator": None})
