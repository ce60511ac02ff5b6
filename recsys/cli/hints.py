"""What the commands suggest next, in a form that can be pasted into a shell."""

import re
import shlex
import sys
from pathlib import Path

from hydra.core.override_parser.types import Quote, QuotedString

from recsys.config.values import as_literal
from recsys.display import show
from recsys.errors import ConfigError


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


def named_or_latest(run: str | None, title: str) -> Path:
    """The folder that the setting `run` stands for, which is shown under `title`."""
    from recsys.api.run import latest_run

    path = latest_run() if run is None else Path(run).expanduser()
    if path is None:
        raise ConfigError(
            f"there is no finished run in outputs/; first run `{sibling_command('train')}`, "
            "or name a run elsewhere with run=DIR"
        )
    show(**{title: shlex.quote(str(path)) + (" (the latest finished one)" if run is None else "")})
    return path
