from importlib.resources import files

import pytest
from omegaconf import OmegaConf

from recsys.data import DatasetConfig

CUSTOM = {"name": "custom", "path": "rows.csv"}


@pytest.mark.parametrize("name", ["criteo_small", "synthetic"])
def test_presets_merge_onto_the_schema(name):
    preset = OmegaConf.create((files("recsys.conf") / "dataset" / f"{name}.yaml").read_text())
    merged = OmegaConf.merge(OmegaConf.structured(DatasetConfig), preset)
    assert OmegaConf.to_object(merged) == DatasetConfig(name=name)


@pytest.mark.parametrize(
    ("key", "value", "others"),
    [
        ("name", "criteo", {}),
        ("path", "", {}),
        ("path", "rows.tsv", {"name": "synthetic"}),
        ("test_path", "rows.tsv", {}),
        ("allow_synthetic", False, {"name": "synthetic"}),
        ("synthetic_rows", 0, {}),
        ("seed", -1, {}),
        ("split", "time", {}),
        ("split", "user", {}),
        ("valid_fraction", float("nan"), {}),
        ("valid_fraction", 0.9, {}),
        ("test_fraction", -0.1, {}),
        ("negative_rate", 0, {}),
        ("negative_rate", 1.5, {}),
        ("labels", ["a"], {}),
        ("label", "a", CUSTOM | {"labels": ["a"]}),
        ("label_threshold", 3, CUSTOM | {"labels": ["a"]}),
        ("weight", " ", CUSTOM),
        ("encoding", "onehot", {}),
        ("min_count", 0, {}),
        ("hash_rows", 2**31, {}),
        ("dense_buckets", 1, {}),
        ("path", None, {"name": "custom"}),
        ("valid_path", "rows.tsv", {}),
        ("label", "clicked", {}),
        ("ignore", ["C1"], {}),
        ("separator", "", {}),
        ("separator", '"', {}),
        ("quote", "''", {}),
        ("escape", "/", {}),
        ("decimal", ",", {}),
        ("text_encoding", "rot13", {}),
        ("positive", "click", CUSTOM | {"label_threshold": 3}),
        ("test_first", True, {}),
        ("dense", [["age"]], CUSTOM),
        ("label_threshold", float("nan"), CUSTOM),
        ("list_separator", "", CUSTOM),
        ("list_weights", [["history"]], CUSTOM),
        ("shared_tables", ["item", "history"], CUSTOM),
    ],
)
def test_a_bad_value_names_its_key(key, value, others):
    with pytest.raises(ValueError, match=rf"^dataset\.{key} "):
        DatasetConfig(**{key: value}, **others)
