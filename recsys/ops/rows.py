"""The one stage from id to row. Every lookup passes it, and kernels and optimizers see only its rows."""

from recsys.jagged import OffsetsError
from recsys.kernels.arguments import MOST_IDS, Bags
from recsys.ops.layout import Layout


def rows_of(layout: Layout, bags: Bags) -> Bags:
    """Bags of row numbers. An id is its own row number, which the lookup checks as it reads the row."""
    return checked_bags(layout, bags)


def checked_bags(layout: Layout, bags: Bags) -> Bags:
    """The same bags in contiguous tensors, after the checks that need no look at the values."""
    ids, offsets, per_sample_weights, batch_size, padded = bags
    name, num_ids = layout.tables[0].name, ids.shape[0]
    if max(num_ids, batch_size * layout.num_features) > MOST_IDS:
        raise ValueError(f"table {name!r}: one call takes at most {MOST_IDS} ids or bags; split the batch")
    if batch_size == 0 and num_ids and not padded:
        raise OffsetsError(f"table {name!r}: got {num_ids} ids, but offsets that describe no bag")
    if ids.is_contiguous() and (offsets is None or offsets.is_contiguous()) and per_sample_weights is None:
        return bags
    return Bags(
        ids.contiguous(),
        None if offsets is None else offsets.contiguous(),
        None if per_sample_weights is None else per_sample_weights.contiguous(),
        batch_size,
        padded,
    )
