"""Click probabilities for raw rows, from a run or from an exported artifact."""

from recsys.inference.predictor import Predictor, load

__all__ = ["Predictor", "load"]
