"""Towers as a user would write them."""

import torch
from torch import nn


class Wide(nn.Module):
    def __init__(self, num_dense, num_sparse, embedding_dim, width=4, squeeze=True):
        super().__init__()
        self.squeeze = squeeze
        inputs = num_dense + num_sparse * embedding_dim
        self.layers = nn.Sequential(nn.Linear(inputs, width), nn.BatchNorm1d(width), nn.Linear(width, 1))

    def forward(self, dense, pooled):
        logits = self.layers(torch.cat([dense, pooled], dim=1))
        return logits[:, 0] if self.squeeze else logits


def factory(**arguments):
    raise AssertionError("only a class may be called")
