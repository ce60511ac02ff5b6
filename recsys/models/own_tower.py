"""Finding a user's own tower class by its dotted name, which may come from a stored file."""

import sys
from pkgutil import resolve_name

from torch import nn

# Classes that were handed to this process. One from a notebook or a function cannot be imported.
_GIVEN: dict[str, type] = {}


def name_tower(tower: type) -> str:
    """The name under which `import_tower` finds this class from now on."""
    name = f"{tower.__module__}.{tower.__qualname__}"
    _GIVEN[name] = tower
    return name


def import_tower(target: str) -> type[nn.Module]:
    """Import `package.module.Class`. Anything but an `nn.Module` subclass is refused, and never called."""
    found = _GIVEN.get(target) or _find(target)
    if not (isinstance(found, type) and issubclass(found, nn.Module)):
        raise ValueError(f"the tower {target} must be a subclass of torch.nn.Module")
    return found


def _find(target: str) -> object:
    parts = target.split(".")
    if parts[0] == "__main__" or "<locals>" in parts:
        if len(parts) == 2 and hasattr(sys.modules["__main__"], parts[1]):
            return getattr(sys.modules["__main__"], parts[1])
        raise ValueError(
            f"the tower {target} was defined in a script, a notebook or a function; define {parts[-1]} there "
            "again, or train with a class from a module that can be imported"
        )
    # Importing a package's `__main__` would run it as a program.
    if len(parts) < 2 or not all(part.isidentifier() and not part.startswith("__") for part in parts):
        raise ValueError(f"the tower {target!r} must be named like package.module.Class")
    try:
        return resolve_name(target)
    except (ImportError, AttributeError, SyntaxError) as error:
        raise ValueError(
            f"cannot import the tower {target}: {error}; install its package, or put its folder on PYTHONPATH"
        ) from error
