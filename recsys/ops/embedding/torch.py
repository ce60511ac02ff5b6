"""The backend for devices without Triton: vectorised PyTorch, with loops over tables only."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import groupby
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from recsys.kernels.common.arguments import Settings, compute_dtype
from recsys.ops.embedding.gradient import Gradient, TableState
from recsys.ops.embedding.torch_pooling import gather_cells, mean_divisors, pool, sum_bags
from recsys.ops.hashing import round_stochastic, uniform_noise
from recsys.ops.layout import Layout, Table
from recsys.ops.sharding.torch import units_of

__all__ = ["gather_cells", "per_sample_gradient", "pool", "row_squares", "sort", "store", "updater"]


class _Rows(NamedTuple):
    """The summed gradient of the rows that were looked up in one table."""

    table: int
    rows: Tensor
    slots: Tensor  # where they lie
    values: Tensor
    starts: Tensor  # of each row's run among the sorted ids


def _terms(gradient: Gradient, tables: range, positions: Tensor) -> tuple[Tensor, Tensor]:
    """A matrix, and its row that holds the unscaled gradient of each id of `tables`, which are alike."""
    layout = gradient.layout
    table = layout.tables[tables.start]
    if layout.stacked:
        places, vectors = gradient.trace.bags[positions] // layout.num_features, gradient.output_gradient
        matrix = vectors.index_select(0, units_of(places, table.dim, vectors)).view(-1, table.dim)
        return matrix, torch.arange(len(places), device=places.device)
    columns = slice(layout.first_columns[tables.start], layout.first_columns[tables.stop])
    first_feature = layout.first_features[tables.start]
    features = layout.first_features[tables.stop] - first_feature
    shape = (gradient.output_gradient.shape[0] * features, table.dim)
    rows = gradient.trace.bags.index_select(0, positions).long()
    if features < layout.num_features:
        rows = rows // layout.num_features * features + rows % layout.num_features - first_feature
    matrix = gradient.output_gradient[:, columns].reshape(shape)
    if table.mode != "max":
        return matrix, rows
    assert gradient.winners is not None
    won = gradient.winners[:, columns].reshape(shape)[rows] == positions[:, None]
    return matrix[rows].where(won, 0), torch.arange(len(rows), device=rows.device)


def _alike(layout: Layout, tables: Iterable[int]) -> Iterator[range]:
    """Neighbouring tables that one call can sum together."""

    def kind(pair: tuple[int, int]) -> tuple[object, ...]:
        rank, index = pair
        table = layout.tables[index]
        return index - rank, table.dim, table.mode == "max"

    for _, group in groupby(enumerate(sorted(tables)), kind):
        indices = [index for _, index in group]
        yield range(indices[0], indices[-1] + 1)


def _sum_by_row(
    gradient: Gradient, tables: Mapping[int, Tensor], factor: Tensor | None = None
) -> Iterator[_Rows]:
    layout, (sorted_keys, order) = gradient.layout, gradient.sort()
    keys, lengths = sorted_keys.unique_consecutive(return_counts=True)
    keys, starts = keys.long(), F.pad(lengths.cumsum(0), (1, 0))
    first_runs = torch.searchsorted(keys, keys.new_tensor(layout.first_keys)).tolist()
    first_ids = starts[first_runs].tolist()
    for group in _alike(layout, tables):
        first_run, first_id = first_runs[group.start], first_ids[group.start]
        positions = order[first_id : first_ids[group.stop]]
        matrix, rows = _terms(gradient, group, positions)
        matrix = matrix.to(compute_dtype(tables[group.start].dtype)).contiguous()
        scales = None if gradient.trace.scales is None else gradient.trace.scales[positions]
        sums = sum_bags(matrix, rows, starts[first_run : first_runs[group.stop]] - first_id, scales)
        if factor is not None:
            sums *= factor
        for index in group:
            runs = slice(*first_runs[index : index + 2])
            values = sums[runs.start - first_run : runs.stop - first_run]
            if gradient.by_frequency and layout.tables[index].by_frequency:
                values /= lengths[runs, None]
            rows = keys[runs] - layout.first_keys[index]
            slots = rows if gradient.slots is None else gradient.slots[order[starts[runs]]].long()
            yield _Rows(index, rows, slots, values, starts[runs])


def sort(keys: Tensor, largest: int) -> tuple[Tensor, Tensor]:
    """The `keys`, which lie in `[0, largest]`, in stable order, and the position each came from."""
    return keys.sort(stable=True)


def store(gradient: Gradient, targets: Mapping[int, Tensor], *, any_order: bool = False) -> None:
    """Write the gradient of each table into its zeroed target. `any_order` allows atomic adds."""
    for index, rows, _, values, _ in _sum_by_row(gradient, targets):
        if values.numel():
            targets[index].view(-1, values.shape[1]).index_copy_(0, rows, values.to(targets[index].dtype))


@torch.no_grad()
def row_squares(
    gradient: Gradient, weights: Mapping[int, Tensor], factor: Tensor | None, weight_decay: float = 0.0
) -> Tensor:
    """`[ids]`: each row's sum of squared gradients where its run starts in sorted order, else zero."""
    squares = torch.zeros_like(gradient.trace.keys, dtype=compute_dtype(next(iter(weights.values())).dtype))
    for index, _, slots, values, starts in _sum_by_row(gradient, weights, factor):
        if weight_decay:
            values.add_(
                weights[index].view(gradient.layout.resident_shapes[index])[slots], alpha=weight_decay
            )
        squares[starts] = values.square().sum(1)
    return squares


def updater(
    layout: Layout, weights: Mapping[int, Tensor], states: Mapping[int, TableState]
) -> Callable[..., None]:
    """A function that updates these tensors, for as long as they stay where they are."""

    @torch.no_grad()
    def update(
        gradient: Gradient, settings: Settings, *, factor: Tensor | None, hold: Tensor, squares: Tensor | None
    ) -> None:
        """Update the rows that were looked up, unless `hold` is non-zero.

        `squares` replaces row-wise Adagrad's own `row_squares`, for rows with columns in other shards.
        """
        if hold:
            return
        for index, rows, slots, values, starts in _sum_by_row(gradient, weights, factor):
            run_squares = None if squares is None else squares[starts]
            weight = weights[index].view(layout.resident_shapes[index])
            _update_rows(
                layout.tables[index], weight, states[index], rows, slots, values, run_squares, settings
            )

    return update


def _update_rows(
    table: Table,
    weight: Tensor,
    state: TableState,
    rows: Tensor,
    slots: Tensor,
    gradient: Tensor,
    squares: Tensor | None,
    settings: Settings,
) -> None:
    values = weight.index_select(0, slots).to(gradient.dtype)
    if settings.weight_decay:
        gradient.add_(values, alpha=settings.weight_decay)
    lr = float(settings.lr)

    def advance(moment: Tensor | None, increment: Tensor, beta: float | None = None) -> Tensor:
        assert moment is not None
        moment = moment.view(len(weight), increment.shape[1])
        old = moment.index_select(0, slots)
        new = old.add_(increment) if beta is None else old.lerp_(increment, 1 - beta)
        moment.index_copy_(0, slots, new)
        return new

    if settings.action == "sgd":
        values.sub_(gradient, alpha=lr)
    else:
        if settings.action == "rowwise_adagrad":
            squares = gradient.square().sum(1) if squares is None else squares
            second = advance(state.first, squares[:, None] / (table.dim + table.other_columns))
        elif settings.action == "adagrad":
            second = advance(state.first, gradient.square())
        else:
            assert state.step is not None
            (beta1, beta2), step = settings.betas, int(state.step)
            second = advance(state.second, gradient.square(), beta2)
            gradient = advance(state.first, gradient, beta1)
            lr *= (1 - beta2**step) ** 0.5 / (1 - beta1**step)
        values.addcdiv_(gradient, second.sqrt_().add_(settings.eps), value=-lr)

    if values.dtype != weight.dtype:
        assert state.step is not None
        columns = torch.arange(table.dim, device=rows.device) + table.first_column
        noise = uniform_noise(
            settings.seed + table.salt, state.step, rows[:, None] * table.row_step + table.first_row, columns
        )
        values = round_stochastic(values, noise, weight.dtype)
    weight.index_copy_(0, slots, values)


def per_sample_gradient(gradient: Gradient, weights: Sequence[Tensor], counts: Tensor | None) -> Tensor:
    """`[ids]`: each id's row times its bag's output gradient."""
    layout, (sorted_keys, order) = gradient.layout, gradient.sort()
    products = torch.zeros_like(order, dtype=compute_dtype(weights[0].dtype))
    first_ids = torch.searchsorted(sorted_keys, sorted_keys.new_tensor(layout.first_keys)).tolist()
    for index, weight in enumerate(weights):
        part = slice(*first_ids[index : index + 2])
        matrix, sources = _terms(gradient, range(index, index + 1), order[part])
        slots = (
            sorted_keys[part] - layout.first_keys[index]
            if gradient.slots is None
            else gradient.slots[order[part]]
        )
        rows = weight.index_select(0, slots)
        products[order[part]] = (rows.to(products.dtype) * matrix[sources]).sum(1).to(products.dtype)
    if counts is not None and len(products):
        products /= mean_divisors(layout, counts).T.flatten()[gradient.trace.bags]
    return products
