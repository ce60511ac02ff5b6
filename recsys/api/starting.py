"""What the ranks of a run agree on before its first step: the rows, and the folder."""

from collections.abc import Callable
from contextlib import ExitStack, nullcontext
from functools import partial
from typing import TypeVar

from recsys.config.composing import config_text
from recsys.config.dataset import DatasetSettings
from recsys.config.settings import TrainSettings
from recsys.data import PreparedData, prepare
from recsys.data.cache.preparation import find_entry, open_entry
from recsys.data.entries import cache_root, shared_cache, working_folder
from recsys.data.events.preparation import PreparedEvents, find_events
from recsys.data.ranks import RankWorkers
from recsys.data.sources.files import find_source, names_a_store
from recsys.data.workers import Workers
from recsys.distributed.ranks import Ranks
from recsys.errors import ConfigError, describe_differences
from recsys.models.stored import ENCODER_FOLDER
from recsys.storage import fetched, write_text
from recsys.training.run_folder import RunFolder, new_run
from recsys.training.stopping import is_finished
from recsys.training.warm_start import Start
from recsys.training.world import World
from recsys.urls import locate

Data = PreparedData | PreparedEvents
Result = TypeVar("Result")


def first_then_others(world: World, work: Callable[[], Result]) -> Result:
    """So that the other ranks find the download and the encoded rows in the cache."""
    for turn in (world.is_first, not world.is_first):
        with world.together():
            if turn:
                result = work()
    return result


def prepare_data(settings: TrainSettings, start: Start, world: World) -> PreparedData:
    with world.together():
        encoder = None if start.checkpoint is None else start.checkpoint.load_encoder()
    config, adds = settings.dataset, encoder is not None and not start.resumes
    entry = share_ingest(config, world, partial(find_entry, config, encoder, adds, settings.kinds))
    if entry and ("shards" in entry.built or shared_cache(config.cache_dir)):
        assert world.data_group is not None
        with world.together():
            return open_entry(entry, config, encoder, adds, Ranks(world.data_group))
    return first_then_others(
        world, lambda: prepare(config, encoder=encoder, add_counts=adds, kinds=settings.kinds)
    )


def fill_cache(settings: TrainSettings, start: Start, workers: Workers) -> None:
    """With the rows that the run will look for there."""
    config, checkpoint = settings.dataset, start.checkpoint
    if not config.retrieves:
        encoder = None if checkpoint is None else checkpoint.load_encoder()
        find_entry(config, encoder, encoder is not None and not start.resumes, settings.kinds, workers)
    elif not start.resumes:
        with nullcontext() if checkpoint is None else fetched(checkpoint.path / ENCODER_FOLDER) as stored:
            find_events(find_source(config, config.side_tables), config, stored, workers)


def share_ingest(config: DatasetSettings, world: World, lead: Callable[[Workers], Result]) -> Result | None:
    """What `lead` gives on rank 0, with all ranks as its workers, where that spares them work.

    It does if their cache is in a store, or if the log is in one and their caches are on several disks.
    """
    if world.size == 1:
        return None
    with world.together():
        in_a_store = bool(shared_cache(config.cache_dir)), names_a_store(config.path)
    caches, logs = zip(*world.gather(in_a_store), strict=True)
    if not all(caches if any(caches) else logs):
        return None
    assert world.data_group is not None
    result = None
    with ExitStack() as held:
        with world.together():
            folder = held.enter_context(working_folder(cache := cache_root(config.cache_dir)))
            ranks = held.enter_context(RankWorkers(folder, config.cache_dir, world.data_group))
        first_folder = cache / world.gather(folder.relative_to(cache))[0]
        if not any(caches) and all(world.gather(first_folder.exists())):
            return None
        with world.together():
            if world.is_first:
                with ranks.leading():
                    result = lead(ranks)
            else:
                ranks.follow()
    return world.gather(result)[0]


def check_same_rows(data: Data, start: Start, world: World) -> None:
    """As those of the other ranks, and of a run that is resumed."""
    found = world.gather((data.source, data.fingerprint))
    for rank, (source, fingerprint) in enumerate(found):
        if differences := describe_differences(found[0][1], fingerprint):
            raise ConfigError(
                f"rank 0 has the rows of {found[0][0]} and rank {rank} has other ones, from {source} "
                f"({differences}); give every host the same file as dataset.path"
            )
    if start.checkpoint is not None and start.resumes:
        start.checkpoint.check_data(data)


def open_run(settings: TrainSettings, start: Start, source: str, world: World, locks: ExitStack) -> RunFolder:
    def prepare_folder() -> RunFolder:
        path = None if settings.output_dir is None else locate(settings.output_dir)
        run = start.run or locks.enter_context(new_run(path))
        run.remove_drafts()
        if not is_finished(start.progress(), settings.trainer):
            run.metrics.unlink(missing_ok=True)
            run.summary_plot.unlink(missing_ok=True)
        write_text(run.config, config_text(settings, source))
        if start.run is None and start.resumes:
            for checkpoint in start.checkpoints():
                run.checkpoints.adopt(checkpoint)
        return run

    run = world.on_first(prepare_folder)
    with world.together():
        if not run.config.exists():
            raise ConfigError(
                f"{run.path} is not on this host; output_dir must be a URL, or a folder that all hosts share"
            )
    return run
