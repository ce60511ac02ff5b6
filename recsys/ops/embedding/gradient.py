"""A table gradient in the form that backward leaves it: ids and output gradients, not yet summed by row."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor

from recsys.kernels.common.arguments import MOST_IDS, Trace, index_dtype
from recsys.ops.backends import backend_for
from recsys.ops.layout import Layout, cached_with_first, layout_of


class Pooled(NamedTuple):
    """The result of a lookup. All but the output is for backward, and None where it is not needed."""

    output: Tensor  # [batch, output_dim]
    trace: Trace | None
    counts: Tensor | None  # int32 [features * batch]: ids pooled in each bag, if a table takes the mean
    winners: Tensor | None  # int32, like output: the position of the id that won max pooling, or -1
    sorted: tuple[Tensor, Tensor] | None = None  # as in `Gradient`, if the lookup sorted ahead


class TableState(NamedTuple):
    """An optimizer's state for one table, in fp32 (fp64 for fp64 tables)."""

    first: Tensor | None = None
    second: Tensor | None = None
    step: Tensor | None = None  # an int64 scalar that already counts the present step


@dataclass(eq=False)
class Gradient:
    layout: Layout
    trace: Trace
    output_gradient: Tensor  # [batch, output_dim]
    winners: Tensor | None = None
    # False once the tables' frequency scaling is part of the trace's scales.
    by_frequency: bool = True
    # The keys in ascending order, and the position each came from.
    sorted: tuple[Tensor, Tensor] | None = field(default=None, repr=False)
    slots: Tensor | None = None  # with a cache, where each id's row lies

    def __post_init__(self) -> None:
        # Kernels take any row stride, so the slice that `cat` hands back needs no copy.
        if self.output_gradient.stride(1) != 1 or self.winners is not None:
            self.output_gradient = self.output_gradient.contiguous()

    def fields(self) -> tuple[Any, ...]:
        """The form in which a launch plan takes it."""
        return tuple(vars(self).values())

    def sort(self) -> tuple[Tensor, Tensor]:
        if self.sorted is None:
            keys = self.trace.keys
            self.sorted = backend_for(keys.device).sort(keys, self.layout.num_keys)
        return self.sorted

    def full_scales(self, dtype: torch.dtype) -> Tensor:
        """The factor on each id's output gradient, frequency scaling included."""
        keys, bags, scales = self.trace
        if scales is None:
            scales = torch.ones_like(keys, dtype=dtype)
        if not (self.by_frequency and self.layout.by_frequency):
            return scales
        ascending, _ = self.sort()
        frequencies = torch.searchsorted(ascending, keys, right=True) - torch.searchsorted(ascending, keys)
        scaled = _scaled_features(self.layout, keys.device)[bags % self.layout.num_features]
        return scales / torch.where(scaled, frequencies, 1)


@cached_with_first
def _scaled_features(layout: Layout, device: torch.device) -> Tensor:
    return torch.tensor([table.by_frequency for table in layout.feature_tables], device=device)


def join(parts: Sequence[Gradient], factors: Sequence[Tensor | None], dtype: torch.dtype) -> Gradient:
    """The sum of `parts`, each times its factor, as if their batches had been one. `dtype` is for scales."""
    layout = parts[0].layout
    if any(part.layout is not layout for part in parts):
        raise RuntimeError(
            f"table {layout.tables[0].name!r}: its settings changed between calls whose gradients are "
            "accumulated; take a step first, or call zero_grad()"
        )
    num_bags = sum(part.output_gradient.shape[0] for part in parts) * layout.num_features
    if max(0 if layout.stacked else num_bags, sum(part.trace.keys.shape[0] for part in parts)) > MOST_IDS:
        raise RuntimeError(
            f"table {layout.tables[0].name!r}: the accumulated calls hold more than {MOST_IDS} ids or bags; "
            "call zero_grad(), and take steps more often"
        )
    first_examples = accumulate((part.output_gradient.shape[0] for part in parts), initial=0)
    bags = [
        part.trace.bags + first * layout.num_features
        for part, first in zip(parts, first_examples, strict=False)
    ]
    scales = None
    if (
        layout.by_frequency  # counted per call, so it must be settled before the calls are mixed
        or any(part.trace.scales is not None for part in parts)
        or any(factor is not None for factor in factors)
    ):
        scales = torch.cat(
            [
                part.full_scales(dtype) * (1 if factor is None else factor.to(dtype))
                for part, factor in zip(parts, factors, strict=True)
            ]
        )
    first_ids = accumulate((part.trace.keys.shape[0] for part in parts), initial=0)
    winners = [
        torch.where(part.winners >= 0, part.winners + first, part.winners)
        for part, first in zip(parts, first_ids, strict=False)
        if part.winners is not None
    ]
    return Gradient(
        layout,
        Trace(torch.cat([part.trace.keys for part in parts]), torch.cat(bags), scales),
        torch.cat([part.output_gradient for part in parts]),
        torch.cat(winners) if winners else None,
        by_frequency=False,
        slots=None if parts[0].slots is None else torch.cat([part.slots for part in parts]),  # type: ignore[misc]
    )


@cached_with_first
def _flattened(layout: Layout) -> Layout:
    """A lookup of cells as an ordinary one of one-id bags, in a table of one column with a row per cell."""
    (table,) = layout.tables
    return layout_of([table._replace(rows=table.rows * table.dim, dim=1, padding_idx=None)])


def key_dtype(layout: Layout) -> torch.dtype:
    """The type of the keys in a trace, for any layout."""
    return index_dtype((_flattened(layout) if layout.cells else layout).num_keys)


def gradient_of(
    layout: Layout,
    trace: Trace,
    output_gradient: Tensor,
    winners: Tensor | None,
    sorted: tuple[Tensor, Tensor] | None = None,
    slots: Tensor | None = None,
) -> Gradient:
    """The gradient of a lookup, for any layout."""
    if layout.cells:
        return Gradient(_flattened(layout), trace, output_gradient.reshape(-1, 1))
    return Gradient(layout, trace, output_gradient, winners, sorted=sorted, slots=slots)


def by_rows(layout: Layout, gradient: Gradient, dtype: torch.dtype) -> Gradient:
    """A gradient of cells as one of whole rows, for an optimizer whose state is per row.

    Each id then reaches the one column that it "won", as in max pooling.
    """
    (table,) = layout.tables
    keys, positions, _ = gradient.trace
    return Gradient(
        layout_of([table._replace(mode="max")]),
        Trace(keys // table.dim, positions // table.dim, gradient.full_scales(dtype)),
        gradient.output_gradient.reshape(-1, table.dim),
        positions.view(-1, table.dim),
        by_frequency=False,
    )
