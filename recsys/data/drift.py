"""Notice when new rows spell their ids otherwise than the training rows did."""

import numpy as np

from recsys.data.bags import bag_values
from recsys.data.encoder import FeatureEncoder
from recsys.data.lookups import Vocabulary
from recsys.data.records import EncodedRows

_FEWEST_IDS = 20
_MOSTLY = 0.95


def unfamiliar_columns(encoder: FeatureEncoder, rows: EncodedRows) -> list[str]:
    """A warning for each column whose ids were mostly known in training, and are nearly all unknown here."""
    warnings = []
    for table in encoder.tables:
        if not isinstance(table, Vocabulary):
            continue
        for feature, column in zip(table.features, table.columns, strict=True):
            if feature in rows.bags:
                ids = bag_values(rows.bags[feature])
            else:
                ids = rows.records["ids"][:, encoder.layout.singles.index(feature)]
            if len(ids) >= _FEWEST_IDS and (unknown := np.mean(ids == 0)) >= _MOSTLY:
                counts = encoder.row_counts(table.name)
                if counts[0] < counts.sum() / 2:
                    warnings.append(
                        f"{unknown:.0%} of the first ids in column {column!r} are unknown to the model; "
                        "check that they are written as in the training data"
                    )
    return warnings
