"""Running a command under Hydra, so that a user's mistake ends in one line and a bug in a traceback."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from difflib import get_close_matches
from typing import TypeVar, cast

import hydra
from hydra.core.utils import env_override
from hydra.errors import HydraException, MissingConfigException, OverrideParseException
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import ConfigAttributeError, ConfigKeyError, OmegaConfBaseException

from recsys.config.checks import ConfigError

Config = TypeVar("Config")


def launch(
    command: Callable[[Config], None],
    schema: type[Config],
    *,
    config_name: str,
    user_errors: tuple[type[Exception], ...] = (),
    configure: Callable[[DictConfig], Config] | None = None,
) -> None:
    """Call `command` with the config that `sys.argv` describes, once for each job of a sweep.

    `configure` takes the place of `instantiate`, for a command whose settings have another source too.
    """

    @hydra.main(config_path="pkg://recsys.conf", config_name=config_name, version_base="1.3")
    def job(composed: DictConfig) -> None:
        with _exit_on(ConfigError, OSError, *user_errors):
            command(configure(composed) if configure else instantiate(schema, composed))

    # Hydra would otherwise print its own errors, over several lines.
    with _exit_on(HydraException, OSError), env_override({"HYDRA_FULL_ERROR": "1"}):
        job()


@contextmanager
def _exit_on(*errors: type[Exception]) -> Iterator[None]:
    try:
        yield
    except errors as error:
        # One write, so that the lines of several ranks do not mix.
        sys.stderr.write(f"error: {' '.join(_explain(error).splitlines())}\n")
        sys.exit(1)
    except KeyboardInterrupt:
        print("interrupted", file=sys.stderr)
        sys.exit(130)


def instantiate(schema: type[Config], composed: DictConfig) -> Config:
    try:
        # `+key=value` gets past the schema while Hydra composes, so the result is checked against it again.
        checked = OmegaConf.merge(OmegaConf.structured(schema), OmegaConf.to_container(composed))
        return cast(Config, OmegaConf.to_object(checked))
    except (OmegaConfBaseException, ValueError) as error:
        raise ConfigError(_explain(error)) from error


def _explain(error: BaseException) -> str:
    first_line = str(error).partition("\n")[0]
    if isinstance(error, OverrideParseException):
        return (
            f"cannot parse {error.override!r}: write key=value, and quote a value that holds characters "
            """such as '=', ',' or '(', as in 'key="a=b"'"""
        )
    if isinstance(error, MissingConfigException) and error.options:
        return f"no config named {error.missing_cfg_file!r}; choose from {', '.join(error.options)}"
    if isinstance(error, ConfigAttributeError | ConfigKeyError):
        return _explain_unknown_key(error)
    if isinstance(error, OmegaConfBaseException):
        return f"{error.full_key}: {first_line}" if error.full_key else first_line
    if isinstance(error, HydraException) and isinstance(error.__cause__, OmegaConfBaseException):
        cause = error.__cause__
        return _explain(cause) if cause.full_key else f"{first_line}: {_explain(cause)}"
    return str(error)


def _explain_unknown_key(error: OmegaConfBaseException) -> str:
    if error.object_type is dict:
        return f"{error.full_key} is a new entry, so its override needs a leading '+'"
    known = getattr(error.object_type, "__dataclass_fields__", ())
    close = get_close_matches(str(error.key), known, n=1)
    hint = f"did you mean {close[0]!r}?" if close else "--help lists the keys"
    return f"unknown key {error.full_key!r}; {hint}"
