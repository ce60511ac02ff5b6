"""Running a model on encoded rows.

A batch goes through the layers. So does a request, unless there is a quicker way to the same scores: a host
lookup on the CPU, or a CUDA graph of the layers on a GPU.
"""

from collections.abc import Callable
from functools import partial
from typing import cast

import numpy as np
import torch
from torch import Tensor

from recsys.data import Batch
from recsys.data.encode.records import RecordLayout
from recsys.data.encode.request import EncodedRequest
from recsys.devices import plain_modes
from recsys.inference.folding import FEWEST_ROWS, FoldedDLRM
from recsys.inference.host_lookup import HostLookup
from recsys.inference.request_graphs import BATCH_SIZES, RequestGraphs
from recsys.jagged import JaggedBatch
from recsys.layers import EmbeddingBagCollection
from recsys.models import DLRM, ClickModel
from recsys.models.input_block import is_built_in
from recsys.ops.backends import backend_name

_MOST_IDS = 2**18  # In one call of the model. A short request may repeat a long context in many rows.


@torch.no_grad()
@plain_modes()
def run_batch(model: ClickModel, batch: Batch, device: torch.device) -> Tensor:
    """The tower's outputs, on the CPU. It waits for its stream alone, as another thread may be capturing."""
    batch = batch.to(device)
    return model(batch.dense, batch.sparse).float().cpu().reshape(model.tasks.shape(len(batch)))


class RequestScorer:
    """No part refers back to it: in a cycle, a dropped model's tables would wait for the collector."""

    def __init__(self, model: ClickModel, layout: RecordLayout, device: torch.device) -> None:
        self._score: Callable[[EncodedRequest], np.ndarray] = partial(_through_the_layers, model, device)
        if device.type == "cpu" and model.tables.features == layout.features:  # A tower may spread them.
            folded = FoldedDLRM(model.tower) if type(model.tower) is DLRM and model.tower.top else None
            self._score = partial(_on_the_host, model, HostLookup(model.tables), folded)
        elif _can_replay(model, device):
            self._score = RequestGraphs(
                lambda dense, sparse: _predict(model, model(dense, sparse)), layout, device
            )

    def __call__(self, request: EncodedRequest) -> np.ndarray:
        with torch.inference_mode(), plain_modes():
            return np.concatenate(
                [self._score(piece) for piece in request.pieces(BATCH_SIZES[-1], _MOST_IDS)]
            )


def _can_replay(model: ClickModel, device: torch.device) -> bool:
    """The PyTorch backend and a cached table wait for the device, and a user's own tower may."""
    tables = model.tables
    is_cached = isinstance(tables, EmbeddingBagCollection) and any(spec.cache_rows for spec in tables.specs)
    return (
        device.type == "cuda"
        and backend_name(device) == "triton"
        and is_built_in(model.tower)
        and not is_cached
    )


def _on_the_host(
    model: ClickModel, lookup: HostLookup, folded: FoldedDLRM | None, request: EncodedRequest
) -> np.ndarray:
    dense, rows = torch.from_numpy(request.dense), len(request)
    if folded and rows >= FEWEST_ROWS:
        is_shared = [column.rows == 1 for column in request.features]
        if 2 * sum(is_shared) >= len(is_shared):
            pooled = cast(Tensor, lookup(request.features, rows, repeat=False))
            return _predict(model, folded(dense, pooled, is_shared)).numpy()
    return _predict(model, model.tower(dense, lookup(request.features, rows))).numpy()


def _through_the_layers(model: ClickModel, device: torch.device, request: EncodedRequest) -> np.ndarray:
    ids, lengths, weights = request.repeated()
    scales = None if weights is None else torch.from_numpy(weights)
    sparse = JaggedBatch.from_lengths(torch.from_numpy(ids), torch.from_numpy(lengths), scales)
    return model.tasks.predict(
        run_batch(model, Batch(torch.from_numpy(request.dense), sparse), device)
    ).numpy()


def _predict(model: ClickModel, outputs: Tensor) -> Tensor:
    return model.tasks.predict(outputs.float().reshape(model.tasks.shape(-1)))
