"""Whether a run compiles its tower and replays its step as a CUDA graph."""

import torch

from recsys.cli.launch import ConfigError
from recsys.cli.schema import TrainConfig
from recsys.models.description import ARCHITECTURES
from recsys.training.step import TrainStep
from recsys.training.world import World

# The steps after which each has repaid its warm-up. docs/performance.md has the figures.
STEPS_FOR_A_GRAPH = 200
STEPS_FOR_COMPILING = 20_000


def check_speed_settings(config: TrainConfig, device: torch.device, world: World) -> None:
    for key in ("compile", "cuda_graph"):
        if getattr(config.trainer, key) and world.group is not None:
            raise ConfigError(f"trainer.{key}=true needs a single process, started without torchrun")
    if config.trainer.cuda_graph and device.type != "cuda":
        raise ConfigError(f"trainer.cuda_graph=true needs a GPU, but the device is {device}")


def speed_up(step: TrainStep, config: TrainConfig, train_rows: int) -> None:
    """The choice goes by the whole run's length, so that a resumed run makes the same one."""
    settings = config.trainer
    rows = settings.batch_size * settings.accumulation_steps
    steps = train_rows // rows * settings.epochs
    # A user's own tower may wait for the device, which a graph cannot hold.
    suited = step.device.type == "cuda" and step.world.group is None and config.model.name in ARCHITECTURES

    def choose(setting: bool | None, least_steps: int) -> bool:
        return suited and steps >= least_steps if setting is None else setting

    step.speed_up(
        rows,
        compiled=choose(settings.compile, STEPS_FOR_COMPILING),
        replayed=choose(settings.cuda_graph, STEPS_FOR_A_GRAPH),
    )
