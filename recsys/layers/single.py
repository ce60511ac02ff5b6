"""Layers with one table: drop-ins for `nn.EmbeddingBag` and `nn.Embedding`, and `MultiEmbedding`."""

from collections.abc import Sequence
from typing import Any, ClassVar, Self

import torch
from torch import Tensor, nn

from recsys.jagged import check_indices
from recsys.kernels.common.arguments import Bags
from recsys.layers.base import TableLayer, TableSet
from recsys.layers.inputs import bags_from_arguments
from recsys.layers.local_tables import LocalTables
from recsys.ops.embedding import custom_ops
from recsys.ops.embedding.passes import check_dtype
from recsys.ops.layout import Table, layout_of
from recsys.tables import TableSpec


def single_table_spec(
    rows: int, dim: int, mode: str, padding_idx: int | None, by_frequency: bool
) -> TableSpec:
    """That of a layer with just one table, under the name that errors call it by."""
    options: Any = {"mode": mode, "padding_idx": padding_idx, "scale_grad_by_freq": by_frequency}
    return TableSpec(f"weight[{rows} x {dim}]", num_embeddings=rows, embedding_dim=dim, **options)


def renormalize(layer: Any, weight: Tensor, ids: Tensor) -> None:
    """Apply any `max_norm` of the layer to the rows `ids`."""
    if layer.max_norm is not None and ids.device == weight.device:
        with torch.no_grad():
            custom_ops.renormalize(weight, ids, layer.max_norm, layer.norm_type)


class _SingleTable(TableLayer):
    """Takes its arguments, attributes and initial values from the torch layer that follows it in the MRO."""

    weight: Tensor
    max_norm: float | None
    norm_type: float
    padding_idx: int | None
    scale_grad_by_freq: bool
    _layout_options: ClassVar[dict[str, bool]] = {}

    def __init__(self, *args: Any, device: Any = None, out_of_range: str = "error", **kwargs: Any) -> None:
        # `device` is spelt out because `nn.utils.skip_init` looks for it in the signature.
        super().__init__(*args, **kwargs, **({} if device is None else {"device": device}))
        check_dtype("dtype", self.weight.dtype)
        if not self.weight.is_contiguous():
            self.weight.data = self.weight.data.contiguous()
        self.out_of_range = out_of_range

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        # torch's layers read these attributes on every call, so changing one later must work here too.
        watched = ("out_of_range", "weight", "num_embeddings", "mode", "padding_idx", "scale_grad_by_freq")
        if name in watched and "out_of_range" in self.__dict__ and self.weight is not None:
            self._describe_table()

    def _describe_table(self) -> None:
        (rows, dim), mode = self.weight.shape, getattr(self, "mode", "sum")
        spec = single_table_spec(rows, dim, mode, self.padding_idx, self.scale_grad_by_freq)
        layout = layout_of([Table.from_spec(spec)], out_of_range=self.out_of_range, **self._layout_options)
        self._name = spec.name
        if "_tables" in self.__dict__ and self._tables.layout.shapes == layout.shapes:
            self._tables.layout = layout  # what is pending stays so
        else:
            self._tables = LocalTables(layout)

    @classmethod
    def from_pretrained(
        cls, embeddings: Tensor, *args: Any, out_of_range: str = "error", **kwargs: Any
    ) -> Self:
        """As in torch: the layer uses `embeddings` without a copy, and is frozen unless `freeze=False`."""
        layer = super().from_pretrained(embeddings, *args, **kwargs)  # type: ignore[misc]
        layer.out_of_range = out_of_range
        return layer

    def _pool(self, bags: Bags) -> Tensor:
        weight = self.weight
        renormalize(self, weight, bags.ids)
        return self._tables.pool(self, [weight], bags, weight.dtype)

    def _table_sets(self) -> list[tuple[TableSet, Sequence[Tensor]]]:
        # A parametrized weight is computed, so no optimizer holds it.
        weight = self._parameters.get("weight")
        return [] if weight is None else [(self._tables, [weight])]


class EmbeddingBag(_SingleTable, nn.EmbeddingBag):  # type: ignore[misc]
    """`nn.EmbeddingBag` on the fused kernels: the same arguments, call and `state_dict`.

    One more keyword, `out_of_range="ignore"`, treats ids outside the table as padding.
    """

    def forward(
        self, input: Tensor, offsets: Tensor | None = None, per_sample_weights: Tensor | None = None
    ) -> Tensor:
        bags = bags_from_arguments(self._name, self, input, offsets, per_sample_weights)
        return self._pool(bags)


class Embedding(_SingleTable, nn.Embedding):  # type: ignore[misc]
    """`nn.Embedding` on the fused kernels: the same arguments, call and `state_dict`.

    One more keyword, `out_of_range="ignore"`, gives zeros for ids outside the table.
    """

    _layout_options: ClassVar[dict[str, bool]] = {"reads_padding": True}

    def forward(self, input: Tensor) -> Tensor:
        check_indices(f"table {self._name!r}: input", input)
        if input.is_nested:
            offsets, lengths = input.offsets(), input.lengths()  # type: ignore[attr-defined]
            return torch.nested.nested_tensor_from_jagged(self.forward(input.values()), offsets, lengths)
        pooled = self._pool(Bags(input.reshape(-1), None, None, input.numel()))
        return pooled.view(*input.shape, pooled.shape[1])


class MultiEmbedding(_SingleTable, nn.Embedding):  # type: ignore[misc]
    """A lookup in which each column has its own id: `out[..., d] = weight[ids[..., d], d]`.

    It takes the arguments of `Embedding`. Frequencies are counted, and sparse gradients and updates are
    made, cell by cell.
    """

    _layout_options: ClassVar[dict[str, bool]] = {"cells": True}

    def forward(self, input: Tensor) -> Tensor:
        check_indices(f"table {self._name!r}: input", input)
        dim = self.weight.shape[1]
        if input.dim() == 0 or input.shape[-1] != dim:
            raise ValueError(
                f"table {self._name!r}: input needs one id per column, so a last dimension of {dim}; "
                f"got shape {tuple(input.shape)}"
            )
        return self._pool(Bags(input.reshape(-1), None, None, input.numel() // dim)).view(input.shape)
