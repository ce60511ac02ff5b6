"""What the commands share: running under Hydra, one line for a user's mistake, and hints of what is next."""

import re
import shlex
import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import reduce
from pathlib import Path
from typing import Any

import hydra
from hydra.conf import HydraConf, RunDir, SweepDir
from hydra.core.config_store import ConfigStore
from hydra.core.override_parser.types import Quote, QuotedString
from hydra.core.utils import env_override
from hydra.errors import HydraException, MissingConfigException, OverrideParseException
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import ConfigAttributeError, ConfigKeyError, OmegaConfBaseException

from recsys.config.composing import (
    PRESET_GROUPS,
    Request,
    Values,
    as_literal,
    defaults_of,
    explain,
    presets_of,
    read_conf,
    unknown_key,
)
from recsys.display import show
from recsys.errors import ConfigError, UserError


def launch(name: str, schema: type, command: Callable[[Values], None]) -> None:
    """Call `command` with what `sys.argv` makes of conf/NAME.yaml, once for each job of a sweep."""
    defaults = defaults_of(schema)
    if sys.argv[1:] in (["--help"], ["-h"]):  # Hydra's own takes three times as long.
        return _print_help(name, Request.of({}).fresh if name == "train" else defaults)
    ConfigStore.instance().store(name=f"{name}_schema", node=defaults)
    ConfigStore.instance().store(group="hydra", name="config", node=_leaving_no_trace())

    @hydra.main(config_path="pkg://recsys.conf", config_name=name, version_base="1.3")
    def job(composed: DictConfig) -> None:
        with _exit_on((UserError, OSError), defaults), warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: _write(f"warning: {message}")
            values: Any = OmegaConf.to_container(composed)
            command(values)

    # Hydra would otherwise print its own errors, over several lines.
    with _exit_on((HydraException, OSError), defaults), env_override({"HYDRA_FULL_ERROR": "1"}):
        job()


def _print_help(name: str, values: Values) -> None:
    print(read_conf(name)["hydra"]["help"]["header"])
    print("Set a key as key=value. --hydra-help lists Hydra's flags.")
    for group in filter(values.get, PRESET_GROUPS):
        print(f"{group}={'|'.join(presets_of(group))}")
    print(f"\n{OmegaConf.to_yaml(values)}")


def _leaving_no_trace() -> HydraConf:
    """Hydra makes no folder and no log, whichever config file is given. A run makes its folder itself."""
    groups = [
        {group: "none" if group.endswith("logging") else choice}
        for entry in HydraConf().defaults
        for group, choice in entry.items()
        if group != "output"
    ]
    return HydraConf(defaults=groups, run=RunDir("."), sweep=SweepDir("outputs", "."), output_subdir=None)


@contextmanager
def _exit_on(errors: tuple[type[Exception], ...], defaults: Values) -> Iterator[None]:
    try:
        yield
    except errors as error:
        _write(f"error: {_explain(error, defaults)}")
        sys.exit(1)
    except KeyboardInterrupt:
        _write("interrupted")
        sys.exit(130)


def _write(message: str) -> None:
    # One write, so that the lines of several ranks do not mix.
    sys.stderr.write(" ".join(message.splitlines()) + "\n")


def _explain(error: BaseException, defaults: Values) -> str:
    cause = error.__cause__ if isinstance(error, HydraException) else None
    if isinstance(error, OverrideParseException):
        return (
            f"cannot parse {error.override!r}: write key=value, and quote a value that holds characters "
            """such as '=', ',' or '(', as in 'key="a=b"'"""
        )
    if isinstance(error, MissingConfigException) and error.options:
        return f"no config named {error.missing_cfg_file!r}; choose from {', '.join(error.options)}"
    if isinstance(cause, ConfigAttributeError | ConfigKeyError):
        key = str(cause.full_key)
        if known := reduce(lambda group, name: group.get(name) or {}, key.split(".")[:-1], defaults):
            return str(unknown_key(key, known))
        return f"{key} is a new entry, so its override needs a leading '+'"
    if isinstance(cause, OmegaConfBaseException):
        return explain(cause) if cause.full_key else f"{str(error).splitlines()[0]}: {explain(cause)}"
    return str(error)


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
