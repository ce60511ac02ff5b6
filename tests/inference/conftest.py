from tests.inference.fixtures import artifact, exported, ranker_artifact, run  # noqa: F401
