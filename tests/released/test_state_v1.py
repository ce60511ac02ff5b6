"""A live state as an earlier commit wrote it. If this fails, mend the code, not the fixture."""

import json
import shutil

import pytest
import valkey

from tests.fixtures.make_state_v1 import ASKED, FOLDER, KEEP_DAYS, MODEL, ids_of_events, post_events
from tests.serving.servers import serving
from tests.serving.state.conftest import store  # noqa: F401
from tests.serving.state.stores import Embedded

EXPECTED = json.loads((FOLDER / "expected.json").read_text())


def test_it_gives_the_same_scores_and_knows_its_keys(store):  # noqa: F811
    if isinstance(store, Embedded):
        shutil.copytree(FOLDER / "embedded", store.folder)
    else:
        with valkey.from_url(store.address) as client:
            for command in EXPECTED["valkey"]:
                client.execute_command(command[0], *(word.encode("latin-1") for word in command[1:]))
    with serving(MODEL, state=store.address, keep_days=KEEP_DAYS) as client:
        assert post_events(client) == (200, {"accepted": 40})
        assert client.metric("recsys_events_total", outcome="repeated") == 40
        for name, scores in client.predict(ASKED)["predictions"].items():
            assert scores == pytest.approx(EXPECTED["predictions"][name], abs=1e-6)


def test_events_have_the_ids_that_stored_models_know_them_by():
    assert ids_of_events() == EXPECTED["event_ids"]
