"""Finding a user's own tower class by its dotted name, which may come from a stored file."""

from pkgutil import resolve_name

from torch import nn


def import_tower(target: str) -> type[nn.Module]:
    """Import `package.module.Class`. Anything but an `nn.Module` subclass is refused, and never called."""
    parts = target.split(".")
    # Importing a package's `__main__` would run it as a program.
    if len(parts) < 2 or not all(part.isidentifier() and not part.startswith("__") for part in parts):
        raise ValueError(f"the tower {target!r} must be named like package.module.Class")
    try:
        found = resolve_name(target)
    except (ImportError, AttributeError, SyntaxError) as error:
        raise ValueError(
            f"cannot import the tower {target}: {error}; install its package, or put its folder on PYTHONPATH"
        ) from error
    if not (isinstance(found, type) and issubclass(found, nn.Module)):
        raise ValueError(f"the tower {target} must be a subclass of torch.nn.Module")
    return found
