"""GPU times as a picture: a panel for each case, a group of bars for each workload."""

from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from benchmarks.common.runner import Row

TITLES = {
    "step": "lookup + backward + Adagrad",
    "step-fp16": "the same on fp16 tables",
    "train": "whole step (recsys: elapsed)",
}
COLOURS = {"recsys": "#1f6fb2", "fbgemm": "#e08a2e", "torchrec": "#8c5aa8", "torchrec-triton": "#4a9c62"}
BAR = 0.38


def draw(path: Path, rows: list[Row]) -> None:
    """Beside ours stands the fastest peer. Plain PyTorch is left out: its bars would flatten the others."""
    rows = [row for row in rows if "gpu_us" in row and row["contender"] in COLOURS]
    peers = sorted((row for row in rows if row["contender"] != "recsys"), key=lambda row: -row["gpu_us"])
    fastest = {(row["workload"], row["case"]): row["contender"] for row in peers}
    rows = [
        row for row in rows if row["contender"] in ("recsys", fastest.get((row["workload"], row["case"])))
    ]
    cases = list(dict.fromkeys(row["case"] for row in rows if row["contender"] != "recsys"))
    figure = Figure(figsize=(3.1 * max(len(cases), 1), 3.4), layout="constrained")
    legend: dict[str, Any] = {}
    for axes, case in zip(figure.subplots(1, max(len(cases), 1), squeeze=False)[0], cases, strict=False):
        case_rows = [row for row in rows if row["case"] == case]
        workloads = list(dict.fromkeys(row["workload"] for row in case_rows))
        for row in case_rows:
            at = workloads.index(row["workload"])
            shift = -BAR / 2 if row["contender"] == "recsys" else BAR / 2
            # Our whole step's kernels overlap, so their sum exceeds the time that they take.
            height = row["wall_us"] if (case, row["contender"]) == ("train", "recsys") else row["gpu_us"]
            bars = legend[row["contender"]] = axes.bar(
                at + shift, height, BAR, color=COLOURS[row["contender"]]
            )
            axes.bar_label(bars, fmt="%.0f", fontsize=7)
            if "floor_us" in row:
                legend["memory floor"] = axes.hlines(row["floor_us"], at - BAR, at + BAR, color="black", lw=1)
        axes.set_xticks(range(len(workloads)), workloads, fontsize=8)
        axes.set_title(TITLES.get(case, case), fontsize=10)
        axes.spines[["top", "right"]].set_visible(False)
    figure.supylabel("GPU µs per batch", fontsize=9)
    figure.legend(legend.values(), legend.keys(), loc="outside lower center", ncols=4, frameon=False)
    figure.savefig(path, dpi=100)
