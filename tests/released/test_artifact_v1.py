"""Commit 8fa9bcf wrote this fixture, from generated rows, with tests/fixtures/make_artifact_v1.py."""

import json
from pathlib import Path

import numpy as np

from recsys.inference import load

FIXTURES = Path(__file__).parents[1] / "fixtures"


def test_an_artifact_of_version_1_still_gives_its_probabilities(device):
    """If this fails, the artifacts that users hold have broken: mend the code, not the fixture."""
    expected = json.loads((FIXTURES / "artifact_v1_expected.json").read_text())
    probabilities = load(FIXTURES / "artifact_v1", device=device)(expected["rows"])
    np.testing.assert_allclose(probabilities, expected["probabilities"], atol=1e-5)
