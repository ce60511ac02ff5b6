"""From an encoded request to predictions, by the quickest way that the model and the device allow."""

from collections.abc import Callable
from typing import cast

import numpy as np
import torch
from torch import Tensor

from recsys.data.features.records import RecordLayout
from recsys.data.features.request import EncodedRequest
from recsys.devices import plain_modes
from recsys.inference.folding import FEWEST_ROWS, FoldedDLRM
from recsys.inference.lookup import HostLookup
from recsys.jagged import JaggedBatch
from recsys.models import DLRM, ClickModel

_MOST_ROWS = 4096
_MOST_IDS = 2**18  # In one call of the model. A short request may repeat a long context in many rows.


class RequestScorer:
    def __init__(self, model: ClickModel, layout: RecordLayout, device: torch.device) -> None:
        self._model, self._device = model, device
        self._shape = (-1, len(model.tasks.members)) if model.tasks.named else (-1,)
        self._score: Callable[[EncodedRequest], np.ndarray] = self._through_the_layers
        if device.type == "cpu" and model.tables.features == layout.features:  # A tower may spread them.
            self._lookup, self._score = HostLookup(model.tables), self._on_the_host
            self._folded = FoldedDLRM(model.tower) if type(model.tower) is DLRM and model.tower.top else None

    def __call__(self, request: EncodedRequest) -> np.ndarray:
        with torch.inference_mode(), plain_modes():
            return np.concatenate([self._score(own) for own in request.pieces(_MOST_ROWS, _MOST_IDS)])

    def _on_the_host(self, request: EncodedRequest) -> np.ndarray:
        dense, looked_up = torch.from_numpy(request.dense), self._lookup(request.features, len(request))
        if self._folded and len(request) >= FEWEST_ROWS:
            is_shared = [own.rows == 1 for own in request.features]
            if 4 * sum(is_shared) >= len(is_shared):
                return self._predict(self._folded(dense, cast(Tensor, looked_up), is_shared)).numpy()
        return self._predict(self._model.tower(dense, looked_up)).numpy()

    def _through_the_layers(self, request: EncodedRequest) -> np.ndarray:
        ids, lengths, weights = request.repeated()
        scales = None if weights is None else torch.from_numpy(weights)
        sparse = JaggedBatch.from_lengths(torch.from_numpy(ids), torch.from_numpy(lengths), scales).to(
            self._device
        )
        return self._predict_batch(torch.from_numpy(request.dense).to(self._device), sparse).cpu().numpy()

    def _predict_batch(self, dense: Tensor, sparse: JaggedBatch) -> Tensor:
        return self._predict(self._model(dense, sparse))

    def _predict(self, outputs: Tensor) -> Tensor:
        return self._model.tasks.predict(outputs.float().reshape(self._shape))
