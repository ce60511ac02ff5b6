import pytest
import torch

from recsys import TableSpec
from recsys.layers import (
    QuantizedEmbeddingBag,
    QuantizedEmbeddingBagCollection,
    ShardedEmbeddingBag,
    ShardedEmbeddingBagCollection,
)
from recsys.ops.embedding.packing import pack


def quantize_shards(sharding):
    weight = torch.arange(42.0).view(7, 6).sin()
    sharded = ShardedEmbeddingBag.from_pretrained(weight, mode="max", padding_idx=5, sharding=sharding)
    bag = QuantizedEmbeddingBag.from_float(sharded, bits=4)
    assert (bag.mode, bag.padding_idx) == ("max", 5)
    assert torch.equal(bag.weight, pack("t", weight, 4))

    specs = [TableSpec("t", num_embeddings=7, embedding_dim=6)]
    tables = ShardedEmbeddingBagCollection(specs, plan={"t": sharding})
    packed = QuantizedEmbeddingBagCollection.from_float(tables).table("t")
    assert torch.equal(packed, pack("t", tables.full_weight("t"), 8))


@pytest.mark.parametrize("sharding", ["row", "column", "table"])
def test_every_rank_gets_the_whole_quantized_table(worlds, sharding):
    worlds(2).run(quantize_shards, sharding)
