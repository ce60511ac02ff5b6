"""DLRM-style recommendation models on Triton embedding kernels."""

import os
from contextlib import suppress
from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from recsys.api.comparing import compare
    from recsys.api.fitting import fit
    from recsys.api.run import Run, evaluate
    from recsys.errors import ConfigError, UserError
    from recsys.inference import load
    from recsys.jagged import JaggedBatch
    from recsys.tables import TableSpec
    from recsys.training.callbacks import Callback

__all__ = [
    "Callback",
    "ConfigError",
    "JaggedBatch",
    "Run",
    "TableSpec",
    "UserError",
    "compare",
    "evaluate",
    "fit",
    "load",
]
# Where the names are defined, the lightest first.
_MODULES = ("errors", "tables", "jagged", "training.callbacks", "api.run", "api.comparing", "api.fitting")


def __getattr__(name: str) -> Any:
    """Names are imported on first use, so that the layers need no trainer, and `--help` no torch."""
    if name.isidentifier() and name[0] != "_" and find_spec(f"recsys.{name}"):
        return import_module(f"recsys.{name}")
    if name not in __all__:
        raise AttributeError(f"module 'recsys' has no attribute {name!r}")
    modules = (import_module(f"recsys.{path}") for path in _MODULES)
    return next(getattr(module, name) for module in modules if hasattr(module, name))


def __dir__() -> list[str]:
    return [*globals(), *__all__]


def _address_limits() -> list[int]:
    """Those of `ulimit`, which count what a process reserves, whether or not it uses it."""
    with suppress(ImportError):
        import resource  # Windows has none.

        soft_limits = (resource.getrlimit(kind)[0] for kind in (resource.RLIMIT_AS, resource.RLIMIT_DATA))
        return [limit for limit in soft_limits if limit != resource.RLIM_INFINITY]
    return []


# Arrow's own allocator reserves a gibibyte at once. Another must be chosen before Arrow is imported.
if _address_limits():
    os.environ.setdefault("ARROW_DEFAULT_MEMORY_POOL", "system")
