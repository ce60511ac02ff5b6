"""Encoded rows as fixed-size records, and the batches made of them."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from recsys.data.batch import Batch
from recsys.jagged import JaggedBatch


@dataclass(frozen=True)
class RecordLayout:
    """A row's label, dense values and ids, side by side, so that fetching a shuffled row is one read."""

    num_dense: int
    features: tuple[str, ...]

    @cached_property
    def dtype(self) -> np.dtype:
        return np.dtype(
            [("label", "<f4"), ("dense", "<f4", (self.num_dense,)), ("ids", "<i4", (len(self.features),))]
        )

    def batches(self, records: np.ndarray, *, labelled: bool = True, pin_memory: bool = False) -> list[Batch]:
        """Turn `records` of shape `[batches, batch]` into batches, which share their offsets."""

        def contiguous(array: np.ndarray, dtype: torch.dtype) -> Tensor:
            tensor = torch.empty(array.shape, dtype=dtype, device="cpu", pin_memory=pin_memory)
            # NumPy copies on this thread alone; torch would compete with the model for every core.
            np.copyto(tensor.numpy(), array)
            return tensor

        bags = len(self.features) * records.shape[1]
        fits_int32 = bags <= np.iinfo(np.int32).max
        index_dtype = torch.int32 if fits_int32 else torch.int64
        offsets = contiguous(np.arange(bags + 1, dtype=np.int32 if fits_int32 else np.int64), index_dtype)
        values = contiguous(records["ids"].transpose(0, 2, 1), index_dtype).flatten(1)
        dense = contiguous(records["dense"], torch.float32)
        labels = contiguous(records["label"], torch.float32)
        return [
            Batch(
                batch_dense,
                JaggedBatch(batch_values, offsets, num_features=len(self.features), keys=self.features),
                batch_labels if labelled else None,
            )
            for batch_dense, batch_values, batch_labels in zip(dense, values, labels, strict=True)
        ]
