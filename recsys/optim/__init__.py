"""Optimizers that update embedding tables in one fused pass, and clipping that sees their gradients."""

from recsys.layers.clipping import clip_grad_norm_
from recsys.optim.rules import RowWiseAdagrad, SparseAdagrad, SparseAdam, SparseSGD

__all__ = ["RowWiseAdagrad", "SparseAdagrad", "SparseAdam", "SparseSGD", "clip_grad_norm_"]
