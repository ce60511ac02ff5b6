"""A collection behind the interface of TorchRec's `EmbeddingBagCollection`."""

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from recsys.jagged import JaggedBatch
from recsys.layers.collection import EmbeddingBagCollection, TrainableCollection
from recsys.tables import TableSpec

_DTYPES = {"FP32": torch.float32, "FP16": torch.float16, "BF16": torch.bfloat16}
# Fields of a config that change what its table is, and have no counterpart here.
_REFUSED = ("num_embeddings_post_pruning", "use_virtual_table")


class TorchRecCollection(nn.Module):
    """Takes TorchRec's configs, `KeyedJaggedTensor` and `state_dict`, and returns its `KeyedTensor`.

    Args:
        tables: `EmbeddingBagConfig`s.
        is_weighted: Whether to apply a batch's weights.
        layer: The class of the collection, such as `ShardedEmbeddingBagCollection`. It is kept as `tables`.
        options: For that class. By default `dtype` and `init` follow the configs, and the output is fp32.
    """

    def __init__(
        self,
        tables: Iterable[Any],
        is_weighted: bool = False,
        device: torch.device | str | int | None = None,
        *,
        layer: type[TrainableCollection] = EmbeddingBagCollection,
        **options: Any,
    ) -> None:
        super().__init__()
        self._configs, self._is_weighted = list(tables), is_weighted
        specs = list(map(_spec_of, self._configs))
        self._keys = [key for spec in specs for key in spec.features]
        self._widths = [spec.embedding_dim for spec in specs for _ in spec.features]
        uses = Counter(self._keys)
        specs = [
            replace(spec, features=[key if uses[key] == 1 else f"{key}@{spec.name}" for key in spec.features])
            for spec in specs
        ]
        defaults: dict[str, Any] = {
            "dtype": options.get("dtype") or _dtype_of(self._configs),
            "output_dtype": torch.float32,
            "init": partial(_initialize, {config.name: config for config in self._configs}),
        }
        self.tables = layer(specs, device=device, **defaults | options)

    def forward(self, features: Any) -> Any:
        """`features` is copied unless its keys are just those of the tables, in their order."""
        from torchrec import KeyedTensor

        if (keys := features.keys()) != self._keys:
            if missing := [key for key in self._keys if key not in keys]:
                raise ValueError(f"the batch lacks the features {missing}; it has {keys}")
            features = features.permute([keys.index(key) for key in self._keys])
        batch, names = JaggedBatch.from_keyed_jagged_tensor(features), self.tables.features
        if self._is_weighted and batch.weights is None:
            raise ValueError("is_weighted is set, but the batch has no weights")
        pooled = self.tables(replace(batch, keys=names, weights=batch.weights if self._is_weighted else None))
        return KeyedTensor(list(names), self._widths, pooled)

    def embedding_bag_configs(self) -> list[Any]:
        return self._configs

    def is_weighted(self) -> bool:
        return self._is_weighted

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *args: Any) -> None:
        # In place, because `load_state_dict` hands the collection its part of this very dict.
        for config in self._configs:
            if (theirs := f"{prefix}embedding_bags.{config.name}.weight") in state_dict:
                state_dict[f"{prefix}tables.{config.name}"] = state_dict.pop(theirs)
        super()._load_from_state_dict(state_dict, prefix, *args)


def _spec_of(config: Any) -> TableSpec:
    if not hasattr(config, "pooling"):
        raise TypeError(f"tables must be TorchRec's EmbeddingBagConfig objects, got {type(config).__name__}")
    for field in _REFUSED:
        if getattr(config, field, None):
            raise ValueError(f"table {config.name!r}: {field} is not supported")
    return TableSpec(
        config.name,
        num_embeddings=config.num_embeddings,
        embedding_dim=config.embedding_dim,
        features=config.feature_names,
        mode=config.pooling.name.lower(),
    )


def _dtype_of(configs: list[Any]) -> torch.dtype:
    types = {config.data_type.name for config in configs} or {"FP32"}
    if len(types) > 1 or not types <= _DTYPES.keys():
        raise ValueError(
            f"the tables must share one data_type of {', '.join(_DTYPES)}, got {', '.join(sorted(types))}; "
            "give dtype, or make a collection for each type"
        )
    return _DTYPES[types.pop()]


def _initialize(configs: Mapping[str, Any], block: Tensor, spec: TableSpec) -> None:
    configs[spec.name].init_fn(block)
