"""Click probabilities for raw rows, and recommendations, from a run or from an exported artifact."""

from recsys.inference.predictor import Predictor, load
from recsys.inference.retrieval.recommender import Recommender

__all__ = ["Predictor", "Recommender", "load"]
