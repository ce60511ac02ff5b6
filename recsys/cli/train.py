"""The training command."""

import os
import sys
import warnings
from typing import Any

from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.overrides_parser import OverridesParser
from omegaconf import OmegaConf

from recsys.cli.launch import launch, override, sibling_command
from recsys.config.composing import Request, Values, merged
from recsys.config.settings import PRESET_GROUPS, TrainSettings
from recsys.display import show


def main() -> None:
    launch("train", TrainSettings, _train, _request)


def _train(request: Request) -> None:
    from recsys.api.arguments import UserCode, settings_of
    from recsys.api.fitting import train
    from recsys.data import DataWarning
    from recsys.inference.loading import find_retriever
    from recsys.training.stopping import StoppedError

    # Warnings about the columns belong with the table of them.
    usual = warnings.showwarning
    warnings.showwarning = lambda text, kind, *rest: (
        show(Warning=text) if kind is DataWarning else usual(text, kind, *rest)
    )
    is_first = os.environ.get("RANK", "0") == "0"
    try:
        path = train(settings_of(request), UserCode(), verbose=True).run.path
    except StoppedError as stopped:
        if is_first:
            resume = override("resume", stopped.checkpoint.parents[1])
            print(
                f"{stopped} and saved as {stopped.checkpoint.name}; continue with {resume}", file=sys.stderr
            )
        sys.exit(stopped.exit_status)
    if is_first:
        command = "recommend" if find_retriever(path) else "quantize_export"
        show(
            Next=f"{sibling_command(command)} {override('run', path)}",
            Or=f"{sibling_command('train')} --help   # the settings to try",
        )


def _request(values: Values) -> Request:
    state: Any = OmegaConf.to_container(HydraConfig.get())
    named: Values = {}
    presets = {}
    for parsed in OverridesParser.create().parse_overrides(state["overrides"]["task"]):
        key, value = parsed.key_or_group, parsed.value()
        if key in PRESET_GROUPS and isinstance(value, str):
            presets[key] = value
        elif key in PRESET_GROUPS or key not in state["runtime"]["choices"]:
            for name in reversed(key.split(".")):
                value = {name: value}
            named = merged(named, value)
    # A run's own config.yaml names every setting, and trains that run again even if it was once resumed.
    if values.pop("data_source", None) is not None:
        values["resume"] = named.get("resume")
        return Request(values, values, {})
    return Request(values, named, presets)
