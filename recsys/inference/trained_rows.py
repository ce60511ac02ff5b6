"""Whether a model can be judged on some rows. A comparison sees small differences, so few must be known."""

import math

import numpy as np
import pyarrow as pa

from recsys.data import DataError, FeatureEncoder
from recsys.data.derive.seen_rows import NOTABLE_SHARE, Overlap
from recsys.data.errors import warn
from recsys.data.parse.fingerprints import ROW, unlike_share
from recsys.data.parse.rows import TIME

_MOST_UNCHECKED = 0.05


class TrainedRows(Overlap):
    """Also counts the rows that the model could have met: those from the times of its log, if it has any."""

    def __init__(self, encoder: FeatureEncoder) -> None:
        super().__init__(encoder.seen_rows, encoder.schema)
        self._bounds, self._suspects, self._checked = encoder.event_log.bounds, 0, 0

    def add(self, rows: pa.Table) -> None:
        super().add(rows)
        keys = rows[ROW].to_numpy()
        if len(self._bounds):
            times = rows[TIME].to_numpy()
            keys = keys[(times >= self._bounds[0]) & (times <= self._bounds[-1])]
        self._suspects += len(keys)
        self._checked += int((keys <= np.uint64(self._seen.bound)).sum()) if len(self._seen.keys) else 0

    def refuse(self, name: str) -> None:
        if count := round(self.share * self._rows) or self._few():
            raise DataError(
                f"the {name} model was trained on about {count:,} of these {self._rows:,} rows, which "
                "flatters it; compare on rows that neither model has seen"
            )
        # With no match among n rows, up to 3 / n of the rest may still be training rows.
        is_sample = not (self._seen.is_complete and len(self._seen.keys))
        if is_sample and self._suspects * 3 / max(self._checked, 3) > _MOST_UNCHECKED * self._rows:
            doubt = f"the {name} model keeps too few fingerprints to tell whether it was trained on"
            if len(self._bounds):
                raise DataError(
                    f"{doubt} the {self._suspects:,} rows whose {self._schema.time!r} lies within its log; "
                    "compare on later rows, or give an artifact's run, which keeps more"
                )
            warn(f"{doubt} these rows; if it was, they flatter it")

    def _few(self) -> int:
        """The number of training rows where `share` has too few matches, but chance cannot explain them."""
        matched, checked = self._matched, max(self._checked, self._matched)
        expected = checked * (self._seen.chance + 1 / max(int(self._seen.counts[:, 1].sum()), 1))
        # Chernoff's bound on a Poisson count: chance gives so many less than once in e ** 7 times.
        if matched <= 3 * expected or matched * math.log(matched / expected) - matched + expected < 7:
            return 0
        # The same features may come again, with other labels. With no time, that is common.
        is_unlike = self._unlike > 0.3 * self._compared * unlike_share(self._codes)
        if is_unlike or (not len(self._bounds) and matched < NOTABLE_SHARE * checked):
            return 0
        return max(round(matched / checked * self._suspects), matched)
