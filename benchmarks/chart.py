"""Draw docs/speed.svg from the first table of docs/benchmarks.md.

python benchmarks/chart.py
"""

from itertools import dropwhile, takewhile
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

DOCS = Path(__file__).parents[1] / "docs"


def main():
    lines = (DOCS / "benchmarks.md").read_text(encoding="utf-8").splitlines()
    _, _, *table = takewhile(bool, dropwhile(lambda line: not line.startswith("|"), lines))
    rows = [[cell.strip() for cell in line.strip("|").split("|")] for line in reversed(table)]
    names, ratios, goals = ([row[column].split(",")[0] if column else row[0] for row in rows] for column in (0, -2, -1))
    figure = Figure((7, 4), layout="constrained")
    axes = figure.subplots()
    axes.barh(names, list(map(float, ratios)), label="measured")
    axes.scatter(list(map(float, goals)), names, marker="|", s=250, color="black", label="goal")
    axes.axvline(1, color="grey", linewidth=0.8)
    axes.set_xlabel("lowbit's rate over the fastest peer's")
    axes.legend()
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "lowbit"}):
        figure.savefig(DOCS / "speed.svg", metadata={"Date": None})


if __name__ == "__main__":
    main()
