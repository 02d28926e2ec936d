"""Draws docs/performance.svg from results.json, and writes the same figures into the manual's table."""

import json
import re
from pathlib import Path

import matplotlib.pyplot as plt

ROOT = Path(__file__).parent.parent
COLOURS = {
    "Gymnasium async": "#b0b0b0",
    "Gymnasium sync": "#b0b0b0",
    "Stable-Baselines3": "#b0b0b0",
    "Tianshou subproc": "#b0b0b0",
    "Tianshou shmem": "#b0b0b0",
    "TorchRL": "#b0b0b0",
    "PufferLib": "#b0b0b0",
    "EnvPool": "#e0c08a",
    "spacecodec": "#6aaed6",
    "spacecodec auto": "#1764ab",
}


def draw(results, cores):
    plt.rcParams.update({"font.size": 9, "svg.hashsalt": "spacecodec", "svg.fonttype": "none"})
    figure, grid = plt.subplots(3, 3, figsize=(11, 8), sharey=True, layout="constrained")
    for axes, (workload, rates) in zip(grid.flat, results.items(), strict=True):
        values = [rates.get(name, 0) for name in COLOURS]
        bars = axes.barh(list(COLOURS), values, color=COLOURS.values())
        axes.bar_label(bars, [f"{value:,}" if value else "n/a" for value in values], padding=3)
        axes.set(title=workload, xticks=[], xlim=(0, 1.4 * max(values)), ylim=(len(values) - 0.4, -0.6))
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    figure.supxlabel("EnvPool runs its own C++ environments. The others all run the same Python ones.", size=9)
    figure.suptitle(f"Environment steps a second on {cores} cores")
    figure.savefig(ROOT / "docs" / "performance.svg", metadata={"Date": None})


def tabulate(results):
    names = [*COLOURS, "limit"]
    rows = [["Workload", *names], ["---", *["---:"] * len(names)]]
    rows += [
        [key, *(f"{rates[name]:,}" if name in rates else "n/a" for name in names)] for key, rates in results.items()
    ]
    table = "".join(f"| {' | '.join(row)} |\n" for row in rows)
    page = ROOT / "docs" / "performance.md"
    page.write_text(re.sub(r"^\| Workload \| Gymnasium async.*\n(\|.*\n)*", table, page.read_text(), flags=re.M))


if __name__ == "__main__":
    saved = json.loads((ROOT / "benchmarks" / "results.json").read_text())
    draw(saved["steps_per_second"], saved["cores"])
    tabulate(saved["steps_per_second"])
