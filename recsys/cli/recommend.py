"""The command that writes each user's best items."""

import shlex

from recsys.cli.launch import launch, named_or_latest
from recsys.config.commands import RecommendSettings
from recsys.display import show


def main() -> None:
    launch("recommend", RecommendSettings, _recommend)


def _recommend(settings: RecommendSettings) -> None:
    from recsys.devices import choose_device
    from recsys.inference import Predictor, load
    from recsys.inference.retrieval.results import write_recommendations

    model = load(named_or_latest(settings.run, "Model"), device=choose_device(settings.device))
    if isinstance(model, Predictor):
        model.recommend()  # It says why it cannot.
    output, users, unknown = write_recommendations(model, settings)
    show(Output=f"{shlex.quote(str(output))}, {users:,} users")
    if unknown:
        show(Unknown=f"{unknown:,} of them, who got popular items with no score")
