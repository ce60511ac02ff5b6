"""A batch of variable-length id lists for several features."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from itertools import chain
from typing import Any, Self

import torch
from torch import Tensor

from recsys.torch_private import mark_length_dynamic

INDEX_DTYPES = (torch.int32, torch.int64)


class OffsetsError(ValueError, RuntimeError):
    """Offsets that do not cut the ids into bags. torch's layers raise a `RuntimeError` for these."""


@dataclass(frozen=True, eq=False)
class JaggedBatch:
    """One bag of ids for each feature and example, stored feature by feature.

    The bag of feature `f` and example `b` is `values[offsets[i]:offsets[i + 1]]`, with
    `i = f * batch_size + b`. Shapes and types are checked here. Ids and offsets are checked by the
    lookup, where that costs no host sync.

    Attributes:
        values: `[ids]`, int32 or int64.
        offsets: `[num_features * batch_size + 1]`, int32 or int64.
        weights: `[ids]`, optional. Each looked-up row is multiplied by its weight before pooling.
        keys: Feature names, optional. With them, a collection refuses features in the wrong order.
        padded: Whether `values` may have unused room after the last offset.
        feature_capacity: The most ids that an unpooled feature may have, optional. It gets so many vectors.
    """

    values: Tensor
    offsets: Tensor
    _: KW_ONLY
    num_features: int
    weights: Tensor | None = None
    keys: Sequence[str] | None = None
    padded: bool = False
    feature_capacity: int | None = None

    def __post_init__(self) -> None:
        check_indices("values", self.values, dims=1)
        check_indices("offsets", self.offsets, dims=1)
        bags = self.offsets.numel() - 1
        if self.num_features < 1 or bags < 0 or bags % self.num_features:
            raise OffsetsError(
                f"offsets must have num_features * batch_size + 1 entries, with at least one feature; "
                f"got {bags + 1} entries for {self.num_features} features"
            )
        if self.weights is not None:
            if not isinstance(self.weights, Tensor) or not self.weights.is_floating_point():
                raise TypeError(f"weights must be a floating-point tensor, got {kind_of(self.weights)}")
            if self.weights.shape != self.values.shape:
                raise ValueError(
                    f"weights must have one entry per id: got shape {tuple(self.weights.shape)} "
                    f"for {self.values.numel()} ids"
                )
        for name, tensor in (("offsets", self.offsets), ("weights", self.weights)):
            if tensor is not None and tensor.device != self.values.device:
                raise ValueError(f"{name} are on {tensor.device}, but values are on {self.values.device}")
        if self.keys is not None:
            object.__setattr__(self, "keys", tuple(self.keys))
            if len(self.keys) != self.num_features:
                raise ValueError(f"got {len(self.keys)} keys for {self.num_features} features")
        if self.feature_capacity is not None and self.feature_capacity < 0:
            raise ValueError(f"feature_capacity must be at least 0, got {self.feature_capacity}")
        mark_length_dynamic(self.values)
        mark_length_dynamic(self.weights)

    @classmethod
    def from_lengths(
        cls,
        values: Tensor,
        lengths: Tensor,
        weights: Tensor | None = None,
        *,
        keys: Sequence[str] | None = None,
    ) -> Self:
        """Build a batch from feature-major `values` and bag `lengths` of shape `[features, batch]`."""
        check_indices("lengths", lengths, dims=2)
        ends = lengths.flatten().cumsum(0, dtype=lengths.dtype)
        offsets = torch.nn.functional.pad(ends, (1, 0))
        return cls(values, offsets, num_features=lengths.shape[0], weights=weights, keys=keys)

    @classmethod
    def from_lists(
        cls,
        ids: Mapping[str, Sequence[Sequence[int]]] | Sequence[Sequence[Sequence[int]]],
        weights: Mapping[str, Sequence[Sequence[float]]] | Sequence[Sequence[Sequence[float]]] | None = None,
    ) -> Self:
        """Build a batch from `ids[feature][example]`, a list of ids. A mapping's keys become `keys`.

        `weights` is nested in the same way. Features that a mapping of weights leaves out get weight 1.
        """
        features = _by_feature(ids)
        lengths = {name: [len(bag) for bag in bags] for name, bags in features.items()}
        batch_sizes = {name: len(row) for name, row in lengths.items()}
        if len(set(batch_sizes.values())) != 1:
            raise ValueError(f"need one or more features with equally many examples, got {batch_sizes}")
        flat_ids = [value for bags in features.values() for bag in bags for value in bag]
        flat_weights = None
        if weights is not None:
            weights_of = _by_feature(weights)
            for name, bags in weights_of.items():
                if [len(bag) for bag in bags] != lengths.get(name):
                    raise ValueError(f"the weights of feature {name!r} do not match its ids bag for bag")
            per_feature = (
                chain.from_iterable(weights_of[name]) if name in weights_of else [1.0] * sum(row)
                for name, row in lengths.items()
            )
            flat_weights = torch.tensor(list(chain.from_iterable(per_feature)), dtype=torch.float32)
        return cls.from_lengths(
            # The type is inferred so that a float id is refused instead of truncated.
            torch.tensor(flat_ids) if flat_ids else torch.empty(0, dtype=torch.int64),
            torch.tensor(list(lengths.values()), dtype=torch.int64),
            flat_weights,
            keys=tuple(ids) if isinstance(ids, Mapping) else None,
        )

    @classmethod
    def from_keyed_jagged_tensor(cls, batch: Any) -> Self:
        """Wrap a TorchRec `KeyedJaggedTensor`, sharing its memory."""
        if batch.variable_stride_per_key():
            raise ValueError("a KeyedJaggedTensor with a different batch size per key is not supported")
        keys = batch.keys()
        return cls(
            batch.values(),
            batch.offsets(),
            num_features=len(keys),
            weights=batch.weights_or_none(),
            keys=keys,
        )

    @property
    def batch_size(self) -> int:
        return (self.offsets.shape[0] - 1) // self.num_features

    @property
    def lengths(self) -> Tensor:
        """`[features, batch]`."""
        return self.offsets.diff().view(self.num_features, self.batch_size)

    @property
    def device(self) -> torch.device:
        return self.values.device

    def most_ids_in_a_feature(self) -> int:
        """The least `feature_capacity` that suits any feature. On a GPU it waits for the device."""
        return int(self.offsets[:: self.batch_size].diff().max()) if self.batch_size else 0

    def to(self, device: torch.device | str | int, *, non_blocking: bool = False) -> Self:
        return self._map(lambda tensor: tensor.to(device, non_blocking=non_blocking))

    def pin_memory(self) -> Self:
        return self._map(Tensor.pin_memory)

    def with_capacity(self, capacity: int, feature_capacity: int | None = None) -> Self:
        """A copy with room for `capacity` ids, whose shapes stay fixed under `copy_`, for CUDA graphs."""
        buffer = replace(
            self,
            values=self.values.new_zeros(capacity),
            offsets=torch.empty_like(self.offsets),
            weights=None if self.weights is None else self.weights.new_zeros(capacity),
            padded=True,
            feature_capacity=feature_capacity,
        )
        return buffer.copy_(self)

    def copy_(self, source: "JaggedBatch", *, non_blocking: bool = False) -> Self:
        """Overwrite this batch with `source`, which has the same features and batch size."""
        count, room = source.values.numel(), self.values.numel()
        if count > room or (count < room and not self.padded):
            raise ValueError(f"cannot copy {count} ids into a batch of {room}; see with_capacity()")
        if source._form() != self._form():
            raise ValueError(f"cannot copy a batch with {source._form()} into one with {self._form()}")
        self.values[:count].copy_(source.values, non_blocking=non_blocking)
        self.offsets.copy_(source.offsets, non_blocking=non_blocking)
        if self.weights is not None and source.weights is not None:
            self.weights[:count].copy_(source.weights, non_blocking=non_blocking)
        return self

    def _form(self) -> dict[str, object]:
        return {
            "features": self.keys or self.num_features,
            "batch_size": self.batch_size,
            "id type": self.values.dtype,
            "weights": self.weights is not None,
        }

    def _map(self, function: Callable[[Tensor], Tensor]) -> Self:
        weights = None if self.weights is None else function(self.weights)
        return replace(self, values=function(self.values), offsets=function(self.offsets), weights=weights)


def _by_feature(nested: Mapping[str, Any] | Sequence[Any]) -> dict[Any, Any]:
    return dict(nested.items() if isinstance(nested, Mapping) else enumerate(nested))


def kind_of(value: object) -> str:
    return str(value.dtype) if isinstance(value, Tensor) else type(value).__name__


def check_indices(name: str, tensor: Tensor, *, dims: int | None = None) -> None:
    if not isinstance(tensor, Tensor) or tensor.dtype not in INDEX_DTYPES:
        raise TypeError(f"{name} must be an int32 or int64 tensor, got {kind_of(tensor)}")
    if dims is not None and tensor.dim() != dims:
        raise ValueError(f"{name} must be {dims}-D, got shape {tuple(tensor.shape)}")
