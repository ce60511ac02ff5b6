"""From numbers to a model's dense values."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from recsys.data.arrays import signed_log

Fit = tuple[float, float, float, float, bool]  # A `Scaling` of one value.
_MOST_DEVIATIONS = 10
_PART_NUMBERS = 16_000


@dataclass(frozen=True, eq=False)
class Scaling:
    """A dense value is `(signed_log(x) - mean) / scale`, from `low` to `high`, or 0 when it is missing.

    Attributes:
        low: With `high`, the range that training had. A model knows nothing of what lies beyond it.
        required: Whether training always had the value, and not always the same one.
    """

    mean: np.ndarray
    scale: np.ndarray
    low: np.ndarray
    high: np.ndarray
    required: np.ndarray

    @classmethod
    def of(cls, fits: Sequence[Fit]) -> Self:
        types = (np.float64,) * 4 + (np.bool_,)
        return cls(*(np.array([fit[at] for fit in fits], kind) for at, kind in enumerate(types)))

    def apply_(self, numbers: np.ndarray) -> None:
        """Scale `[values, rows]` in place, in parts that stay in the processor's cache."""
        step = _PART_NUMBERS // max(numbers.shape[1], 1) + 1
        for at in (slice(start, start + step) for start in range(0, len(numbers), step)):
            scaled, is_known = signed_log(part := numbers[at]), part == part
            scaled -= self.mean[at, None]
            scaled /= self.scale[at, None]
            np.minimum(np.maximum(scaled, self.low[at, None], out=scaled), self.high[at, None], out=part)
            part.view(np.int32)[:] *= is_known  # Unlike `np.where`, it has no branch to mispredict.

    def widened(self, later: "Scaling") -> Self:
        """For a model that goes on to train on the rows that `later` was fitted on."""
        with np.errstate(invalid="ignore"):
            low, high = (
                (bound * later.scale + later.mean - self.mean) / self.scale
                for bound in (later.low, later.high)
            )
        # A value far out would swamp the others in the first steps.
        return replace(
            self,
            low=np.fmin(self.low, low.clip(-_MOST_DEVIATIONS)),
            high=np.fmax(self.high, high.clip(None, _MOST_DEVIATIONS)),
            required=self.required & later.required,
        )


def fit_scaling(sample: np.ndarray) -> Fit:
    logs = signed_log(sample[~np.isnan(sample)])
    if len(logs) == 0:
        return 0, 1, 0, 0, False
    # The deviation of a constant column is rounding error, which must not be divided by.
    varies, mean = logs.min() < logs.max(), logs.mean()
    scale = logs.std() if varies else 1
    is_required = varies and len(logs) == len(sample) and mean not in logs  # The mean looks like no value.
    return mean, scale, (logs.min() - mean) / scale, (logs.max() - mean) / scale, is_required
