"""Embedding layers. Importing them needs neither Triton nor Hydra nor datasets."""

from recsys.layers.collection import EmbeddingBagCollection
from recsys.layers.quantized import QuantizedEmbeddingBag, QuantizedEmbeddingBagCollection
from recsys.layers.sharded import ShardedEmbeddingBag, ShardedEmbeddingBagCollection
from recsys.layers.single import Embedding, EmbeddingBag, MultiEmbedding
from recsys.layers.torchrec import TorchRecCollection
from recsys.layers.unpooled import Embeddings, JaggedVectors

__all__ = [
    "Embedding",
    "EmbeddingBag",
    "EmbeddingBagCollection",
    "Embeddings",
    "JaggedVectors",
    "MultiEmbedding",
    "QuantizedEmbeddingBag",
    "QuantizedEmbeddingBagCollection",
    "ShardedEmbeddingBag",
    "ShardedEmbeddingBagCollection",
    "TorchRecCollection",
]
