"""The command that answers HTTP requests."""

from recsys.cli.launch import launch, named_or_latest
from recsys.config.commands import ServeSettings
from recsys.errors import needing_extra


def main() -> None:
    launch("serve", ServeSettings, _serve)


def _serve(settings: ServeSettings) -> None:
    with needing_extra("serve"):
        from recsys.serving.server import serve

    serve(named_or_latest(settings.run, "Model"), settings)
