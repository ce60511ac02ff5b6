"""How well a model predicts: over all rows, and within groups such as users."""

from recsys.metrics.grouped import GroupRanking
from recsys.metrics.pooled import AUC, PRAUC, RMSE, Calibration, ClickMetrics, LogLoss, NormalizedEntropy
from recsys.metrics.scores import Scores

__all__ = [
    "AUC",
    "PRAUC",
    "RMSE",
    "Calibration",
    "ClickMetrics",
    "GroupRanking",
    "LogLoss",
    "NormalizedEntropy",
    "Scores",
]
