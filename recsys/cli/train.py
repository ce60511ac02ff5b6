"""The training command."""

import sys
from contextlib import ExitStack
from dataclasses import asdict
from functools import partial

import torch
from hydra.core.config_store import ConfigStore
from omegaconf import OmegaConf

from recsys.cli.build import choose_device, describe_model, plan_tables, shares_device
from recsys.cli.inherit import as_literal, configure
from recsys.cli.launch import launch
from recsys.cli.report import Report
from recsys.cli.schema import ComposedTrainConfig, TrainConfig
from recsys.cli.speed import check_speed_settings, speed_up
from recsys.cli.start import Start, find_start, open_run, prepare_data
from recsys.data import DataError, Loader, PreparedData
from recsys.models.description import ModelDescription
from recsys.ops import backend_name
from recsys.training import state
from recsys.training.blocks import Block
from recsys.training.checkpoint import Checkpoint, CheckpointError, write_checkpoint
from recsys.training.final_model import write_model
from recsys.training.loop import DivergedError, Trainer
from recsys.training.optimizers import Optimizers
from recsys.training.picture import write_picture
from recsys.training.run_folder import RunFolder
from recsys.training.scalars import ScalarLog
from recsys.training.schedule import Schedule
from recsys.training.step import TrainStep, replicate_tower
from recsys.training.stopping import StoppedError, StopRequest
from recsys.training.world import PeerError, World, join_world, leave_world

# Small batches only help the optimizer; scoring is faster in large ones.
MIN_EVALUATION_BATCH_SIZE = 4096
USER_ERRORS = (CheckpointError, DataError, DivergedError, PeerError)


def main() -> None:
    ConfigStore.instance().store(name="train_schema", node=ComposedTrainConfig)
    try:
        launch(train, TrainConfig, config_name="train", user_errors=USER_ERRORS, configure=configure)
    except BaseException:
        leave_world(cleanly=False)
        raise
    leave_world(cleanly=True)


def train(config: TrainConfig) -> None:
    """Train, then test and save the model of the epoch that validates best."""
    device = choose_device(config.device)
    world = join_world(device, shared=shares_device(config.device))
    check_speed_settings(config, device, world)
    with ExitStack() as held:
        start = find_start(config, world, held)
        data = prepare_data(config, start, world)
        description = describe_model(config, data.encoder)
        step = _build_step(config, description, data, start, device, world)

        stop = held.enter_context(StopRequest())
        # Only now, so that a refused command leaves nothing behind.
        config_text = OmegaConf.to_yaml(as_literal({"data_source": data.source, **asdict(config)}))
        run = open_run(config, start, config_text, world, held)
        report = Report(data, run, world)
        report.start(step, start, resumed=config.resume is not None)
        log = ScalarLog(run.tensorboard if world.is_first else None, data_source=data.source)
        try:
            _fit(config, description, start, data, step, stop, run, report, held.enter_context(log))
        except StoppedError as stopped:
            report.stopped(stopped)
            sys.exit(stopped.exit_status)


def _build_step(
    config: TrainConfig,
    description: ModelDescription,
    data: PreparedData,
    start: Start,
    device: torch.device,
    world: World,
) -> TrainStep:
    plan = plan_tables(config, description, data.bag_sizes, device, world)
    torch.manual_seed(config.seed)
    model = description.build(device, plan=plan if world.size > 1 else None)
    step = TrainStep(
        model,
        Optimizers(model, config.optimizer),
        device=device,
        seed=config.seed,
        max_grad_norm=config.trainer.max_grad_norm,
        world=world,
        tower=replicate_tower(model, description.num_dense, device),
    )
    with world.together():
        if start.checkpoint is not None:
            state.restore_weights(model, start.checkpoint)
            state.restore_optimizers(step, start.checkpoint)
            if start.resumes:
                state.restore_generators(step, start.checkpoint)
    return step


def _fit(
    config: TrainConfig,
    description: ModelDescription,
    start: Start,
    data: PreparedData,
    step: TrainStep,
    stop: StopRequest,
    run: RunFolder,
    report: Report,
    scalars: ScalarLog,
) -> None:
    world, settings, progress = step.world, config.trainer, start.progress()
    loader = partial(Loader, rank=world.rank, world_size=world.size, pin_memory=step.device.type == "cuda")
    in_order = partial(
        loader, batch_size=max(settings.batch_size, MIN_EVALUATION_BATCH_SIZE * world.size), shuffle=False
    )

    def save(blocks: dict[str, Block]) -> None:
        path = run.checkpoints.path_for(progress)
        # It exists if a run that was stopped in validation is stopped there again.
        if not world.on_first(path.exists):
            write_checkpoint(path, blocks, progress, settings=asdict(config), data=data, world=world)
            world.on_first(lambda: run.checkpoints.prune(config.checkpoint.keep))

    speed_up(step, config, len(data.train))
    shuffled = loader(data.train, settings.batch_size, shuffle=True, seed=config.seed)
    accumulated = settings.accumulation_steps
    schedule = Schedule(-(-len(shuffled) // accumulated), settings.warmup_steps, settings.decay_fraction)
    trainer = Trainer(
        step, progress, stop, save, config.checkpoint.every_steps, accumulated, schedule, scalars
    )
    valid = in_order(data.valid)
    for result in trainer.run(shuffled, valid, epochs=settings.epochs, patience=settings.patience):
        report.epoch(result, settings.epochs, best=result is progress.best)
    if len(progress.history) < settings.epochs:
        report.stopped_early(progress)

    best = progress.best
    assert best is not None
    checkpoint = world.on_first(lambda: Checkpoint.open(run.checkpoints.path_after(best)))
    checkpoint.verify(world)
    with world.together():
        state.restore_weights(step.model, checkpoint)
    tested = trainer.evaluate(in_order(data.test))
    test, curves = tested.compute(), tested.curves()

    def finish() -> None:
        run.metrics.unlink(missing_ok=True)
        write_model(checkpoint, description, data, run.model)
        scalars.catch_up(progress)
        scalars.add_scores("test", test, best.step)
        write_picture(run.picture, progress, test, curves, data_source=data.source)
        run.write_metrics(
            {
                "data_source": data.source,
                "backend": backend_name(step.device),
                "best_epoch": best.epoch,
                "valid": asdict(best.valid),
                "test": asdict(test),
                "epochs": [asdict(result) for result in progress.history],
            }
        )

    world.on_first(finish)
    report.summary(best, test)
