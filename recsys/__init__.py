"""DLRM-style recommendation models on Triton embedding kernels."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from recsys.api import Run, evaluate, fit, load
    from recsys.errors import ConfigError, UserError
    from recsys.jagged import JaggedBatch
    from recsys.tables import TableSpec

__all__ = ["ConfigError", "JaggedBatch", "Run", "TableSpec", "UserError", "evaluate", "fit", "load"]
_HOMES = {"ConfigError": "errors", "UserError": "errors", "JaggedBatch": "jagged", "TableSpec": "tables"}


def __getattr__(name: str) -> Any:
    """Names are imported on first use, so that the layers need no trainer, and `--help` no torch."""
    if name not in __all__:
        raise AttributeError(f"module 'recsys' has no attribute {name!r}")
    return getattr(import_module(f"recsys.{_HOMES.get(name, 'api')}"), name)


def __dir__() -> list[str]:
    return [*globals(), *__all__]
