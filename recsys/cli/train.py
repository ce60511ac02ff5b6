"""The training command."""

from dataclasses import asdict
from functools import partial
from pathlib import Path

import torch
from hydra.core.config_store import ConfigStore
from omegaconf import OmegaConf

from recsys.cli import report
from recsys.cli.build import choose_device, describe_model
from recsys.cli.launch import launch
from recsys.cli.schema import ComposedTrainConfig, TrainConfig
from recsys.data import DataError, Loader, prepare
from recsys.models.storage import load_weights, save_model, save_weights
from recsys.ops import backend_name
from recsys.training.loop import DivergedError, EpochResult, evaluate, train_epochs
from recsys.training.optimizers import Optimizers
from recsys.training.run_folder import RunFolder, check_unused
from recsys.training.step import TrainStep

# Small batches only help the optimizer; scoring is faster in large ones.
MIN_EVALUATION_BATCH_SIZE = 4096


def main() -> None:
    ConfigStore.instance().store(name="train_schema", node=ComposedTrainConfig)
    launch(train, TrainConfig, config_name="train", user_errors=(DataError, DivergedError))


def train(config: TrainConfig) -> None:
    """Train, keep the model of the epoch that validates best, and test it."""
    device = choose_device(config.device)
    output_dir = None if config.output_dir is None else Path(config.output_dir).expanduser()
    if output_dir is not None:
        check_unused(output_dir)

    data = prepare(config.dataset)
    description = describe_model(config, data.encoder)
    torch.manual_seed(config.seed)
    model = description.build(device)
    trainer = config.trainer
    optimizers = Optimizers(model, config.optimizer)
    step = TrainStep(model, optimizers, device=device, seed=config.seed, max_grad_norm=trainer.max_grad_norm)
    loader = partial(Loader, pin_memory=device.type == "cuda")
    evaluation_loader = partial(
        loader, batch_size=max(trainer.batch_size, MIN_EVALUATION_BATCH_SIZE), shuffle=False
    )

    # Created only now, so that a refused command leaves nothing behind.
    run = RunFolder.create(output_dir, OmegaConf.to_yaml({"data_source": data.source, **asdict(config)}))
    report.print_start(data, model, device, run)
    history: list[EpochResult] = []
    for result in train_epochs(
        step,
        loader(data.train, trainer.batch_size, shuffle=True, seed=config.seed),
        evaluation_loader(data.valid),
        epochs=trainer.epochs,
        accumulation_steps=trainer.accumulation_steps,
    ):
        history.append(result)
        best = max(history, key=lambda epoch: epoch.valid.merit)
        if not run.model.exists():
            save_model(model, description, run.model, data_source=data.source, save_encoder=data.encoder.save)
        elif best is result:
            save_weights(model, run.model, data_source=data.source)
        report.print_epoch(result, trainer.epochs, saved=best is result)

    load_weights(model, run.model)
    test = evaluate(model, evaluation_loader(data.test), device)
    run.write_metrics(
        {
            "data_source": data.source,
            "backend": backend_name(device),
            "best_epoch": best.epoch,
            "valid": asdict(best.valid),
            "test": asdict(test),
            "epochs": [asdict(result) for result in history],
        }
    )
    report.print_summary(data, best, test, run)
