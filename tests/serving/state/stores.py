"""The two stores, each of which a test can take away and bring back."""

from contextlib import closing

from benchmarks.servers import ValkeyServer
from recsys.config.commands import ServeSettings
from recsys.serving.posting import open_store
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
