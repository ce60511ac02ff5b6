"""What the tests of raw-id tables and of host tables share."""

import torch

from recsys import JaggedBatch, optim

OPTIMIZERS = [
    lambda tables: optim.SparseSGD(tables.parameters(), 0.1, seed=1),
    lambda tables: optim.RowWiseAdagrad(
        tables.parameters(), 0.1, weight_decay=0.1, initial_accumulator_value=0.5, seed=1
    ),
    lambda tables: optim.SparseAdagrad(tables.parameters(), 0.1, eps=1e-3, seed=1),
    lambda tables: optim.SparseAdam(tables.parameters(), 0.1, eps=1e-3, seed=1),
]
ROWS = [[1.0, 10.0], [2.0, 20.0], [4.0, 40.0], [8.0, 80.0]]


def bag(ids, device):
    return JaggedBatch.from_lists([[ids]]).to(device)


def step(tables, optimizer, batch, scale=1.0):
    output = tables(batch)
    (output.sum() * scale).backward()
    optimizer.step()
    return output.tolist()


def small_batch(draw, specs, device, *, weighted=False):
    """Of at most `most_ids(spec)` ids for a table."""
    lengths = torch.tensor([[draw.randrange(3) for _ in range(2)] for spec in specs for _ in spec.features])
    tables = [spec for spec in specs for _ in spec.features]
    ids = [
        min(draw.randrange(30), draw.randrange(30)) % spec.num_embeddings
        for spec, sizes in zip(tables, lengths, strict=True)
        for _ in range(sizes.sum())
    ]
    weights = torch.tensor([draw.uniform(-1, 1) for _ in ids]) if weighted else None
    return JaggedBatch.from_lengths(torch.tensor(ids, dtype=torch.int64), lengths, weights).to(device)


def most_ids(spec):
    return 4 * len(spec.features)


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, check_device=False)
