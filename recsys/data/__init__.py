"""From click logs to batches: read, split, encode, cache and load."""

from recsys.config.dataset import DatasetConfig
from recsys.data.batch import Batch
from recsys.data.encoder import FeatureEncoder
from recsys.data.errors import DataError, DataWarning
from recsys.data.loader import Loader
from recsys.data.memory import locate_rows
from recsys.data.preparation import PreparedData, prepare
from recsys.data.reading import read_batches, read_rows
from recsys.data.split import Split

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
    "read_rows",
]
