"""The `cluster.*` settings: where the work runs."""

from dataclasses import dataclass

from recsys.errors import require, require_choice, require_positive


@dataclass(frozen=True)
class ClusterSettings:
    #: `local` is this process, or torchrun's. `ray` needs the extra `ray`. A later run inherits no `cluster`
    #: key.
    name: str = "local"
    #: Ray's workers. Each takes a GPU, if the cluster has any and `device` is not `cpu`.
    workers: int = 1
    #: `auto`, or the `HOST:PORT` of a running cluster. With `null`, `$RAY_ADDRESS`, or else a new one on this
    #: machine.
    address: str | None = None
    #: How often lost workers are replaced before the job fails.
    restarts: int = 3

    def __post_init__(self) -> None:
        require_choice("cluster.name", self.name, ("local", "ray"))
        require_positive("cluster.workers", self.workers)
        require("cluster.restarts", self.restarts, self.restarts >= 0, "at least 0")
        if self.name == "local":
            require("cluster.workers", self.workers, self.workers == 1, "1 unless cluster=ray")
            require("cluster.address", self.address, self.address is None, "null unless cluster=ray")
