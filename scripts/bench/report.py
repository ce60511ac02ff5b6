"""The results as a table and as JSON."""

import json
import platform
from dataclasses import asdict
from importlib import metadata
from pathlib import Path

import torch

from bench.runner import Measurement


def table(rows: list[Measurement]) -> str:
    """Markdown. The ratios are the contender's time over ours."""
    ours = {(row.workload, row.case): row for row in rows if row.contender == "recsys"}

    def number(value: float | None, digits: int = 0) -> str:
        return "" if value is None else f"{value:,.{digits}f}"

    def ratio(row: Measurement, clock: str) -> str:
        own = getattr(ours.get((row.workload, row.case)), clock, None)
        return f"{getattr(row, clock) / own:.2f}x" if own and row.contender != "recsys" else ""

    lines = [["Workload", "Case", "Contender", "Floor µs", "GPU µs", "Ratio", "Wall µs", "Ratio", "Peak MiB"]]
    for row in rows:
        cells = ["", "absent", "", "", "", ""]
        if not row.absent:
            cells = [number(row.floor_us), number(row.gpu_us, 1), ratio(row, "gpu_us"), number(row.wall_us)]
            cells += [ratio(row, "wall_us"), number(row.peak_bytes and row.peak_bytes / 2**20)]
        lines.append([row.workload, row.case, row.contender, *cells])
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    lines.insert(1, ["-" * width for width in widths])
    return "\n".join("| " + " | ".join(map(str.ljust, line, widths)) + " |" for line in lines)


def write_json(path: Path, rows: list[Measurement], device: torch.device, scaled_down: bool) -> None:
    wanted = ("torch", "triton", "fbgemm-gpu", "fbgemm-gpu-cpu", "torchrec")
    installed = {found.name.replace("_", "-").lower(): found.version for found in metadata.distributions()}
    hardware = f"{platform.machine()} CPU, {torch.get_num_threads()} threads"
    content = {
        "hardware": torch.cuda.get_device_name(device) if device.type == "cuda" else hardware,
        "versions": {name: installed[name] for name in wanted if name in installed},
        "scaled_down": scaled_down,
        "rows": [asdict(row) for row in rows],
    }
    path.write_text(json.dumps(content, indent=1) + "\n")
