"""Whether a new model is better than an old one, on rows that neither was trained on."""

import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple
from unicodedata import normalize

import numpy as np
import pyarrow as pa
import torch

from recsys.api.run import Run
from recsys.config.composing import read_config
from recsys.config.settings import GROUP_METRICS, MEAN, TASK_KINDS
from recsys.data import DataError
from recsys.data.arrays import plain
from recsys.data.errors import warn
from recsys.data.parse.values import read_ids
from recsys.data.readers.reading import unchanged
from recsys.data.schema import Schema, listed, name_key
from recsys.data.sources.files import find_files
from recsys.data.sources.memory import as_tables, is_path
from recsys.data.streaming import read_columns
from recsys.devices import Device
from recsys.errors import ConfigError, require
from recsys.inference import Predictor, load
from recsys.inference.trained_rows import TrainedRows
from recsys.metrics.paired import PairedRows, mean_of, units_of
from recsys.models.stored import ARTIFACT
from recsys.models.tasks import Task
from recsys.storage import write_output
from recsys.training.reporting.comparison import CHART_MARK, deciding, verdict_of, write_comparison
from recsys.training.reporting.plots import check_chart
from recsys.training.run_folder import RunFolder
from recsys.urls import locate

Model = str | os.PathLike[str] | Predictor
_MOST_SLICES = 30


def compare(
    new: Model,
    old: Model,
    rows: Any,
    *,
    slices: str | Sequence[str] | None = None,
    select_by: str | None = None,
    chart: str | os.PathLike[str] | None = None,
    device: Device = None,
    **form: str | None,
) -> dict[str, Any]:
    """As `evaluate`, but each score is `{"new", "old", "difference", "low", "high"}`, with a `verdict`.

    Args:
        slices: Columns of `rows`, for whose values `slices[COLUMN][VALUE]` gives the same.
        select_by: The score that decides, as in `trainer.select_by`. By default it is that of `new`.
        chart: A .png file to draw the intervals in.
    """
    if chart is not None:
        check_chart(chart := locate(chart), CHART_MARK)
    new, old = _ranker(new, "new", device), _ranker(old, "old", device)
    shared = _shared_tasks(new, old)
    has_groups = any(model.encoder.schema.group is not None for model in (new, old))
    label, metric = _deciding_score(select_by or _selected_by(new), new, shared, has_groups=has_groups)
    if not is_path(rows):  # They are read several times, which a stream cannot be.
        rows = pa.concat_tables(as_tables(rows), promote_options="permissive")
    with unchanged(find_files(os.fspath(rows)) if is_path(rows) else []):
        names, schema = [slices] if isinstance(slices, str) else slices, new.encoder.schema.with_form(form)
        cuts = {name: _slices(rows, name, schema) for name in (() if names is None else names)}
        ours, theirs = _score(new, "new", rows, form), _score(old, "old", rows, form)
    tasks = {name: _pair(*pair, ours, theirs) for name, pair in shared.items()}
    if not np.array_equal(ours.weights, theirs.weights):
        warn("the models weigh the rows differently, and both are scored with the new one's weights")
    groups = theirs.groups if ours.groups is None else ours.groups
    is_named = new.model.tasks.named or old.model.tasks.named
    select_by = f"{label}.{metric}" if label and is_named else metric

    def report(chosen: Any) -> dict[str, Any]:
        weights, own_groups = ours.weights[chosen], None if groups is None else groups[chosen]
        units, by_task, gains = units_of(own_groups, len(weights)), {}, []
        for name, task in tasks.items():
            scores = (task := task.take(chosen)).scores(weights, own_groups, units)
            by_task[name] = {key: score and score.as_dict() for key, score in scores.items()}
            by_task[name]["rows"] = int((~np.isnan(task.targets)).sum())
            if metric == MEAN and scores[task.error]:
                gains.append(scores.get("auc") or scores[task.error].as_gain())
        result = next(iter(by_task.values())) | ({"tasks": by_task} if is_named else {})
        result |= {MEAN: mean_of(gains).as_dict() if gains else None} if metric == MEAN else {}
        return {"verdict": verdict_of(deciding(result, select_by), metric)} | result

    result = {"select_by": select_by} | report(slice(None)) | new.synthetic_mark | old.synthetic_mark
    if (deciding(result, select_by) or {}).get("low") is None:
        raise DataError(
            f"these rows give no interval for {select_by}, which needs labels of both classes in several "
            "rows, or in several groups if there are any; give more rows, or another score as select_by"
        )
    if cuts:
        result["slices"] = {name: {value: report(at) for value, at in cuts[name].items()} for name in cuts}
    if chart is not None:
        write_output(chart, lambda draft: write_comparison(draft, result), replace=True)
    return result


class _Scored(NamedTuple):
    """`outputs` and `labels` are by label."""

    outputs: dict[str, torch.Tensor]
    labels: dict[str, torch.Tensor]
    weights: np.ndarray
    groups: np.ndarray | None


def _ranker(model: Model, name: str, device: Device) -> Predictor:
    if isinstance(model, Run):
        model = model._predictor()
    found = load(model, device=device) if isinstance(model, str | os.PathLike) else model
    if not isinstance(found, Predictor):
        raise ConfigError(f"{name} must be a ranker's run or artifact; retrievers cannot be compared")
    return found


def _shared_tasks(new: Predictor, old: Predictor) -> dict[str, tuple[tuple[str, Task], tuple[str, Task]]]:
    """By the new model's label: each model's label and task."""
    ours, theirs = (
        [*zip(model.encoder.schema.targets, model.model.tasks.members, strict=True)] for model in (new, old)
    )
    shared = {}
    for label, task in ours:
        alike = [pair for pair in theirs if name_key(pair[0]) == name_key(label)]
        if alike and alike[0][1].is_regression == task.is_regression:
            shared[label] = (label, task), alike[0]
    if len(shared) < max(len(ours), len(theirs)):
        has = [listed([f"{label} ({task.kind})" for label, task in tasks]) for tasks in (ours, theirs)]
        found = f"the new model predicts {has[0]} and the old one {has[1]}"
        if not shared:
            raise ConfigError(f"{found}, so they have no label to be compared on")
        warn(f"{found}, so they are compared only on {listed(list(shared))}")
    return shared


def _selected_by(model: Predictor) -> str | None:
    if (folder := model.folder) is not None:
        with suppress(ConfigError, KeyError):
            if (folder / ARTIFACT.manifest).exists():
                return ARTIFACT.read(folder)["select_by"]
            return read_config(RunFolder(folder.parent).config)["trainer"].get("select_by")
    warn("the new model does not record its trainer.select_by; if it had one, give that as select_by")
    return None


def _deciding_score(
    select_by: str | None, new: Predictor, shared: Mapping[str, Any], *, has_groups: bool
) -> tuple[str, str]:
    """Its label and its name. With no `select_by`, the first shared label's AUC or error."""
    if select_by == MEAN:
        return "", MEAN
    if select_by is None:
        label, ((_, task), _) = next(iter(shared.items()))
        return label, TASK_KINDS[task.kind][0]
    label, _, metric = select_by.rpartition(".")
    found = [name for name in shared if name_key(name) == name_key(label or new.encoder.schema.label)]
    expected = f"mean, or LABEL.METRIC for a label of both models ({listed(list(shared))})"
    require("select_by", select_by, bool(found), expected)
    kind = shared[found[0]][0][1].kind
    scores = [name for name in TASK_KINDS[kind] if has_groups or name not in GROUP_METRICS]
    expected = f"mean, or a score that these models have for {found[0]!r} ({', '.join(scores)})"
    require("select_by", select_by, metric in scores, expected)
    return found[0], metric


def _score(model: Predictor, name: str, rows: Any, form: Mapping[str, Any]) -> _Scored:
    trained, parts = TrainedRows(model.encoder), []
    for outputs, batch in model.outputs(rows, form, trained):
        if not len(batch):
            raise DataError("there are no rows to compare the models on")
        model.require_labels(batch)
        weights = torch.ones(len(batch)) if batch.weights is None else batch.weights
        # Copies, since a view would keep its whole batch in memory.
        parts.append(
            [part.clone() for part in (outputs, batch.labels, weights, batch.groups) if part is not None]
        )
    trained.refuse(name)
    outputs, labels, weights, *groups = map(torch.cat, zip(*parts, strict=True))
    if not outputs.isfinite().all():
        raise DataError(f"some predictions of the {name} model are not finite")
    names, columns = model.encoder.schema.targets, model.model.tasks.columns
    outputs_of, labels_of = (dict(zip(names, columns(part), strict=True)) for part in (outputs, labels))
    return _Scored(outputs_of, labels_of, weights.numpy(), groups[0].numpy() if groups else None)


def _pair(new: tuple[str, Task], old: tuple[str, Task], ours: _Scored, theirs: _Scored) -> PairedRows:
    (label, task), (old_label, old_task) = new, old
    if not np.array_equal(ours.labels[label], theirs.labels[old_label], equal_nan=True):
        raise DataError(
            f"the models read different labels from {label!r}, so their scores cannot be compared; train "
            "both with the same dataset.positive and dataset.label_threshold"
        )
    before = old_task.estimate(theirs.outputs[old_label])
    if task.is_regression and task.kind != old_task.kind:  # Both are judged by the new one's error.
        values = old_task.predict(theirs.outputs[old_label])
        before = values if task.kind == "regression" else task.target(values.clamp(min=0))
    parts = task.estimate(ours.outputs[label]), before, task.target(ours.labels[label])
    return PairedRows._make([*(part.numpy() for part in parts), task.error])


def _slices(rows: Any, name: str, schema: Schema) -> dict[str, np.ndarray]:
    """The rows of a column's most common values, which are spelled as ids are. An empty one is ""."""
    if is_path(rows):
        pieces = [piece[0] for piece in read_columns(os.fspath(rows), schema, [name])]
    else:
        columns = [column for column in rows.column_names if schema.key(column) == schema.key(name)]
        require("slices", name, name in columns or len(columns) == 1, "a column of the rows")
        pieces = [rows[name if name in columns else columns[0]]]
    text = pa.chunked_array([read_ids(plain(piece), name).fill_null("") for piece in pieces])
    coded = text.combine_chunks().dictionary_encode()
    codes, values = coded.indices.to_numpy(), coded.dictionary
    if len(values) > _MOST_SLICES:
        warn(f"{name!r} has {len(values):,} values, and only the {_MOST_SLICES} most common are slices")
    common = np.argsort(-np.bincount(codes), kind="stable")[:_MOST_SLICES].tolist()
    return {normalize("NFC", values[code].as_py()): np.flatnonzero(codes == code) for code in common}
