"""The names, arguments, keys and defaults that the released manual shows. Programs rely on them."""

import inspect
import json
from pathlib import Path
from pkgutil import resolve_name

import pytest
import yaml

from tests.inference.shop import run_command

# A name's arguments: `*` marks one that is passed by keyword only, and `=...` a default that has no literal.
NAMES = json.loads(Path(__file__).with_name("names_9761ea5.json").read_text())
DEFAULTS = json.loads(Path(__file__).with_name("defaults_f631bc6.json").read_text())
# The defaults that CHANGELOG.md gives an upgrade step for.
CHANGED = {("split", "random"): "auto", ("epochs", 2): "auto"}
CHANGED |= {("output", "predictions.csv"): None, ("max_auc_drop", 0.001): None}
CHANGED |= dict.fromkeys(
    [("batch_size", 256), ("dense_lr", 0.0015), ("weight_decay", 0.0001), ("lr", 1.0)], "auto"
)


def as_changed(key, value):
    if isinstance(value, dict):
        return {name: as_changed(name, own) for name, own in value.items()}
    return value if isinstance(value, list) else CHANGED.get((key, value), value)


def test_a_released_name_takes_its_released_arguments():
    for name, released in NAMES.items():
        found = resolve_name(name)
        if not released:
            continue
        parameters = {
            key: value for key, value in inspect.signature(found).parameters.items() if key != "self"
        }
        for position, argument in enumerate(released.replace(", ", ",").split()):
            key, _, default = argument.lstrip("*").partition("=")
            if not argument.startswith("*"):
                assert list(parameters)[position] == key, name
            if default:
                now = parameters[key].default
                assert now is not inspect.Parameter.empty, (name, key)
                if (key, default.strip("'")) in CHANGED:
                    default = repr(CHANGED[key, default.strip("'")])
                assert default in ("...", repr(now).replace(", ", ",")), (name, key)
        # What has been added since must be optional.
        keys = [argument.lstrip("*").partition("=")[0] for argument in released.replace(", ", ",").split()]
        inspect.Signature(list(parameters.values())).bind(**dict.fromkeys(keys))


@pytest.mark.parametrize("line", DEFAULTS)
def test_a_released_key_or_preset_keeps_its_value(tmp_path, line):
    name, *arguments = line.split()
    outcome = run_command(name, tmp_path, *arguments, "--cfg", "job")
    now = yaml.safe_load(outcome.out)
    for key, value in as_changed(line, DEFAULTS[line]).items():
        assert now[key].items() >= value.items() if isinstance(value, dict) else now[key] == value, key
