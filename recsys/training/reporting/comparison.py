"""What `compare` found, in words and as a picture."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from recsys.metrics.scores import METRICS
from recsys.models.stored import SYNTHETIC_NOTICE
from recsys.training.reporting.plots import drawing

CHART_MARK = "recsys comparison"
Interval = Mapping[str, Any] | None
_COLORS = {"better": "tab:blue", "worse": "tab:red", "undecided": "gray"}
_MOST_LINES, _MOST_CHARACTERS = 100, 40


class Line(NamedTuple):
    name: str
    rows: int
    score: Interval
    verdict: str


def deciding(result: Mapping[str, Any], select_by: str) -> Interval:
    label, _, metric = select_by.rpartition(".")
    return (result["tasks"][label] if label else result).get(metric)


def verdict_of(score: Interval, metric: str) -> str:
    if score is None or score["low"] is None or score["low"] <= 0 <= score["high"]:
        return "undecided"
    more_is_better = metric not in METRICS or METRICS[metric][1]  # As it is of `mean`.
    return "better" if (score["low"] > 0) == more_is_better else "worse"


def score_lines(result: Mapping[str, Any]) -> list[Line]:
    """The scores that can decide."""
    return [
        Line(f"{_shown(label)} {title}".strip(), task["rows"], task[name], verdict_of(task[name], name))
        for label, task in result.get("tasks", {"": result}).items()
        for name, (title, _) in METRICS.items()
        if task.get(name)
    ]


def slice_lines(result: Mapping[str, Any]) -> list[Line]:
    """The deciding score, of all rows and of each slice."""
    parts = [("all rows", result)] + [
        (f"{_shown(column)} = {_shown(value) or '(empty)'}", part)
        for column, values in result.get("slices", {}).items()
        for value, part in values.items()
    ]
    label = result["select_by"].rpartition(".")[0]
    return [
        Line(name, (part["tasks"][label] if label else part)["rows"], score, part["verdict"])
        for name, part in parts
        for score in [deciding(part, result["select_by"])]
    ]


def write_comparison(path: Path, result: Mapping[str, Any]) -> None:
    panels = slice_lines(result)[:_MOST_LINES], score_lines(result)[:_MOST_LINES]
    heights, select_by = [len(lines) + 1 for lines in panels], _shown(result["select_by"])
    note = f"\n({SYNTHETIC_NOTICE})" if "data_source" in result else ""
    with drawing(path, (10, 2 + 0.27 * sum(heights)), {"Title": CHART_MARK}) as figure:
        figure.set_layout_engine("constrained")
        figure.suptitle(f"New against old: {result['verdict']} by {select_by}, with 95% intervals{note}")
        for at, axes in enumerate(figure.subplots(2, height_ratios=heights)):
            for place, (_, _, score, verdict) in enumerate(lines := panels[at]):
                if score is not None:
                    unit = 100 / (score["old"] or float("nan")) if at else 1  # The scores' units differ.
                    if score["low"] is not None:
                        axes.hlines(place, score["low"] * unit, score["high"] * unit, _COLORS[verdict])
                    axes.plot(score["difference"] * unit, place, "o", markersize=4, color=_COLORS[verdict])
            axes.axvline(0, color="black", linewidth=1)
            axes.set_yticks(range(len(lines)), [line.name for line in lines])
            axes.set(
                ylim=(len(lines) - 0.5, -0.5), xlabel="change, in %" if at else f"{select_by}, new - old"
            )
            notes = [f"{line.verdict}, {line.rows:,} rows" for line in lines]
            axes.secondary_yaxis("right").set_yticks(range(len(lines)), notes)


def _shown(text: str) -> str:
    """A user's text on one short line, with no character that a terminal would act on."""
    text = "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in text)
    half = _MOST_CHARACTERS // 2
    return text if len(text) <= _MOST_CHARACTERS else f"{text[:half]}...{text[-half:]}"
