"""Joining a Ray cluster, or starting one on this machine."""

import os
import secrets
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from typing import Any

from recsys import urls
from recsys.config.cluster import ClusterSettings
from recsys.errors import ConfigError, UserError, needing_extra, require
from recsys.storage import temporary_folder

LONG_WAIT_SECONDS = 120  # For room on the cluster, after which the user is told.


@dataclass(frozen=True)
class Session:
    """What a worker needs of its driver. Credentials are not sent, since Ray would show them.

    Attributes:
        home: The user's, if the cluster was started with another.
        job: Marks its leases, so that a worker need not wait for those of the one that it replaces.
    """

    uses_gpus: bool
    folder: str
    home: str | None
    job: str

    def enter(self) -> None:
        """On a worker."""
        urls.restarting_job = self.job
        if self.home is not None:
            os.environ["HOME"] = self.home
        with suppress(OSError):  # Another machine need not have it.
            os.chdir(self.folder)


@contextmanager
def connected(cluster: ClusterSettings, device: str) -> Iterator[Session]:
    """A connection that the caller has made is used, and stays."""
    require("device", device, device in ("auto", "cpu", "cuda"), "auto, cpu or cuda with cluster=ray")
    address, home = cluster.address or os.environ.get("RAY_ADDRESS"), None
    # Ray reads the first as it is imported. It keeps a cluster of our own on loopback.
    variables = {} if address else {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
    with needing_extra("ray"), _with_variables(variables):
        import ray
    with ExitStack() as held:
        if not ray.is_initialized():
            held.callback(ray.shutdown)
            if not address:
                # Without this file in its home, Ray asks the clouds' metadata services where it runs.
                private, home = held.enter_context(temporary_folder()), os.path.expanduser("~")
                (private / "ray_bootstrap_config.yaml").write_text("{}")
                # A cluster that `init` starts sends no report of being switched off either.
                variables |= {"HOME": str(private), "RAY_USAGE_STATS_ENABLED": "0"}
            options = {} if address else {"include_dashboard": False}
            try:
                with _with_variables(variables):
                    ray.init(address or "local", logging_level="warning", log_to_driver=False, **options)
            except (ConnectionError, ValueError) as error:
                raise ConfigError(
                    f"cluster.address: cannot join the Ray cluster {address}: {error}"
                ) from error
        resources = ray.cluster_resources()
        uses_gpus = device == "cuda" or (device == "auto" and resources.get("GPU", 0) > 0)
        for kind in ("GPU", "CPU")[not uses_gpus :]:
            if cluster.workers > (found := int(resources.get(kind, 0))):
                raise ConfigError(
                    f"cluster.workers is {cluster.workers}, with a {kind} each, but the cluster has {found}"
                )
        held.enter_context(_with_variables({"RAY_TRAIN_ENABLE_PRINT_PATCH": "0"}))
        yield Session(uses_gpus, os.getcwd(), home, secrets.token_hex())


def result_of(task: Any) -> Any:
    """An error of its own is raised as it would be without Ray. The loss of a worker is a `RayError`."""
    import ray

    try:
        return ray.get(task)
    except ray.exceptions.RayTaskError as error:
        raise error.cause from None if isinstance(error.cause, UserError) else RuntimeError(str(error))


@contextmanager
def _with_variables(values: Mapping[str, str]) -> Iterator[None]:
    before = {name: os.environ[name] for name in values if name in os.environ}
    os.environ.update(values)
    try:
        yield
    finally:
        for name in values:
            os.environ.pop(name, None)
        os.environ.update(before)
