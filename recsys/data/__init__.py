"""From click logs to batches: read, split, encode, cache and load. Only batches need torch."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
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
# Where the names are defined, the lightest first.
_MODULES = ("errors", "sources.memory", "cache.preparation", "streaming", "cache.loader")


def __getattr__(name: str) -> Any:
    """Names are imported on first use, so that a process that prepares rows starts quickly."""
    if name not in __all__:
        raise AttributeError(f"module 'recsys.data' has no attribute {name!r}")
    name = name.replace("DatasetConfig", "DatasetSettings")
    modules = (import_module(f"recsys.data.{path}") for path in _MODULES)
    return next(getattr(module, name) for module in modules if hasattr(module, name))


def __dir__() -> list[str]:
    return [*globals(), *__all__]
