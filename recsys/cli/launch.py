"""What the commands share: running under Hydra, one line for a user's mistake, and hints of what is next."""

import atexit
import gc
import os
import re
import shlex
import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import is_dataclass
from importlib import import_module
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
    Request,
    Values,
    as_literal,
    assignable,
    defaults_of,
    explain,
    instantiate,
    presets_of,
    read_conf,
    unknown_key,
)
from recsys.config.settings import PRESET_GROUPS
from recsys.display import show
from recsys.errors import ConfigError, UserError, without_credentials
from recsys.urls import locate, without_secrets

# The count is for GNU's runtime, where it takes precedence: some tens of microseconds.
_BRIEF_SPINNING = {"OMP_WAIT_POLICY": "PASSIVE", "GOMP_SPINCOUNT": "1000"}


def launch(name: str, schema: type, command: Callable[[Any], None], read: Callable | None = None) -> None:
    """Call `command` with what `sys.argv` makes of conf/NAME.yaml, once for each job of a sweep.

    That is an instance of `schema`, or whatever `read` makes of the values.
    """
    if sys.argv[1:] in (["--help"], ["-h"]):  # Hydra's own takes three times as long.
        return _print_help(name, Request.of({}).fresh if name == "train" else defaults_of(schema))
    ConfigStore.instance().store(name=f"{name}_schema", node=assignable(schema))
    ConfigStore.instance().store(group="hydra", name="config", node=_leaving_no_trace())

    @hydra.main(config_path="pkg://recsys.conf", config_name=name, version_base="1.3")
    def job(composed: DictConfig) -> None:
        with _exit_on(UserError, OSError), warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: _write(f"warning: {message}")
            values: Any = OmegaConf.to_container(composed)
            settings = read(values) if read else instantiate(schema, values)
            _import_torch()
            from recsys.devices import threads_that_fit

            with threads_that_fit():
                command(settings)

    # Hydra would otherwise print its own errors, over several lines.
    with _exit_on(HydraException, OSError), env_override({"HYDRA_FULL_ERROR": "1"}):
        job()


def _import_torch() -> None:
    """Unless a program that has it already calls the command: then the process is not ours to set up."""
    if "torch" in sys.modules:
        return
    # OpenMP reads these once. Its threads would spin for milliseconds, on cores that others may be using.
    if not os.environ.keys() & _BRIEF_SPINNING:
        os.environ.update(_BRIEF_SPINNING)
    # Modules live until the end, so the collector need not search them: now, later or at exit.
    gc.disable()
    try:
        import_module("recsys.api.run")
    finally:
        gc.freeze()
        gc.enable()
    # Triton's bindings print each object that is not freed.
    atexit.register(lambda: None if "triton" in sys.modules else gc.freeze())
    gc.set_threshold(20_000)  # Later imports, tracing and compiling would set it off all the time.


def _print_help(name: str, values: Values) -> None:
    print(read_conf(name)["hydra"]["help"]["header"])
    print("Set a key as key=value. --hydra-help lists Hydra's flags.")
    for group in filter(values.get, PRESET_GROUPS):
        print(f"{group}={'|'.join(presets_of(group))}")
    print(f"\n{OmegaConf.to_yaml(values)}")


def _leaving_no_trace() -> HydraConf:
    """Hydra makes no folder and no log, whichever config file is given. A run makes its folder itself."""
    groups = [
        {group: {"hydra_logging": "none", "job_logging": "none", "output": None}.get(group, choice)}
        for entry in HydraConf().defaults
        for group, choice in entry.items()
    ]
    return HydraConf(defaults=groups, run=RunDir("."), sweep=SweepDir("outputs", "."), output_subdir=None)


@contextmanager
def _exit_on(*errors: type[Exception]) -> Iterator[None]:
    try:
        yield
    except errors as error:
        _write(f"error: {without_credentials(_explain(error))}")
        sys.exit(1)
    except KeyboardInterrupt:
        _write("interrupted")
        sys.exit(130)


def _write(message: str) -> None:
    # One write, so that the lines of several ranks do not mix.
    sys.stderr.write(" ".join(message.splitlines()) + "\n")


def _explain(error: BaseException) -> str:
    cause = error.__cause__ if isinstance(error, HydraException) else None
    if isinstance(error, OverrideParseException):
        return (
            f"cannot parse {without_secrets(error.override)!r}: write key=value, and quote a value that "
            """holds characters such as '=', ',' or '(', as in 'key="a=b"'"""
        )
    if isinstance(error, MissingConfigException) and error.options:
        return f"no config named {error.missing_cfg_file!r}; choose from {', '.join(error.options)}"
    if isinstance(cause, ConfigAttributeError | ConfigKeyError):
        if is_dataclass(cause.object_type):
            return str(unknown_key(str(cause.full_key), cause.object_type))
        return f"{cause.full_key} is a new entry, so its override needs a leading '+'"
    if isinstance(cause, OmegaConfBaseException):
        return explain(cause) if cause.full_key else f"{str(error).splitlines()[0]}: {explain(cause)}"
    return str(error)


def sibling_command(script: str) -> str:
    """How to call `scripts/SCRIPT.py`, in the way that this process was called."""
    program = Path(sys.argv[0])
    if program.suffix != ".py":
        return "recsys-" + script.replace("_", "-")
    return f"python {shlex.quote(str(program.with_name(script + '.py')))}"


def override(key: str, path: Path) -> str:
    """`key=path`, quoted for Hydra and then for the shell."""
    text = str(path)
    if not re.fullmatch(r"(\w+:/)?[\w.-]*(/[\w.-]+)+", text, re.ASCII):
        text = QuotedString(as_literal(text), Quote.double).with_quotes()
    return shlex.quote(f"{key}={text}")


def show_if_synthetic(data_source: str | None) -> None:
    from recsys.models.stored import SYNTHETIC, SYNTHETIC_NOTICE

    if data_source == SYNTHETIC:
        show(Warning=SYNTHETIC_NOTICE)


def named_or_latest(run: str | None, title: str) -> Path:
    """The folder that the setting `run` stands for, which is shown under `title`."""
    from recsys.api.run import latest_run

    path = latest_run() if run is None else locate(run)
    if path is None:
        raise ConfigError(
            f"there is no finished run in outputs/; first run `{sibling_command('train')}`, "
            "or name a run elsewhere with run=DIR"
        )
    show(**{title: shlex.quote(str(path)) + (" (the latest finished one)" if run is None else "")})
    return path
