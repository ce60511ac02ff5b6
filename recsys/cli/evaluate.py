"""The command that scores a model on the labelled rows of a file."""

from pathlib import Path

from recsys.cli.launch import launch, named_or_latest
from recsys.config.composing import Values, instantiate
from recsys.config.settings import EvaluateSettings
from recsys.display import show


def main() -> None:
    launch("evaluate", EvaluateSettings, _evaluate)


def _evaluate(values: Values) -> None:
    from tabulate import tabulate

    from recsys.api.run import evaluate
    from recsys.devices import choose_device
    from recsys.inference.results import check_output
    from recsys.metrics import Scores
    from recsys.storage import conforming, write_json

    settings = instantiate(EvaluateSettings, values)
    device = choose_device(settings.device)
    output = None if settings.output is None else Path(settings.output).expanduser()
    if output is not None:
        check_output(output)
    beside = Path("importance.png") if output is None else output.with_suffix(".png")
    chart = settings.chart or (beside if settings.importance else None)
    model = named_or_latest(settings.run, "Model")
    scores = evaluate(
        model, settings.input, device=device, importance=settings.importance, chart=chart, **settings.form
    )
    if output is not None:
        write_json(output.resolve(), scores)
    if importance := scores.pop("importance", None):
        rows = [[name, *costs.values()] for name, costs in importance.items()]
        headers = ["Shuffled", *next(iter(importance.values()))]
        print(f"\n{tabulate(rows, headers, 'plain', '+.4f', disable_numparse=[0])}\n")
        show(Chart=Path(str(chart)))
    show(Metrics=conforming(Scores, scores).in_full())
    if output is not None:
        show(Output=output)
