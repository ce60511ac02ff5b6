"""Lines that the commands print, and commands in them that can be pasted into a shell."""

import re
import shlex
import sys
from pathlib import Path

from hydra.core.override_parser.types import Quote, QuotedString

from recsys.cli.inherit import as_literal


def field(name: str, value: object) -> str:
    """With no name, a further line of the field above."""
    return f"{name and name + ':':<12}{value}"


def sibling_command(script: str) -> str:
    """How to call `scripts/SCRIPT.py`, in the way that this process was called."""
    own = Path(sys.argv[0])
    if own.suffix != ".py":
        return "recsys-" + script.replace("_", "-")
    return f"python {shlex.quote(str(own.with_name(script + '.py')))}"


def override(key: str, path: Path) -> str:
    """`key=path`, quoted for Hydra and then for the shell."""
    text = str(path)
    if not re.fullmatch(r"[\w.-]*(/[\w.-]+)+", text, re.ASCII):
        text = QuotedString(as_literal(text), Quote.double).with_quotes()
    return shlex.quote(f"{key}={text}")
