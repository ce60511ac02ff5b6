"""Embedding layers. Importing them needs neither Triton nor Hydra nor datasets."""

from recsys.layers.adapters.quantized import QuantizedEmbeddingBag, QuantizedEmbeddingBagCollection
from recsys.layers.adapters.torchrec import TorchRecCollection
from recsys.layers.collection import EmbeddingBagCollection
from recsys.layers.sharded.layers import ShardedEmbeddingBag, ShardedEmbeddingBagCollection
from recsys.layers.single import Embedding, EmbeddingBag, MultiEmbedding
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
