import pytest

from recsys import TableSpec
from recsys.layers import EmbeddingBagCollection


def spec(name="t", **options):
    return TableSpec(name, **{"num_embeddings": 4, "embedding_dim": 2, **options})


def test_defaults_and_a_negative_padding_id():
    assert (spec().features, spec().mode, spec(padding_idx=-1).padding_idx) == (("t",), "sum", 3)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"name": "a.b"}, "cannot name a table"),
        ({"num_embeddings": 0}, "num_embeddings must be at least 1"),
        ({"embedding_dim": 2.0}, "embedding_dim must be an integer"),
        ({"features": "abc"}, "sequence of names"),
        ({"mode": "median"}, "mode must be one of"),
        ({"padding_idx": 4}, r"padding_idx 4 is outside the range \[-4, 4\)"),
    ],
)
def test_a_bad_spec_is_named(options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        spec(**options)


@pytest.mark.parametrize(
    ("specs", "message"),
    [
        ([], "at least one table"),
        ([spec(), spec()], "table names"),
        ([spec(), spec("u", features=["t"])], "feature names"),
    ],
)
def test_a_bad_collection_is_named(specs, message):
    with pytest.raises(ValueError, match=message):
        EmbeddingBagCollection(specs)


@pytest.mark.parametrize("name", ["type", "features", "specs", "sparse", "table", "forward"])
def test_a_table_may_be_named_like_an_attribute(name):
    tables = EmbeddingBagCollection([spec(name)]).double()
    assert list(tables.state_dict()) == [name]
    assert tables.table(name).shape == (4, 2)
