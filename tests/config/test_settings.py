import inspect
import re

import pytest

from recsys.config import commands, settings
from recsys.config.composing import Request, config_text, read_config
from recsys.distributed.placement import SHARDINGS
from recsys.errors import ConfigError
from recsys.models.description import ARCHITECTURES
from recsys.training.optimizers import TABLE_OPTIMIZERS


def test_the_choices_that_are_spelled_out_are_those_of_the_code():
    assert {settings.AUTO, *SHARDINGS} == set(settings.SHARDINGS)
    assert tuple(TABLE_OPTIMIZERS) == settings.OPTIMIZERS
    for name, tower in ARCHITECTURES.items():
        derived = {"num_dense", "num_labels", "num_sparse", "embedding_dim"}
        unused = {"task_experts", "levels"} if name == "mmoe" else set()
        assert set(inspect.signature(tower).parameters) - unused == {*derived, *settings.TOWER_KEYS[name]}


@pytest.mark.parametrize("module", [settings, commands])
def test_every_setting_has_a_description(module):
    source = inspect.getsource(module)
    found = re.findall(r"^(.*)\n    ([a-z_]+): (?!ClassVar|\w+Settings)", source, re.MULTILINE)
    assert len(found) > 30
    assert [name for above, name in found if not re.fullmatch(r"    #: .*\.", above)] == []


def test_every_group_is_frozen():
    chosen = Request.of({}).from_scratch()
    for group in (chosen, chosen.dataset, chosen.model, chosen.tables, chosen.optimizer, chosen.trainer):
        with pytest.raises(AttributeError):
            group.seed = 1


def test_a_table_follows_the_settings_for_all_tables():
    tables = {"mode": "mean", "per_table": {"a": {"padding_idx": 0}}}
    table = Request.of({"tables": tables}).from_scratch().tables.per_table["a"]
    assert (table.mode, table.padding_idx) == ("mean", 0)


@pytest.mark.parametrize("text", ["${seed}", "\\${seed}", "a\\\\${b", "\\", "${oc.env:HOME}"])
def test_text_in_a_stored_config_stays_text(tmp_path, text):
    path = tmp_path / "config.yaml"
    path.write_text(config_text(Request.of({"output_dir": text}).from_scratch(), "synthetic"))
    assert read_config(path)["output_dir"] == text
    path.write_text("data_source: synthetic\noutput_dir: ${oc.env:HOME}\n")
    assert read_config(path)["output_dir"] == "${oc.env:HOME}"


@pytest.mark.parametrize(
    ("group", "key", "value"),
    [("tables", "per_table", "${x}"), ("dataset", "dense", "${x}"), ("dataset", "shared_tables", ["${x}"])],
)
def test_text_that_looks_like_an_interpolation_stands_for_no_list_or_group(group, key, value):
    with pytest.raises(ConfigError, match=key):
        Request.of({group: {key: value}}).from_scratch()


def suited(rows, **groups):
    chosen = Request.of(groups).from_scratch().for_rows(rows)
    return (
        chosen.trainer.batch_size,
        chosen.optimizer.lr,
        chosen.optimizer.dense_lr,
        chosen.optimizer.weight_decay,
    )


def test_the_batch_size_and_its_rates_follow_from_the_rows():
    assert {suited(rows) for rows in (0, 1, 250_000, 600_000)} == {(256, 0.07, 0.0015, 0.0001)}
    assert suited(39_300_000) == (8192, 0.07, 0.0048, 0.0001 / 32)
    assert suited(4 * 10**9)[0] == 32_768
    assert [suited(rows, optimizer={"name": "sgd"})[1] for rows in (1000, 39_300_000)] == [1.0, 32.0]
    with pytest.raises(ConfigError, match="lr must be a number for adam"):
        suited(1000, optimizer={"name": "adam", "lr": "auto"})


def test_what_the_user_gives_is_used_as_given():
    rates = {"lr": 0.5, "dense_lr": 0.0015, "weight_decay": 0}
    assert suited(39_300_000, optimizer=rates) == (8192, 0.5, 0.0015, 0.0)
    assert suited(39_300_000, trainer={"batch_size": 4096}) == (4096, 0.07, 0.0015, 0.0001)
    for group, key, value in [("trainer", "batch_size", 2.5), ("optimizer", "dense_lr", True)]:
        with pytest.raises(ConfigError, match=f"{group}.{key} must be a .*number, or auto"):
            Request.of({group: {key: value}}).from_scratch()
