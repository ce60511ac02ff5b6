"""The server's settings, which docs/serving.md describes."""

from dataclasses import dataclass

from recsys.config.settings import AUTO
from recsys.errors import require, require_choice, require_positive


@dataclass(frozen=True)
class ServeSettings:
    run: str | None = None
    host: str = "127.0.0.1"
    port: int = 8000
    auth: str = "token"
    device: str = AUTO
    workers: int = 1
    threads: int = 1
    poll_seconds: float = 1.0
    max_body_bytes: int = 4 * 2**20
    max_rows: int = 4096
    max_list_length: int = 4096
    max_queue: int = 512

    def __post_init__(self) -> None:
        require("run", self.run, self.run != "", "a folder's path or null")
        # A socket takes an empty host for every interface.
        require("host", self.host, self.host.strip() != "", "an address or a host's name")
        require("port", self.port, 0 <= self.port < 2**16, "from 0 to 65535")
        require_choice("auth", self.auth, ("token", "none"))
        for key, value in vars(self).items():
            if key not in ("run", "host", "port", "auth", "device"):
                require_positive(key, value)
