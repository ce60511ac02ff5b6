"""The bodies of `/predict`: rows as JSON objects."""

import re
from itertools import chain
from typing import Any, TypeVar

import msgspec
import numpy as np

from recsys.data import DataError
from recsys.inference.observing import as_columns
from recsys.serving.batching import Job
from recsys.serving.reloading import Served

Scalar = str | int | float | bool | None
Value = Scalar | list[Scalar]
Body = TypeVar("Body")


class PredictRequest(msgspec.Struct, forbid_unknown_fields=True):
    """Rows to score, and the values that all of them share."""

    rows: list[dict[str, Value]]
    context: dict[str, Value] = {}


class PredictResponse(msgspec.Struct, omit_defaults=True):
    """For each output a number for each row, and the id of the model that gave them.

    `data_source` is "synthetic" if that was trained on generated rows, and is otherwise left out.
    """

    predictions: dict[str, list[float]]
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
    request = decode(body, PredictRequest)
    rows, context = request.rows, request.context
    check_rows(len(rows), max_rows)
    per_row, shared = model.predictor.requests.match(
        tuple(dict.fromkeys(chain.from_iterable(rows))), tuple(context)
    )
    columns = as_columns(rows, per_row)
    return Job(model, columns, {name: context[key] for name, key in shared.items()}, len(rows), len(body))


def write_response(model: Served, predictions: dict[str, np.ndarray]) -> bytes:
    lists = {name: values.tolist() for name, values in predictions.items()}
    return msgspec.json.encode(PredictResponse(lists, model.id, **model.predictor.synthetic_mark))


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
