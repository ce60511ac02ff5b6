"""The command that scores a model on the labelled rows of a file."""

from pathlib import Path

from recsys.cli.launch import launch, named_or_latest, show_if_synthetic
from recsys.config.commands import EvaluateSettings
from recsys.display import show
from recsys.urls import locate


def main() -> None:
    launch("evaluate", EvaluateSettings, _evaluate)


def _evaluate(settings: EvaluateSettings) -> None:
    from tabulate import tabulate

    from recsys.api.run import draw_importance, evaluate
    from recsys.devices import choose_device
    from recsys.inference import load
    from recsys.inference.results import check_output, scores_in
    from recsys.ops.backends import starting
    from recsys.storage import write_json

    device = choose_device(settings.device)
    output = None if settings.output is None else locate(settings.output)
    if output is not None:
        check_output(output)
    with starting(device):
        predictor, chart = load(named_or_latest(settings.run, "Model"), device=device), settings.chart
    scores = evaluate(predictor, settings.input, importance=settings.importance, chart=chart, **settings.form)
    if output is not None:
        write_json(output.resolve(), scores)
    if importance := scores.get("importance"):
        rows = [[name, *costs.values()] for name, costs in importance.items()]
        headers = ["Shuffled", *next(iter(importance.values()))]
        print(f"\n{tabulate(rows, headers, 'plain', '+.4f', disable_numparse=[0])}\n")
        beside = Path("importance.png") if output is None else output.with_suffix(".png")
        show(Chart=locate(chart) if chart else draw_importance(predictor, importance, beside, replace=False))
    show(Metrics=scores_in(scores).in_full())
    if output is not None:
        show(Output=output)
    show_if_synthetic(predictor.data_source)
