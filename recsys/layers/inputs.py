"""Checking the arguments of a layer's call, and turning them into bags."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from recsys.jagged import JaggedBatch, OffsetsError, check_indices, kind_of
from recsys.kernels.common.arguments import Bags


def bags_from_batch(batch: JaggedBatch, features: Sequence[str]) -> Bags:
    if not isinstance(batch, JaggedBatch):
        raise TypeError(
            f"a collection takes a JaggedBatch, got {type(batch).__name__}; see JaggedBatch.from_lengths, "
            "from_lists and from_keyed_jagged_tensor"
        )
    if batch.num_features != len(features):
        raise ValueError(
            f"the batch has {batch.num_features} features, but the tables have {len(features)}: {features}"
        )
    if batch.keys is not None and batch.keys != features:
        raise ValueError(f"the batch has the features {batch.keys}, but the tables expect {features}")
    return Bags(batch.values, batch.offsets, batch.weights, batch.batch_size, batch.padded)


def bags_from_arguments(
    name: str, layer: Any, input: Tensor, offsets: Tensor | None, per_sample_weights: Tensor | None
) -> Bags:
    """The bags that an `nn.EmbeddingBag` set up as `layer` would see. `name` is the table's."""
    mode, include_last_offset = layer.mode, layer.include_last_offset
    where = f"table {name!r}:"
    check_indices(f"{where} input", input)
    if input.dim() == 2 and offsets is not None:
        raise ValueError(f"{where} a 2-D input is one bag per row, so offsets must be None")
    if per_sample_weights is not None:
        if not isinstance(per_sample_weights, Tensor) or not per_sample_weights.is_floating_point():
            raise TypeError(
                f"{where} per_sample_weights must be a float tensor, got {kind_of(per_sample_weights)}"
            )
        if mode != "sum":
            raise ValueError(f"{where} per_sample_weights need mode='sum', but the mode is {mode!r}")
        if per_sample_weights.shape != input.shape:
            raise ValueError(
                f"{where} per_sample_weights have shape {tuple(per_sample_weights.shape)}, "
                f"but the input has shape {tuple(input.shape)}"
            )
    if input.is_nested:
        offsets, include_last_offset = input.offsets(), True  # type: ignore[attr-defined]
        input, per_sample_weights = (
            input.values(),
            None if per_sample_weights is None else per_sample_weights.values(),
        )

    if input.dim() == 2:
        batch_size = input.shape[0]
    elif input.dim() != 1:
        raise ValueError(f"{where} input must be 1-D or 2-D, got shape {tuple(input.shape)}")
    elif offsets is None:
        raise ValueError(f"{where} a 1-D input needs offsets")
    else:
        check_indices(f"{where} offsets", offsets, dims=1)
        batch_size = offsets.shape[0] - int(include_last_offset)
        if batch_size < 0:
            raise OffsetsError(f"{where} with include_last_offset, offsets need at least one entry")
    for argument, tensor in (("offsets", offsets), ("per_sample_weights", per_sample_weights)):
        if tensor is not None and tensor.device != input.device:
            raise ValueError(f"{where} {argument} are on {tensor.device}, but the ids are on {input.device}")
    weights = None if per_sample_weights is None else per_sample_weights.flatten()
    return Bags(input.flatten() if offsets is None else input, offsets, weights, batch_size)
