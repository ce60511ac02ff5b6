"""The backend on our Triton kernels. `torch.py` documents the functions."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor

from recsys.kernels.common import tiles
from recsys.kernels.common.arguments import Bags, Packing, Settings, compute_dtype
from recsys.kernels.common.geometry import MODE_CODES, Feature, Geometry, distances, locate
from recsys.kernels.common.launch import on_device
from recsys.kernels.common.sort import can_sort, radix_sort
from recsys.kernels.embedding import cells, per_id
from recsys.kernels.embedding import pool as pooling
from recsys.kernels.embedding.reduce import Targets, Terms, reduce_runs
from recsys.kernels.embedding.trace import trace
from recsys.ops.embedding.gradient import Gradient, Pooled, TableState
from recsys.ops.faults import fault_channel
from recsys.ops.launch_plans import LaunchPlans
from recsys.ops.layout import Layout, cached_with_first
from recsys.ops.streams import SideStream


@cached_with_first
def geometry_of(layout: Layout, device: torch.device) -> Geometry:
    features = [
        Feature(
            table=index,
            rows=table.rows,
            dim=table.dim,
            column=0 if layout.stacked else layout.first_columns[index] + feature * table.dim,
            mode=MODE_CODES[table.mode],
            padding=-1 if table.padding_idx is None else table.padding_idx,
            first_key=layout.first_keys[index],
            by_frequency=int(table.by_frequency),
            first_row=table.first_row,
            first_column=table.first_column,
            salt=table.salt,
            full_dim=table.dim + table.other_columns,
            row_step=table.row_step,
            resident_rows=table.cache_rows or table.rows,
        )
        for index, table in enumerate(layout.tables)
        for feature in range(table.num_features)
    ]
    return Geometry(features, device, layout.reads_padding)


def pool(
    layout: Layout,
    weights: Sequence[Tensor],
    packing: Packing | None,
    bags: Bags,
    result: Pooled,
    traced: bool,
    side_stream: SideStream | None,
    slots: Tensor | None,
) -> Pooled:
    device, (output, _, counts, winners, _) = bags.ids.device, result
    geometry = geometry_of(layout, device)
    with on_device(device):
        pooling.pool(
            geometry, weights, packing, bags, (output, counts, winners), fault_channel(layout, device), slots
        )
        if not traced:
            return result
        with nullcontext() if side_stream is None else side_stream.branch(bags, counts):
            noted = trace(geometry, bags, counts, compute_dtype(weights[0].dtype))
            return Pooled(
                output,
                noted,
                counts,
                winners,
                None if side_stream is None else sort(noted.keys, layout.num_keys),
            )


def gather_cells(layout: Layout, weight: Tensor, ids: Tensor, output: Tensor, keys: Tensor | None) -> None:
    (feature,) = geometry_of(layout, ids.device).features
    with on_device(ids.device):
        cells.gather_cells(weight, ids, output, keys, fault_channel(layout, ids.device), feature.padding)


def sort(keys: Tensor, largest: int) -> tuple[Tensor, Tensor]:
    if not can_sort(keys):
        return keys.sort(stable=True)
    with on_device(keys.device):
        return radix_sort(keys, largest)


@cached_with_first
def _by_width(layout: Layout, tables: tuple[int, ...]) -> list[tuple[int, ...]]:
    """A program holds whole rows, so narrow tables are kept out of the launches for much wider ones."""
    groups: list[list[int]] = []
    for index in sorted(tables, key=lambda index: -layout.tables[index].dim):
        if not groups or not tiles.share_a_launch(layout.tables[groups[-1][0]].dim, layout.tables[index].dim):
            groups.append([])
        groups[-1].append(index)
    return [tuple(group) for group in groups]


def updater(
    layout: Layout, weights: Mapping[int, Tensor], states: Mapping[int, TableState]
) -> Callable[..., None]:
    reduce, plans = _reducer(layout, weights, states), LaunchPlans()

    def work(fields: tuple[Any, ...], settings: Settings, *tensors: Tensor | None, **lr: Any) -> None:
        reduce(Gradient(*fields), settings._replace(**lr), *tensors)

    def update(
        gradient: Gradient, settings: Settings, *, factor: Tensor | None, hold: Tensor, squares: Tensor | None
    ) -> None:
        if len(weights) < len(layout.tables):
            gradient.sort()  # for the others too
        lr = {}
        if isinstance(settings.lr, float):  # A schedule may change it in every step.
            lr, settings = {"lr": settings.lr}, Settings(settings.action, 0.0, *settings[2:])
        plans.run(work, hold.device, gradient.fields(), settings, factor, hold, squares, **lr)

    return update


def _reducer(
    layout: Layout, weights: Mapping[int, Tensor], states: Mapping[int, TableState] | None = None
) -> Callable[..., None]:
    geometry, launches = geometry_of(layout, next(iter(weights.values())).device), []
    for tables in _by_width(layout, tuple(weights)):
        kinds: list[Sequence[Tensor | None]] = [[weights[index] for index in tables]]
        if states is not None:
            kinds += zip(*[states[index] for index in tables], strict=True)
        located = [(None, ()) if kind[0] is None else distances(kind) for kind in kinds]  # type: ignore[arg-type]
        places = locate(geometry, tables, *[starts for _, starts in located])
        launches.append((places, Targets(*[base for base, _ in located])))  # type: ignore[arg-type]

    def reduce(
        gradient: Gradient,
        settings: Settings,
        factor: Tensor | None = None,
        hold: Tensor | None = None,
        squares: Tensor | None = None,
    ) -> None:
        terms = Terms(
            gradient.trace,
            *gradient.sort(),
            gradient.output_gradient,
            gradient.winners,
            gradient.by_frequency,
            gradient.slots,
        )
        with on_device(geometry.device):
            for places, targets in launches:
                reduce_runs(geometry, places, terms, targets, settings, factor, hold, squares)

    return reduce


def store(gradient: Gradient, targets: Mapping[int, Tensor], *, any_order: bool = False) -> None:
    base, starts = distances(list(targets.values()))
    geometry = geometry_of(gradient.layout, base.device)
    wide_enough = base.dtype == compute_dtype(base.dtype)
    if any_order and wide_enough and tiles.atomics_are_faster(max(geometry.dims), len(gradient.trace.keys)):
        places = locate(geometry, tuple(targets), starts)
        with on_device(base.device):
            per_id.add_atomically(
                geometry, places, base, gradient.trace, gradient.output_gradient, gradient.winners
            )
    else:
        _reducer(gradient.layout, targets)(gradient, Settings("store"))


def row_squares(
    gradient: Gradient, weights: Mapping[int, Tensor], factor: Tensor | None, weight_decay: float = 0.0
) -> Tensor:
    squares = torch.zeros_like(gradient.trace.keys, dtype=compute_dtype(next(iter(weights.values())).dtype))
    settings = Settings("squares", weight_decay=weight_decay)
    _reducer(gradient.layout, weights)(gradient, settings, factor=factor, squares=squares)
    return squares


def per_sample_gradient(gradient: Gradient, weights: Sequence[Tensor], counts: Tensor | None) -> Tensor:
    device = gradient.output_gradient.device
    geometry = geometry_of(gradient.layout, device)
    with on_device(device):
        return per_id.per_sample_gradient(
            geometry,
            weights,
            gradient.trace,
            counts,
            gradient.output_gradient,
            gradient.winners,
            gradient.slots,
        )
