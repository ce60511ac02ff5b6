"""Returning pooled vectors to the ranks that asked for them, and their gradients to the owners."""

import torch
from torch import Tensor

from recsys.distributed.dispatch import Dispatch


def _sizes(dispatch: Dispatch) -> tuple[list[int], list[int]]:
    """The numbers that this rank pools for each rank, and that each rank pools for it."""
    widths = dispatch.routes.widths
    return (
        [size * widths[dispatch.ranks.rank] for size in dispatch.batch_sizes],
        [dispatch.batch_size * width for width in widths],
    )


def combine(
    dispatch: Dispatch, served: Tensor, winners: Tensor | None, local: Tensor
) -> tuple[Tensor, Tensor | None]:
    """This rank's output, and the rank that won each of its maxima over row shards.

    Args:
        served: What this rank has pooled for all examples.
        winners: The positions of the maxima in its row shards, if tables have any.
        local: What it has pooled from replicated tables.
    """
    routes, output, winning_ranks = dispatch.routes, local, None
    if routes.travels:
        served_sizes, own_sizes = _sizes(dispatch)
        flat = dispatch.ranks.exchange(served.flatten(), served_sizes, own_sizes).split(own_sizes)
        parts = [
            part.view(dispatch.batch_size, width) for part, width in zip(flat, routes.widths, strict=True)
        ]
        partials = torch.stack([part[:, : routes.row_width] for part in parts])
        rows = partials.sum(0)
        if dispatch.source.divisors is not None:
            rows[:, routes.means] /= dispatch.source.divisors
        if winners is not None:
            maxima = partials[:, :, routes.maxima]
            positions = dispatch.return_winners(winners[:, routes.maxima])
            winning_ranks = _first_maximum(maxima, positions, nowhere=len(dispatch.source.order))
            rows[:, routes.maxima] = maxima.gather(0, winning_ranks[None])[0]
        output = torch.cat([rows, *(part[:, routes.row_width :] for part in parts), local], 1)
    to_output = routes.on(output.device).to_output
    return output if to_output is None else output.index_select(1, to_output), winning_ranks


def _first_maximum(values: Tensor, positions: Tensor, nowhere: int) -> Tensor:
    """Along dimension 0. As in one lookup, NaN beats any number and a tie goes to the earlier position."""
    values = values.where(positions != nowhere, -torch.inf)
    return positions.where((values == values.amax(0)) | values.isnan(), nowhere).argmin(0)


def distribute(dispatch: Dispatch, gradient: Tensor, winning_ranks: Tensor | None) -> tuple[Tensor, Tensor]:
    """The backward of `combine`: the gradients of `served`, in new memory, and of `local`."""
    routes, rank = dispatch.routes, dispatch.ranks.rank
    from_output = routes.on(gradient.device).from_output
    if from_output is not None:
        gradient = gradient.index_select(1, from_output)
    if not routes.travels:
        return gradient.new_empty((0, 0)), gradient
    rest_widths = [width - routes.row_width for width in routes.widths]
    rows, *rests, local = gradient.split([routes.row_width, *rest_widths, routes.replicated_width], 1)
    if dispatch.source.divisors is not None:
        rows = rows.clone()
        rows[:, routes.means] /= dispatch.source.divisors

    served_sizes, own_sizes = _sizes(dispatch)
    message = gradient.new_empty(sum(own_sizes))
    for owner, (flat, rest) in enumerate(zip(message.split(own_sizes), rests, strict=True)):
        part = torch.cat([rows, rest], 1, out=flat.view(dispatch.batch_size, routes.widths[owner]))
        if winning_ranks is not None:
            part[:, routes.maxima].masked_fill_(winning_ranks != owner, 0)
    served = dispatch.ranks.exchange(message, own_sizes, served_sizes)
    return served.view(sum(dispatch.batch_sizes), routes.widths[rank]), local
