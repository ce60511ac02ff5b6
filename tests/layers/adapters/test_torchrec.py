"""Against TorchRec itself, where it is installed."""

import copy

import pytest
import torch

from recsys.layers import EmbeddingBagCollection, ShardedEmbeddingBagCollection, TorchRecCollection
from recsys.optim import RowWiseAdagrad
from tests.docs.pages import python_in

torchrec = pytest.importorskip("torchrec")


def config(name, dim=4, **options):
    return torchrec.EmbeddingBagConfig(name=name, num_embeddings=20, embedding_dim=dim, **options)


def draw_batch(keys, device="cpu"):
    lengths = torch.randint(4, (len(keys) * 5,))
    count = int(lengths.sum())
    batch = torchrec.KeyedJaggedTensor(keys, torch.randint(20, (count,)), torch.rand(count), lengths)
    return batch.to(torch.device(device))


@pytest.mark.parametrize("layer", [EmbeddingBagCollection, ShardedEmbeddingBagCollection])
@pytest.mark.parametrize("is_weighted", [False, True])
def test_it_looks_up_and_trains_as_torchrec_does(device, is_weighted, layer):
    pooling = torchrec.PoolingType.SUM if is_weighted else torchrec.PoolingType.MEAN
    configs = [
        config("user"),
        config("item", 8, feature_names=["seen", "shown"], pooling=pooling),
        config("wide", 1, feature_names=["shown"]),
    ]
    ours = TorchRecCollection(configs, is_weighted, device, layer=layer)
    theirs = torchrec.EmbeddingBagCollection(configs, is_weighted, torch.device(device))
    ours.load_state_dict(theirs.state_dict())
    optimizers = [
        RowWiseAdagrad(ours.parameters(), lr=0.1, eps=1e-8),
        torchrec.optim.RowWiseAdagrad(theirs.parameters(), lr=0.1, eps=1e-8),
    ]
    for _ in range(3):
        batch = draw_batch(["shown", "unused", "user", "seen"], device)
        outputs = [ours(batch), theirs(batch)]
        assert outputs[0].keys() == outputs[1].keys() == ["user", "seen", "shown@item", "shown@wide"]
        torch.testing.assert_close(*(output.to_dict() for output in outputs))
        factors = torch.randn_like(outputs[0].values())
        for output, optimizer in zip(outputs, optimizers, strict=True):
            output.values().backward(factors)
            optimizer.step()
            optimizer.zero_grad()
    for name, bag in theirs.embedding_bags.items():
        torch.testing.assert_close(ours.tables.table(name), bag.weight)


def test_types_and_first_values_follow_the_configs():
    half = config("user", data_type=torchrec.DataType.FP16, weight_init_min=2.0, weight_init_max=3.0)
    ours = TorchRecCollection([half])
    weight = ours.tables.table("user")
    assert weight.dtype == torch.float16
    assert 2 <= weight.min() < weight.max() <= 3
    assert ours(draw_batch(["user"])).values().dtype == torch.float32
    other = copy.deepcopy(ours)
    other.tables.reset_parameters()
    other.load_state_dict(ours.state_dict())
    assert torch.equal(other.tables.table("user"), weight)
    with pytest.raises(ValueError, match=r"share one data_type .* got FP16, FP32"):
        TorchRecCollection([half, config("item")])
    assert TorchRecCollection([half, config("item")], dtype=torch.bfloat16).tables.table("item").itemsize == 2


def test_what_does_not_fit_is_named():
    with pytest.raises(TypeError, match="got EmbeddingConfig"):
        TorchRecCollection([torchrec.EmbeddingConfig(20, 4, "user")])
    with pytest.raises(ValueError, match="table 'user': use_virtual_table"):
        TorchRecCollection([config("user", use_virtual_table=True)])
    ours = TorchRecCollection([config("user")], is_weighted=True)
    with pytest.raises(ValueError, match=r"lacks the features \['user'\]"):
        ours(draw_batch(["item"]))
    with pytest.raises(ValueError, match="the batch has no weights"):
        ours(torchrec.KeyedJaggedTensor(["user"], torch.tensor([1]), lengths=torch.tensor([1])))
    with pytest.raises(RuntimeError, match=r"(?s)Missing.*tables\.user.*Unexpected.*embedding_bags\.item"):
        ours.load_state_dict(torchrec.EmbeddingBagCollection([config("item")]).state_dict())


def test_the_port_in_the_docs_runs():
    exec("\n".join(python_in("torchrec")), names := {})
    assert names["vectors"]["seen"].shape == names["seen"].shape == (2, 8)
    assert not torch.equal(names["vectors"]["seen"], names["seen"])
