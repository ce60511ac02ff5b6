"""`fit` and what follows from it: the only place that joins data, training and inference."""

from recsys.api.fitting import fit
from recsys.api.run import Run, evaluate
from recsys.inference import load

__all__ = ["Run", "evaluate", "fit", "load"]
