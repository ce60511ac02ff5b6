"""A user's own loss: the name that a run's settings keep of it, and the way back from that name."""

from collections.abc import Mapping
from contextlib import suppress

import torch
from torch import nn

from recsys.config.settings import TrainSettings
from recsys.errors import ConfigError
from recsys.models.description import import_named
from recsys.models.tasks import Loss, row_losses


def name_loss(loss: Loss) -> str:
    """Its import path, or where none leads to this very object, a description in angle brackets."""
    name = getattr(loss, "__qualname__", type(loss).__name__)
    path = f"{getattr(loss, '__module__', '')}.{name}"
    with suppress(ValueError):
        if import_named(path, "loss") is loss:
            return path
    return f"<{name.rpartition('.')[2].strip('<>')}>"


def find_losses(
    settings: TrainSettings, objects: Mapping[str, Loss], device: torch.device
) -> dict[str, Loss]:
    """By label: one of `objects`, or else imported. Each is checked before the rows are read."""
    losses = {}
    for label, task in settings.tasks.items():
        if task.loss is not None:
            try:
                losses[label] = _checked(objects[label] if label in objects else _imported(task.loss), device)
            except Exception as error:  # The user's code can raise any.
                raise ConfigError(f"tasks.{label}.loss: {error}") from error
    return losses


def _imported(name: str) -> object:
    if name.startswith("<"):
        raise ValueError(f"the run was trained with {name}, which cannot be imported; give it to fit again")
    return import_named(name, "loss")


def _checked(loss: object, device: torch.device) -> Loss:
    if isinstance(loss, type) or not callable(loss):
        raise ValueError(f"a loss must be a function of outputs and labels, or an instance; got {loss!r}")
    if isinstance(loss, nn.Module) and any(weight.requires_grad for weight in loss.parameters()):
        raise ValueError("a loss's parameters are neither trained nor saved; call requires_grad_(False)")
    outputs = torch.tensor([0.25, 0.5, 0.75], device=device, requires_grad=True)
    if not row_losses(loss, outputs, torch.tensor([0.0, 1.0, 1.0], device=device)).requires_grad:
        raise ValueError("its result has no gradient; compute it from the outputs with torch's operations")
    return loss
