"""Embedding layers, and retrieval. Importing them needs neither Triton nor Hydra nor datasets."""

from recsys.layers.adapters.quantized import QuantizedEmbeddingBag, QuantizedEmbeddingBagCollection
from recsys.layers.adapters.torchrec import TorchRecCollection
from recsys.layers.collection import EmbeddingBagCollection
from recsys.layers.retrieval import top_k
from recsys.layers.sharded.layers import ShardedEmbeddingBag, ShardedEmbeddingBagCollection
from recsys.layers.single import Embedding, EmbeddingBag, MultiEmbedding
from recsys.layers.unpooled import Embeddings, JaggedVectors
from recsys.ops.retrieval.softmax import softmax_loss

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
    "softmax_loss",
    "top_k",
]
