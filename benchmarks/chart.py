"""Draws the speed results."""

import matplotlib
from matplotlib.figure import Figure


def draw(rows, path):
    matplotlib.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "cuprum"})
    figure = Figure(figsize=(7.5, 3.8), layout="constrained")
    axes = figure.subplots()
    labels = [f"{row['workload']} ({row['against']})" for row in rows]
    axes.barh(labels, [row["ratio"] for row in rows], color="#b87333", label="measured")
    axes.scatter([row["goal"] for row in rows], labels, marker="|", s=300, c="black", label="goal")
    for label, row in zip(labels, rows, strict=True):
        axes.text(0.01, label, f"{row['ratio']:.2f}", va="center", color="white")
    axes.axvline(1, color="grey", linewidth=0.8, linestyle=":")
    axes.invert_yaxis()
    axes.set_xlabel("cuprum's time over the peer's (shorter is better)")
    axes.legend(loc="center right", markerscale=0.6)
    figure.savefig(path, metadata={"Date": None, "Creator": None})
