"""From click logs to batches: read, split, encode, cache and load."""

from recsys.data.batch import Batch
from recsys.data.config import DatasetConfig
from recsys.data.encoder import FeatureEncoder
from recsys.data.errors import DataError
from recsys.data.loader import Loader
from recsys.data.preparation import PreparedData, prepare
from recsys.data.reading import read_rows
from recsys.data.split import Split

__all__ = [
    "Batch",
    "DataError",
    "DatasetConfig",
    "FeatureEncoder",
    "Loader",
    "PreparedData",
    "Split",
    "prepare",
    "read_rows",
]
