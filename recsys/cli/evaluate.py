"""The command that scores a model on the labelled rows of a file."""

from pathlib import Path

from recsys.cli.launch import launch, named_or_latest
from recsys.config.composing import Values, instantiate
from recsys.config.settings import EvaluateSettings
from recsys.display import show


def main() -> None:
    launch("evaluate", EvaluateSettings, _evaluate)


def _evaluate(values: Values) -> None:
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
    scores = evaluate(named_or_latest(settings.run, "Model"), settings.input, device=device, **settings.form)
    show(Metrics=conforming(Scores, scores).in_full())
    if output is not None:
        write_json(output.resolve(), scores)
        show(Output=output)
