"""Numbers that training always had and that rows to be scored lack, as when a job upstream has failed."""

from collections.abc import Collection

import numpy as np

from recsys.data.errors import DataError
from recsys.data.features.encoder import FeatureEncoder, dense_columns

_FEWEST_ROWS, _MOST_MISSING = 100, 0.9


class MissingNumbers:
    """Counts them in encoded rows, where a missing value is exactly 0."""

    def __init__(self, encoder: FeatureEncoder) -> None:
        self._encoder, self._rows, self._zeros = encoder, 0, np.zeros(encoder.num_dense, np.int64)

    def add(self, dense: np.ndarray) -> None:
        self._rows += len(dense)
        self._zeros += (dense == 0).sum(0)

    def check(self, place: str = "", but: Collection[str] = ()) -> None:
        if self._rows < _FEWEST_ROWS:
            return
        columns = [name for name, keys in dense_columns(self._encoder.schema).items() for _ in keys]
        for at in np.flatnonzero(self._encoder.scaling.required & (self._zeros > _MOST_MISSING * self._rows)):
            if columns[at] not in but:
                raise DataError(
                    f"{place}column {columns[at]!r} is empty in {self._zeros[at]:,} of {self._rows:,} "
                    "rows, and never was in training; fill it in, or train with it in dataset.ignore"
                )
