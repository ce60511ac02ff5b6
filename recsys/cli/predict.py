"""The command that writes a probability for each row of a file."""

import shlex
from functools import partial

from recsys.cli.launch import launch, named_or_latest, show_if_synthetic, sibling_command
from recsys.config.commands import PredictSettings
from recsys.display import show
from recsys.urls import locate


def main() -> None:
    launch("predict", PredictSettings, _predict)


def _predict(settings: PredictSettings) -> None:
    from recsys.api.cluster.prediction import outputs_on_ray
    from recsys.devices import choose_device
    from recsys.inference import load
    from recsys.inference.results import write_predictions
    from recsys.ops.backends import starting

    is_local = settings.cluster.name == "local"
    device = choose_device(settings.device if is_local else "cpu")
    named = None if settings.output is None else locate(settings.output)
    with starting(device):
        predictor = load(named_or_latest(settings.run, "Model"), device=device)
    outputs = None if is_local else partial(outputs_on_ray, predictor, settings.cluster, settings.device)
    output, rows, scores = write_predictions(
        predictor, settings.input, named, settings.form, settings.keep, outputs
    )
    if predictor.encoder.schema.lagged:
        metrics = (
            f"none, as no label is read; {sibling_command('evaluate')} joins each row to the events before it"
        )
    elif scores and (scores.tasks or scores.rows == rows):
        metrics = scores.in_full() if scores.tasks else str(scores)
    else:
        metrics = f"none, as {'only some' if scores else 'no'} rows have a label"
    show(Output=f"{shlex.quote(str(output))}, {rows:,} rows", Metrics=metrics)
    show_if_synthetic(predictor.data_source)
