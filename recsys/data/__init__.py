"""From click logs to batches: read, split, encode, cache and load."""

from recsys.config.dataset import DatasetSettings as DatasetConfig
from recsys.data.batch import Batch
from recsys.data.cache.loader import Loader
from recsys.data.cache.preparation import PreparedData, prepare
from recsys.data.cache.split import Split
from recsys.data.encode.encoder import FeatureEncoder
from recsys.data.errors import DataError, DataWarning
from recsys.data.sources.memory import locate_rows
from recsys.data.streaming import read_batches

__all__ = [
    "Batch",
    "DataError",
    "DataWarning",
    "DatasetConfig",
    "FeatureEncoder",
    "Loader",
    "PreparedData",
    "Split",
    "locate_rows",
    "prepare",
    "read_batches",
]
