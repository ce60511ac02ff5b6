"""The command that says whether a new model is better than an old one."""

import json
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

from recsys.cli.launch import launch, show_if_synthetic
from recsys.config.commands import CompareSettings
from recsys.display import show
from recsys.errors import ConfigError
from recsys.urls import locate

_WORSE_STATUS = 3


def main() -> None:
    launch("compare", CompareSettings, _compare)


def _compare(settings: CompareSettings) -> None:
    from recsys.api.comparing import compare
    from recsys.devices import choose_device
    from recsys.storage import write_json, write_output
    from recsys.training.reporting.comparison import score_lines, slice_lines, write_comparison

    output = None if settings.output is None else locate(settings.output)
    if output is not None and output.exists() and not _is_replaceable(output):
        raise ConfigError(f"output {str(output)!r} exists and is no earlier comparison; name another file")
    options = {key: getattr(settings, key) for key in ("slices", "select_by", "chart")} | settings.form
    models = str(settings.new), str(settings.old)
    result = compare(*models, settings.input, device=choose_device(settings.device), **options)
    _print_table("Score", score_lines(result))
    if settings.slices or result["select_by"] == "mean":
        _print_table(result["select_by"], slice_lines(result))
    if output is not None:
        write_json(output.resolve(), result)
        show(Output=output)
    beside = Path("comparison.png") if output is None else output.with_suffix(".png")
    chart = settings.chart or write_output(
        beside, lambda draft: write_comparison(draft, result), replace=False
    )
    show(Chart=locate(chart), Verdict=f"{result['verdict']}, by {result['select_by']}")
    show_if_synthetic(result.get("data_source"))
    if result["verdict"] == "worse":
        sys.exit(_WORSE_STATUS)


def _print_table(title: str, lines: list[Any]) -> None:
    from tabulate import tabulate

    keys = ["new", "old", "difference", "low", "high"]
    rows = [[name, count, *map((score or {}).get, keys), verdict] for name, count, score, verdict in lines]
    formats = ["", "", ".4f", ".4f", "+.5f", "+.5f", "+.5f"]
    print(tabulate(rows, [title, "rows", *keys, ""], "plain", formats, ",", disable_numparse=[0]), end="\n\n")


def _is_replaceable(path: Path) -> bool:
    with suppress(ValueError, TypeError, IsADirectoryError), path.open("rb") as file:
        return {"select_by", "verdict"} <= {*json.loads(file.read(100_000_000))} if file.peek() else True
    return False
