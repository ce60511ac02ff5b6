"""What every benchmark shares: its arguments, the order of its passes, and its rows of results."""

import argparse
import json
import os
import platform
import sys
from collections.abc import Iterable
from importlib import metadata
from pathlib import Path
from typing import Any

import torch
from tabulate import tabulate

Options = argparse.Namespace
Row = dict[str, Any]
# What was measured, and figures for it. The figures of equal cases make one row.
Result = tuple[Row, Row]

PACKAGES = ("torch", "triton", "fbgemm-gpu", "fbgemm-gpu-cpu", "torchrec", "datasets", "duckdb", "pyarrow")


class Parser(argparse.ArgumentParser):
    def __init__(self, description: str | None, *, device: bool = True) -> None:
        super().__init__(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
        self.add_argument("--json", type=Path, help="also write the rows here, with each kernel's time")
        if device:
            self.add_argument("--device", type=torch.device, help="by default a GPU, if there is one")
        self.set_defaults(device=torch.device("cuda" if device and torch.cuda.is_available() else "cpu"))

    def add_choices(self, flag: str, choices: Iterable[str], default: Iterable[str] = ()) -> None:
        """An option that takes some of `choices`. Without a `default`, it takes them all."""
        known = list(dict.fromkeys(choices))
        self.add_argument(flag, nargs="+", choices=known, default=list(default) or known)


def passes(device: torch.device) -> tuple[bool, ...]:
    """Whether each pass is profiled. Wall times come first, because a profiler slows every later launch."""
    return (False, True) if device.type == "cuda" else (False,)


def _cells(row: Row) -> dict[str, str]:
    def text(value: object) -> str:
        if isinstance(value, float):
            return format(value, ",.0f" if value >= 1000 else ".4g")
        return f"{value:,}" if isinstance(value, int) else str(value)

    return {key: text(value) for key, value in row.items() if key != "kernels"}


def _add_ratios(rows: list[Row]) -> None:
    """Each peer's time over ours."""
    ours = {(row["workload"], row["case"]): row for row in rows if row.get("contender") == "recsys"}
    for row in rows:
        if not row.get("contender", "recsys").startswith("recsys"):
            our_row = ours.get((row["workload"], row["case"]), {})
            for clock in ("wall", "gpu"):
                if (key := f"{clock}_us") in row and our_row.get(key):
                    row[f"{clock}_ratio"] = row[key] / our_row[key]


def _environment(device: torch.device) -> Row:
    installed = {found.name.replace("_", "-").lower(): found.version for found in metadata.distributions()}
    cpu = f"{platform.machine()} CPU, {torch.get_num_threads()} threads"
    return {
        "hardware": torch.cuda.get_device_name(device) if device.type == "cuda" else cpu,
        "versions": {name: installed[name] for name in PACKAGES if name in installed},
    }


def report(results: Iterable[Result], options: Options, note: str = "") -> list[Row]:
    """Run the benchmark, print its rows as a Markdown table, and store them. Only the first rank reports."""
    by_case: dict[str, Row] = {}
    is_first = os.environ.get("RANK", "0") == "0"
    for case, figures in results:
        by_case.setdefault(str(case), dict(case)).update(figures)
        if is_first:
            print(*(f"{key}={cell}" for key, cell in _cells(case | figures).items()), file=sys.stderr)
    _add_ratios(rows := list(by_case.values()))
    if is_first:
        environment = _environment(options.device)
        print(environment["hardware"], *map(" ".join, environment["versions"].items()), sep=", ")
        print(tabulate(map(_cells, rows), "keys", "github", disable_numparse=True), note, sep="\n")
        if options.json:
            content = environment | {"note": note, "rows": rows}
            options.json.write_text(json.dumps(content, indent=1) + "\n")
    return rows
