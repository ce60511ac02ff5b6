"""The bundles of tensors and scalars that the launchers take. Importing this needs no Triton."""

from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor

# In a matrix of max-pooling winners, this marks the columns of features that pool some other way.
EVERY_ID_WINS = -2
# Positions and bag numbers are int32, and kernels look a little past the end.
MOST_IDS = 2**31 - 2**16
BAD_ID_REPORT, BAD_OFFSETS_REPORT, REFUSAL_REPORT, NO_ROOM_REPORT, BAD_TARGET_REPORT = 1, 2, 3, 4, 5


class Bags(NamedTuple):
    """Feature-major bags of ids."""

    ids: Tensor
    offsets: Tensor | None  # the last one may be left out; None if all bags have one size
    per_sample_weights: Tensor | None
    batch_size: int
    padded: bool = False  # whether ids may go on past the last offset


class Packing(NamedTuple):
    """How each of a lookup's quantized tables is stored."""

    bits: tuple[int, ...]
    index_maps: Mapping[int, Tensor]  # by pruned table: each id's row, or -1 for one that reads as zeros


class Trace(NamedTuple):
    """What backward needs to know of each id. It shares no memory with the lookup's inputs."""

    keys: Tensor  # the row, numbered over all tables; the number of rows for padding and bad ids
    bags: Tensor  # example * num_features + feature: int32, or int64 in a stacked layout
    scales: Tensor | None  # the factor on the bag's output gradient


class Settings(NamedTuple):
    """What to do with a row's summed gradient."""

    action: str
    lr: float | Tensor = 0.0
    eps: float = 0.0
    weight_decay: float = 0.0
    betas: tuple[float, float] = (0.0, 0.0)
    seed: int = 0


class FaultChannel(NamedTuple):
    """Where a kernel reports bad input."""

    flag: Tensor  # int32, on the device: holds back updates
    mailbox: Tensor  # int64 [6], in pinned host memory: the host polls it without a sync
    sender: int  # tells the host which tables the report is about
    report_ids: bool  # or else bad ids are only passed over


def index_dtype(largest: int) -> torch.dtype:
    return torch.int32 if largest < 2**31 else torch.int64


def compute_dtype(table_dtype: torch.dtype) -> torch.dtype:
    return torch.float64 if table_dtype == torch.float64 else torch.float32
