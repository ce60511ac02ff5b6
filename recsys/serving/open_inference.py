"""The bodies of the Open Inference Protocol and of its binary extension: a tensor for each column."""

import math
from itertools import chain
from typing import Annotated, Any, Literal

import msgspec
import numpy as np

from recsys.data import DataError
from recsys.serving.batching import Job
from recsys.serving.plain import Value, check_rows
from recsys.serving.reloading import Served

MODEL_NAME = "recsys"
JSON_LENGTH_HEADER = "Inference-Header-Content-Length"
_NUMBERS = {
    "BOOL": "?",
    **{
        f"{kind}{8 * size}": f"<{code}{size}"
        for kind, code in (("INT", "i"), ("UINT", "u"))
        for size in (1, 2, 4, 8)
    },
    **{f"FP{8 * size}": f"<f{size}" for size in (2, 4, 8)},
}
Size = Annotated[int, msgspec.Meta(ge=0)]


class Parameters(msgspec.Struct, omit_defaults=True):
    """Those of binary tensors. Others are ignored."""

    binary_data_size: Size | None = None
    binary_data: bool | None = None
    binary_data_output: bool = False


class Tensor(msgspec.Struct, omit_defaults=True):
    """A column: `[rows]`, or `[rows, items]` for lists. An input of one row stands for all the rows."""

    name: str
    shape: Annotated[list[Size], msgspec.Meta(min_length=1, max_length=2)]
    datatype: Literal["BYTES", *_NUMBERS]  # type: ignore[valid-type]
    data: list[Value] | None = None
    parameters: Parameters | None = None


class WantedOutput(msgspec.Struct):
    name: str
    parameters: Parameters = msgspec.field(default_factory=Parameters)


class InferRequest(msgspec.Struct):
    inputs: list[Tensor]
    outputs: list[WantedOutput] = []
    id: str | None = None
    parameters: Parameters = msgspec.field(default_factory=Parameters)


class InferResponse(msgspec.Struct, omit_defaults=True):
    """`model_version` is the model's id. `parameters` say so if it was trained on generated rows."""

    model_name: str
    model_version: str
    outputs: list[Tensor]
    id: str | None = None
    parameters: dict[str, str] = {}


_REQUEST = msgspec.json.Decoder(InferRequest)


def describe(model: Served) -> dict[str, Any]:
    encoder = model.predictor.requests
    return {
        "name": MODEL_NAME,
        "versions": [model.id],
        "platform": "recsys",
        "inputs": [
            {
                "name": name,
                "datatype": "FP64" if name in encoder.numeric else "BYTES",
                "shape": [-1, -1] if name in encoder.listed else [-1],
            }
            for name in encoder.schema.inputs
        ],
        "outputs": [{"name": name, "datatype": "FP32", "shape": [-1]} for name in model.predictor.names],
    }


def read_request(
    body: bytes, json_length: str | None, model: Served, max_rows: int
) -> tuple[Job, InferRequest]:
    if json_length is not None and not (json_length.isdecimal() and len(json_length) < 20):
        raise DataError(f"{JSON_LENGTH_HEADER} must be a number of bytes")
    end = len(body) if json_length is None else int(json_length)
    request, encoder = _REQUEST.decode(body[:end]), model.predictor.requests
    if unknown := [
        output.name[:60] for output in request.outputs if output.name not in model.predictor.names
    ]:
        raise DataError(
            f"there is no output {unknown[0]!r}; the outputs are {', '.join(model.predictor.names)}"
        )
    tensors: dict[str, tuple[Tensor, bytes | None]] = {}
    for tensor in request.inputs:
        if tensor.name in tensors:
            raise DataError(f"input {tensor.name[:60]!r} appears more than once")
        size = tensor.parameters.binary_data_size if tensor.parameters else None
        tensors[tensor.name] = tensor, None if size is None else body[end : end + size]
        end += size or 0
    if end != len(body):
        raise DataError(f"the body has {len(body):,} bytes, but its JSON and binary tensors take {end:,}")
    found, _ = encoder.match(tuple(tensors), ())
    rows = max(tensor.shape[0] for tensor in request.inputs)
    check_rows(rows, max_rows)
    columns, context = {}, {}
    for name, key in found.items():
        values = _read_column(
            *tensors[key], is_listed=name in encoder.listed, has_ids=name not in encoder.numeric
        )
        if len(values) == rows:
            columns[name] = values
        elif len(values) == 1:
            context[name] = values[0]
        else:
            raise DataError(f"input {key!r} has {len(values)} rows; it must have {rows}, or one for all")
    return Job(model, columns, context, rows, len(body)), request


def write_response(
    request: InferRequest, model: Served, predictions: dict[str, np.ndarray]
) -> tuple[bytes, bytes]:
    """The JSON, and the binary tensors that follow it."""
    outputs, binary = [], b""
    for name, wanted in {
        output.name: output for output in request.outputs or map(WantedOutput, predictions)
    }.items():
        values, is_binary = predictions[name], wanted.parameters.binary_data
        outputs.append(tensor := Tensor(name, [len(values)], "FP32"))
        if request.parameters.binary_data_output if is_binary is None else is_binary:
            binary += values.astype("<f4").tobytes()
            tensor.parameters = Parameters(binary_data_size=4 * len(values))
        else:
            tensor.data = values.tolist()
    response = InferResponse(MODEL_NAME, model.id, outputs, request.id, model.predictor.synthetic_mark)
    return msgspec.json.encode(response), binary


def _read_column(tensor: Tensor, binary: bytes | None, *, is_listed: bool, has_ids: bool) -> list[Any]:
    """A value for each row."""
    rows, width = tensor.shape[0], math.prod(tensor.shape[1:])
    items: list[Any] = tensor.data or []
    if binary is not None:
        items = _read_binary(tensor, binary)
    elif len(items) == rows and all(isinstance(row, list) and len(row) == width for row in items):
        items = list(chain.from_iterable(items))
    if len(items) != rows * width or list in set(map(type, items)):
        raise DataError(f"the data of input {tensor.name!r} do not have its shape {tensor.shape}")
    if has_ids and tensor.datatype in ("FP16", "FP32"):
        items = _narrow_ids(tensor, items, width)
    if is_listed and len(tensor.shape) == 2:
        return [items[row * width : (row + 1) * width] for row in range(rows)]
    if width != 1:
        raise DataError(
            f"input {tensor.name!r} takes one value for each row, but has the shape {tensor.shape}"
        )
    return items


def _narrow_ids(tensor: Tensor, items: list[Any], width: int) -> list[Any]:
    """Ids or times in a narrow float type. As Python's floats, rounded ones would pass for exact."""
    dtype = np.dtype(_NUMBERS[tensor.datatype])
    exact = 2 ** (np.finfo(dtype).nmant + 1)
    for at, item in enumerate(items):
        if type(item) in (int, float) and abs(item) >= exact:
            raise DataError(
                f"row {at // width + 1}: column {tensor.name!r} holds {item!s:.30}, which is not an exact "
                f"id or time in {tensor.datatype}, from {exact:,} on; send it as INT64 or BYTES"
            )
    return [dtype.type(item) if type(item) in (int, float) else item for item in items]


def _read_binary(tensor: Tensor, binary: bytes) -> list[Any]:
    try:
        if tensor.datatype != "BYTES":
            return np.frombuffer(binary, _NUMBERS[tensor.datatype]).tolist()
        items, end = [], 0
        while end < len(binary):
            start, end = end + 4, end + 4 + int.from_bytes(binary[end : end + 4], "little")
            if end > len(binary):
                raise ValueError("the last item is cut short")
            items.append(binary[start:end].decode())
    except ValueError as error:
        raise DataError(f"input {tensor.name!r} is not binary {tensor.datatype} data: {error}") from None
    return items
