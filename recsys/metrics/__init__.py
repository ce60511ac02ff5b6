"""How well a model predicts: over all rows, and within groups such as users."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from recsys.metrics.grouped import GroupRanking
from recsys.metrics.retrieval import RetrievalScores
from recsys.metrics.scores import Scores

if TYPE_CHECKING:
    from recsys.metrics.modules import AUC, PRAUC, RMSE, Calibration, ClickMetrics, LogLoss, NormalizedEntropy

__all__ = [
    "AUC",
    "PRAUC",
    "RMSE",
    "Calibration",
    "ClickMetrics",
    "GroupRanking",
    "LogLoss",
    "NormalizedEntropy",
    "RetrievalScores",
    "Scores",
]


def __getattr__(name: str) -> Any:
    """The torchmetrics classes are imported on first use, since a run needs none."""
    if name not in __all__:
        raise AttributeError(f"module 'recsys.metrics' has no attribute {name!r}")
    return getattr(import_module("recsys.metrics.modules"), name)


def __dir__() -> list[str]:
    return [*globals(), *__all__]
