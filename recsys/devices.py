"""The device that a `device` setting stands for."""

import os
import re

import torch

from recsys.errors import ConfigError


def choose_device(setting: str) -> torch.device:
    """Under a launcher, `auto` and `cuda` give each process of a host its own GPU."""
    if setting == "auto":
        setting = "cuda" if torch.cuda.is_available() else "cpu"
    if setting == "cpu":
        return torch.device("cpu")
    match = re.fullmatch(r"cuda(?::([0-9]+))?", setting)
    if match is None:
        raise ConfigError(f"device must be auto, cpu, cuda or cuda:N, got {setting!r}")
    found = torch.cuda.device_count()
    index = int(match[1] or int(os.environ.get("LOCAL_RANK", 0)) % max(found, 1))
    if index >= found:
        raise ConfigError(f"device is {setting!r}, but PyTorch finds {found} CUDA devices")
    return torch.device("cuda", index)
