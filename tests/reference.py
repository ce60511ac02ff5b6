"""The oracle: plain float64 indexing, one bag at a time, and random cases to hold the layers against it."""

import random
from dataclasses import replace

import torch

from recsys import JaggedBatch, TableSpec

TOLERANCE = {torch.float64: 1e-11, torch.float32: 2e-5, torch.float16: 1e-3, torch.bfloat16: 8e-3}
SMALL_TABLE = [[1.0, 10.0], [2.0, 20.0], [4.0, 40.0], [8.0, 80.0]]


def exact(tensor):
    tensor = tensor.detach()
    return (tensor.to_dense() if tensor.is_sparse else tensor).to("cpu", torch.float64, copy=True)


def assert_close(actual, expected, dtype=torch.float32):
    """Equal but for one rounding to `dtype`, and for the error of sums taken in fp32."""
    expected = exact(torch.as_tensor(expected, dtype=torch.float64))
    summing = min(TOLERANCE[dtype], TOLERANCE[torch.float32])
    scale = max(expected.abs().max().item(), 1) if expected.numel() else 1
    torch.testing.assert_close(exact(actual), expected, rtol=TOLERANCE[dtype], atol=summing * scale)


def lookup(specs, weights, batch, output_gradient):
    """The output, each table's gradient and id counts, and the gradient of the per-sample weights."""
    weights = [exact(weight).requires_grad_() for weight in weights]
    ids, offsets, size = batch.values.tolist(), batch.offsets.tolist(), batch.batch_size
    scales = (
        torch.ones(len(ids)).double() if batch.weights is None else exact(batch.weights)
    ).requires_grad_()
    counts = [torch.zeros(spec.num_embeddings) for spec in specs]
    features = [
        pair for spec, *pair in zip(specs, specs, weights, counts, strict=True) for _ in spec.features
    ]
    columns = []
    for feature, (spec, weight, count) in enumerate(features):
        pooled = weight.new_zeros((size, spec.embedding_dim)) + 0 * (weight.sum() + scales.sum())
        for example in range(size):
            bag = range(*offsets[feature * size + example : feature * size + example + 2])
            used = [at for at in bag if 0 <= ids[at] < spec.num_embeddings and ids[at] != spec.padding_idx]
            for at in used:
                count[ids[at]] += 1
            if used:
                rows = weight[[ids[at] for at in used]] * scales[used, None]
                if spec.mode == "max":
                    pooled[example] = rows.gather(0, rows.argmax(0, keepdim=True))[0]
                else:
                    pooled[example] = rows.sum(0) if spec.mode == "sum" else rows.mean(0)
        columns.append(pooled)
    output = torch.cat(columns, 1)
    output.backward(exact(output_gradient))
    gradients = [
        weight.grad / count.clamp(min=1)[:, None] if spec.scale_grad_by_freq else weight.grad
        for spec, weight, count in zip(specs, weights, counts, strict=True)
    ]
    return output.detach(), gradients, counts, scales.grad


class Rule:
    """The unfused formula of an optimizer, on one table."""

    def __init__(self, name, weight, lr, weight_decay=0.0, eps=1e-3, betas=(0.9, 0.999)):
        self.name, self.weight, self.steps = name, exact(weight), 0
        self.lr, self.weight_decay, self.eps, self.betas = lr, weight_decay, eps, betas
        self.first, self.second = torch.zeros_like(self.weight), torch.zeros_like(self.weight)

    def step(self, gradient, touched):
        self.steps += 1
        g = (gradient + self.weight_decay * self.weight)[touched]
        if self.name == "SparseSGD":
            change = g
        elif self.name == "SparseAdam":
            beta1, beta2 = self.betas
            self.first[touched] = beta1 * self.first[touched] + (1 - beta1) * g
            self.second[touched] = beta2 * self.second[touched] + (1 - beta2) * g * g
            change = self.first[touched] / (self.second[touched].sqrt() + self.eps)
            change *= (1 - beta2**self.steps) ** 0.5 / (1 - beta1**self.steps)
        else:
            self.second[touched] += (g * g).mean(1, keepdim=True) if self.name == "RowWiseAdagrad" else g * g
            change = g / (self.second[touched].sqrt() + self.eps)
        self.weight[touched] -= self.lr * change


def draw_specs(draw: random.Random, dims=(1, 2, 3, 4, 8, 16, 24, 33, 64, 130, 300)):
    common_dim = draw.choice([None, draw.choice(dims)])
    specs = []
    for index in range(draw.randint(1, 3)):
        rows = draw.choice([1, 2, 7, 40])
        specs.append(
            TableSpec(
                f"table{index}",
                num_embeddings=rows,
                embedding_dim=common_dim or draw.choice(dims),
                features=[f"feature{index}_{feature}" for feature in range(draw.choice([1, 1, 2]))],
                mode=draw.choice(["sum", "sum", "mean", "max"]),
                padding_idx=draw.choice([None, None, draw.randrange(-rows, rows)]),
                scale_grad_by_freq=draw.random() < 0.4,
            )
        )
    return specs


def draw_batch(draw: random.Random, specs, *, weighted=False, bad_ids=False, size=None):
    size = draw.choice([0, 1, 2, 3, 3, 5, 9]) if size is None else size
    longest = draw.choice([1, 3, 3, 12])
    ids = {
        feature: [
            [
                draw.choice([-1, spec.num_embeddings, 2**31 - 1])
                if bad_ids and draw.random() < 0.2
                else int(spec.num_embeddings * draw.random() ** 2)
                for _ in range(draw.randint(0, longest))
            ]
            for _ in range(size)
        ]
        for spec in specs
        for feature in spec.features
    }
    batch = JaggedBatch.from_lists(ids)
    values, offsets = (
        tensor.to(draw.choice([torch.int32, torch.int64])) for tensor in (batch.values, batch.offsets)
    )
    if draw.random() < 0.3:
        values = values.repeat_interleave(2)[::2]
    # Few bits, so that products are exact and max pooling has the oracle's winners.
    weights = torch.randint(-8, 9, values.shape) / 4 if weighted else None
    batch = replace(batch, values=values, offsets=offsets, weights=weights)
    return batch.with_capacity(len(values) + 5) if draw.random() < 0.2 else batch
