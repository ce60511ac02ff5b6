from tests.inference.fixtures import artifact, exported, run  # noqa: F401
