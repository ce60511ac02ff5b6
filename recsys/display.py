"""How lines and progress are shown."""

import shlex
import sys
from pathlib import Path
from typing import Any

from tqdm import tqdm


def show(**fields: object) -> None:
    """A line for each name and value. A path is quoted, so that it can be pasted into a shell."""
    for name, value in fields.items():
        text = shlex.quote(str(value)) if isinstance(value, Path) else str(value)
        print(f"{name + ':':<12}" + text.replace("\n", "\n" + " " * 12), flush=True)


def progress_bar(steps: Any = None, **options: Any) -> tqdm:
    """It shows in a terminal or a notebook, and stays out of log files."""
    shown = sys.stderr.isatty() or "ipykernel" in sys.modules
    return tqdm(steps, leave=False, disable=not shown, **options)
