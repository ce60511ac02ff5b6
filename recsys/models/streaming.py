"""Writing a safetensors file piece by piece. The library's own writer needs every tensor in memory."""

import json
import math
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import safetensors.torch
import torch
from torch import Tensor


class StreamedWeight(NamedTuple):
    """`pieces` gives the tensor's rows in order, some at a time."""

    shape: Sequence[int]
    dtype: torch.dtype
    pieces: Iterable[Tensor]


def write_streamed(weights: Mapping[str, StreamedWeight], path: Path, metadata: Mapping[str, str]) -> None:
    # The widest types go first, which keeps every tensor aligned.
    names = sorted(weights, key=lambda name: (-weights[name].dtype.itemsize, name))
    header: dict[str, object] = {"__metadata__": dict(metadata)}
    end = 0
    for name in names:
        shape, dtype, _ = weights[name]
        start, end = end, end + math.prod(shape) * dtype.itemsize
        header[name] = {"dtype": _type_code(dtype), "shape": list(shape), "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for name in names:
            for piece in weights[name].pieces:
                file.write(piece.cpu().contiguous().flatten().view(torch.uint8).numpy().data)
        assert file.tell() == 8 + len(text) + end


def _type_code(dtype: torch.dtype) -> str:
    """The format's name for `dtype`, as the library spells it."""
    ((_, described),) = safetensors.deserialize(safetensors.torch.save({"": torch.zeros(1, dtype=dtype)}))
    return described["dtype"]
