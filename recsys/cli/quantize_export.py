"""The command that turns a finished run into a quantized artifact."""

from typing import Any

from recsys.cli.launch import launch, named_or_latest, override, sibling_command
from recsys.config.composing import Values, instantiate
from recsys.config.settings import ExportSettings
from recsys.display import show


def main() -> None:
    launch("quantize_export", ExportSettings, _export)


def _export(values: Values) -> None:
    from recsys.api.run import export, finished_run

    settings = instantiate(ExportSettings, values)
    path, report = export(finished_run(named_or_latest(settings.run, "Run")), settings)
    _print_report(report)
    show(
        Artifact=path, Next=f"{sibling_command('predict')} {override('run', path)} input=FILE output=FILE.csv"
    )


def _print_report(report: dict[str, Any]) -> None:
    from tabulate import tabulate

    from recsys.devices import format_bytes as size

    rows = [
        [name, own["bits"], own["rows"], own["kept_rows"], size(own["bytes_after"]), own["relative_error"]]
        for name, own in report["tables"].items()
    ]
    headers, sides = ["Table", "Bits", "Rows", "Kept", "Size", "Error"], ["left"] + ["right"] * 5
    print(f"\n{tabulate(rows, headers, 'plain', '.2%', ',', disable_numparse=[0], colalign=sides)}\n")
    source, (before, after) = report["data_source"], report["table_bytes"].values()
    show(
        Data=source + (source == "synthetic") * ", so the scores say nothing about real clicks",
        Tables=f"{size(before)} -> {size(after)} ({after / before:.0%})",
        Size=f"{size(report['artifact_bytes'])}, with the tower, the encoder and the program",
    )
    if report["not_scored"] is None:
        show(Validation=_change(**report["valid"]), Test=_change(**report["test"]))
    else:
        show(Warning=f"accuracy was not measured: {report['not_scored']}")


def _change(before: dict[str, Any], after: dict[str, Any]) -> str:
    if before["auc"] is None or after["auc"] is None:
        auc = f"undefined ({before['auc_undefined'] or after['auc_undefined']})"
    else:
        auc = f"{before['auc']:.5f} -> {after['auc']:.5f} ({after['auc'] - before['auc']:+.5f})"
    return f"AUC {auc}, log loss {before['logloss']:.5f} -> {after['logloss']:.5f}, {after['rows']:,} rows"
