"""The command that turns a finished run into a quantized artifact."""

from typing import Any

from recsys.cli.launch import launch, named_or_latest, override, sibling_command
from recsys.config.commands import ExportSettings
from recsys.display import show


def main() -> None:
    launch("quantize_export", ExportSettings, _export)


def _export(settings: ExportSettings) -> None:
    from recsys.api.exporting import export
    from recsys.api.run import finished_run
    from recsys.inference.loading import find_retriever

    path, report = export(finished_run(named_or_latest(settings.run, "Run")), settings)
    _print_report(report)
    command, keys = (
        ("recommend", "k=10") if find_retriever(path) else ("predict", "input=FILE output=FILE.csv")
    )
    show(Artifact=path, Next=f"{sibling_command(command)} {override('run', path)} {keys}")


def _print_report(report: dict[str, Any]) -> None:
    from tabulate import tabulate

    from recsys.host import format_bytes as size

    rows = [
        [
            name,
            table["bits"],
            table["rows"],
            table["kept_rows"],
            size(table["bytes_after"]),
            table["relative_error"],
        ]
        for name, table in report["tables"].items()
    ]
    headers, sides = ["Table", "Bits", "Rows", "Kept", "Size", "Error"], ["left"] + ["right"] * 5
    print(f"\n{tabulate(rows, headers, 'plain', '.2%', ',', disable_numparse=[0], colalign=sides)}\n")
    source, (before, after) = report["data_source"], report["table_bytes"].values()
    show(
        Data=source + (source == "synthetic") * ", so the scores say nothing about real clicks",
        Tables=f"{size(before)} -> {size(after)} ({after / before:.0%})",
        Size=f"{size(report['artifact_bytes'])}, in all",
    )
    if report["not_scored"] is None:
        for title, split in (("Validation", "valid"), ("Test", "test")):
            if report[split] is not None:
                show(**{title: _change(**report[split])})
    else:
        show(Warning=f"accuracy was not measured: {report['not_scored']}")


def _change(before: dict[str, Any], after: dict[str, Any]) -> str:
    from recsys.metrics.scores import METRICS

    if "recall" in before:
        return ", ".join(
            f"{name} {before[name]:.5f} -> {after[name]:.5f}"
            for name in ("recall", "ndcg")
            if before["users"]
        )
    if "tasks" in before:
        return "\n".join(
            f"{label}: {_change(scores, after['tasks'][label])}" for label, scores in before["tasks"].items()
        )
    parts = (
        [f"AUC undefined ({cause})"] if (cause := before["auc_undefined"] or after["auc_undefined"]) else []
    )
    for name in ("auc", "gauc", "logloss", "rmse", "rmsle"):
        if None not in (old := before.get(name), new := after.get(name)):
            gain = f" ({after[name] - before[name]:+.5f})" if name == "auc" else ""
            parts.append(f"{METRICS[name][0]} {old:.5f} -> {new:.5f}{gain}")
    return ", ".join([*parts, f"{after['rows']:,} rows"])
