"""The two stores, each of which a test can take away and bring back."""

from contextlib import closing, contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.servers import ValkeyServer
from recsys.config.commands import ServeSettings
from recsys.serving.posting import open_store
from recsys.serving.reloading import Models
from recsys.serving.state.removing import compact
from recsys.serving.state.snapshot import Snapshot
from tests.programs import find_program


class Embedded:
    def __init__(self, folder):
        self.folder, self.address = folder, str(folder)

    def start(self):
        self.folder.with_name("away").rename(self.folder)

    def stop(self):
        if self.folder.exists():
            self.folder.rename(self.folder.with_name("away"))


class Valkey(ValkeyServer):
    def __init__(self, folder):
        super().__init__(find_program("valkey-server"), folder)
        self.start()


def opened(store, **keys):
    found = open_store(ServeSettings(state=store.address, **keys))
    found.prepare()
    return closing(found)


@contextmanager
def following(store, model):
    """The open store, and a follower of it, as another host's worker has them."""
    with opened(store) as log, TemporaryDirectory() as scratch:
        (models := Models(model, Path(scratch), "cpu", ServeSettings(), log)).start()
        yield log, models.current.follower


def compacted(store, model):
    """The snapshot, once the older half of the log has gone into it."""
    with following(store, model) as (log, follower):
        log.most_bytes = 2 * log.status().size - Snapshot.latest(log)[0].size - 4
        compact(log, [follower], by_age=False)
        return Snapshot.latest(log)[0]
