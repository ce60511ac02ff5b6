"""DLRM-style recommendation models on Triton embedding kernels."""

from recsys.jagged import JaggedBatch
from recsys.tables import TableSpec

__all__ = ["JaggedBatch", "TableSpec"]
