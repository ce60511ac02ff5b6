"""The bodies of `/predict`: rows as JSON objects."""

import re
from itertools import chain
from typing import Annotated, Any, TypeVar

import msgspec
import numpy as np

from recsys.data import DataError
from recsys.data.schema import listed
from recsys.inference.observing import as_columns
from recsys.serving.batching import Job
from recsys.serving.reloading import Served

Scalar = str | int | float | bool | None
Value = Scalar | list[Scalar]
Weights = Annotated[dict[str, Annotated[float, msgspec.Meta(ge=-1e30, le=1e30)]], msgspec.Meta(min_length=1)]
Count = Annotated[int, msgspec.Meta(ge=1)]
Body = TypeVar("Body")


class PredictRequest(msgspec.Struct, forbid_unknown_fields=True):
    """Rows to score, and the values that all of them share.

    `score` has a weight for some outputs. By default the first alone counts. `top_k` rows are then ordered.
    """

    rows: list[dict[str, Value]]
    context: dict[str, Value] = {}
    score: Weights | None = None
    top_k: Count | None = None


class PredictResponse(msgspec.Struct, omit_defaults=True, kw_only=True):
    """For each output a number for each row, and the id of the model that gave them.

    `data_source` is "synthetic" if that was trained on generated rows, and is otherwise left out.
    If asked, `score` is each row's weighted sum, and `order` the places of the best rows, from 0.
    """

    predictions: dict[str, list[float]]
    order: list[int] | None = None
    score: list[float] | None = None
    model: str
    data_source: str | None = None


class _Unchecked(msgspec.Struct):
    rows: list[msgspec.Raw] = []
    context: dict[str, msgspec.Raw] = {}


def decode(body: bytes, kind: type[Body]) -> Body:
    try:
        return msgspec.json.decode(body, type=kind)
    except msgspec.ValidationError as error:
        raise DataError(_name_the_value(body, str(error))) from None


def read_request(body: bytes, model: Served, max_rows: int) -> Job:
    return as_job(decode(body, PredictRequest), len(body), model, max_rows)


def as_job(request: PredictRequest, body_bytes: int, model: Served, max_rows: int) -> Job:
    rows, context = request.rows, request.context
    check_rows(len(rows), max_rows)
    per_row, shared = model.predictor.requests.match(
        tuple(dict.fromkeys(chain.from_iterable(rows))), tuple(context)
    )
    columns = as_columns(rows, per_row)
    context = {name: context[key] for name, key in shared.items()}
    return Job(model, columns, context, len(rows), body_bytes, request.score, request.top_k)


def write_response(job: Job, predictions: dict[str, np.ndarray]) -> PredictResponse:
    model, lists = job.model, {name: values.tolist() for name, values in predictions.items()}
    response = PredictResponse(
        predictions=lists, model=model.id, data_source=model.predictor.synthetic_mark.get("data_source")
    )
    if job.score is not None or job.top_k is not None:
        scores, order = rank(job, predictions)
        response.score, response.order = scores.tolist(), order.tolist()
    return response


def rank(job: Job, predictions: dict[str, np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    """Each row's weighted sum, and the places of the best rows. Of equal ones, the first comes first."""
    model, weights, first = job.model, job.score, next(iter(predictions))
    outputs = {model.predictor.encoder.schema.label: predictions[first]} | predictions
    if unknown := [name for name in weights or () if name not in outputs]:
        raise DataError(f"score names {listed(unknown)}, but the outputs are {listed(list(predictions))}")
    terms = [weight * outputs[name].astype(float) for name, weight in (weights or {first: 1}).items()]
    scores = np.sum(terms, 0)
    return scores, (-scores).argsort(kind="stable")[: job.top_k]


def check_rows(count: int, max_rows: int) -> None:
    if not 1 <= count <= max_rows:
        raise DataError(f"the request has {count:,} rows; it must have from 1 to {max_rows:,} (max_rows)")


def _name_the_value(body: bytes, message: str) -> str:
    """msgspec gives the place of a bad value without the key of its object."""
    place = re.search(r"`\$\.(?:rows\[(\d+)\]|context)\[\.\.\.\]", message)
    if place is None:
        return message
    request = msgspec.json.decode(body, type=_Unchecked)
    cells: dict[str, Any] = request.context
    if place[1] is not None:
        cells = msgspec.json.decode(request.rows[int(place[1])], type=dict[str, msgspec.Raw])
    for name, cell in cells.items():
        try:
            msgspec.json.decode(cell, type=Value)
        except msgspec.ValidationError:
            row = "context" if place[1] is None else f"row {int(place[1]) + 1}"
            allowed = "text, a finite number, true, false, null, or a flat list of those"
            return f"{row}: column {name[:60]!r} must hold {allowed}"
    return message
