"""Train a sharded collection, and a plain one on the joined batch, and compare them. Runs on every rank."""

import random
from dataclasses import dataclass, replace

import torch
import torch.distributed as dist

from recsys import JaggedBatch, optim
from recsys.layers import EmbeddingBagCollection, ShardedEmbeddingBagCollection
from tests.reference import assert_close, draw_batch, exact

SHARDINGS = ("row", "column", "table", "replicated", "interleaved")
FUSED = ("SparseSGD", "SparseAdagrad", "RowWiseAdagrad", "SparseAdam")
OPTIMIZERS = (*FUSED, "dense", "sparse")


@dataclass
class Case:
    specs: list
    plan: object
    optimizer: str
    seed: int = 0
    dtype: torch.dtype = torch.float64
    device: str = "cpu"
    reference_device: str = "cpu"
    weighted: bool = False
    bad_ids: bool = False
    clip: bool = False
    frozen: tuple = ()
    calls: int = 1  # in a step
    steps: int = 2
    sizes: tuple = (0, 1, 2, 5)


def join(batches):
    """The ranks' examples in one batch, and for each rank where its ids went."""
    ids, weights, lengths, owners = [], [], [], []
    for feature in range(batches[0].num_features):
        for rank, batch in enumerate(batches):
            offsets = batch.offsets[feature * batch.batch_size : (feature + 1) * batch.batch_size + 1].long()
            span = slice(offsets[0], offsets[-1])
            ids.append(batch.values[span].long())
            weights.append(torch.ones(len(ids[-1])) if batch.weights is None else batch.weights[span])
            lengths.append(offsets.diff())
            owners.append(torch.full_like(ids[-1], rank))
    weighted = any(batch.weights is not None for batch in batches)
    joined = JaggedBatch.from_lengths(
        torch.cat(ids),
        torch.cat(lengths).view(batches[0].num_features, sum(batch.batch_size for batch in batches)),
        torch.cat(weights) if weighted else None,
    )
    return joined, torch.cat(owners)


def _few_values(block, spec):
    """So that maxima tie."""
    block.random_(-2, 3)


def _optimizer(case, layer):
    if case.optimizer not in FUSED:
        return torch.optim.SGD(layer.parameters(), lr=0.25)
    options = {} if case.optimizer == "SparseSGD" else {"eps": 1e-2}
    return getattr(optim, case.optimizer)(layer.parameters(), lr=0.25, weight_decay=0.125, **options)


def _backward(layer, batch, gradient):
    batch = batch.to(gradient.device)
    if batch.weights is not None:
        batch = replace(batch, weights=batch.weights.clone().requires_grad_())
    before = [batch.values.clone(), batch.offsets.clone(), gradient.clone()]
    output = layer(batch)
    if output.requires_grad:
        output.backward(gradient)
    assert all(map(torch.equal, before, [batch.values, batch.offsets, gradient]))
    return output, None if batch.weights is None else batch.weights.grad


def _call(case, draw, sharded, plain):
    rank, size = dist.get_rank(), dist.get_world_size()
    batches = [
        draw_batch(
            draw,
            case.specs,
            weighted=case.weighted and draw.random() < 0.8,
            bad_ids=case.bad_ids,
            size=draw.choice(case.sizes),
        )
        for _ in range(size)
    ]
    gradients = [
        (torch.randint(-8, 9, (batch.batch_size, plain.output_dim)) / 4).to(case.dtype) for batch in batches
    ]
    joined, owners = join(batches)
    # Each rank's loss is scaled by the world size, which the layer's averaging undoes.
    output, per_sample = _backward(sharded, batches[rank], gradients[rank].to(case.device) * size)
    expected, expected_per_sample = _backward(plain, joined, torch.cat(gradients).to(case.reference_device))
    assert output.dtype == case.dtype
    assert_close(output, exact(expected).split([batch.batch_size for batch in batches])[rank], case.dtype)
    if batches[rank].weights is not None:
        local = exact(expected_per_sample)[owners == rank] * size
        assert_close(per_sample[: len(local)], local)
        assert not per_sample[len(local) :].any()


def compare(case):
    try:
        _compare(case)
    except Exception as error:
        error.add_note(str(case))
        raise


def _compare(case):
    draw = random.Random(case.seed)
    options = {
        "dtype": case.dtype,
        "sparse": case.optimizer == "sparse",
        "out_of_range": "ignore" if case.bad_ids else "error",
        "init": _few_values,
    }
    # Only rank 0's seed may matter.
    torch.manual_seed(case.seed + dist.get_rank())
    sharded = ShardedEmbeddingBagCollection(
        case.specs, process_group=dist.group.WORLD, plan=case.plan, device=case.device, **options
    )
    optimizers = [_optimizer(case, sharded)]
    torch.manual_seed(case.seed)
    plain = EmbeddingBagCollection(case.specs, device=case.device, **options).to(case.reference_device)
    optimizers.append(_optimizer(case, plain))
    for name in case.frozen:
        sharded.table(name).requires_grad_(False)
        plain.table(name).requires_grad_(False)

    for _ in range(case.steps):
        for _ in range(case.calls):
            _call(case, draw, sharded, plain)
        if case.clip:
            norms = [optim.clip_grad_norm_(layer.parameters(), 2.0) for layer in (sharded, plain)]
            assert_close(norms[0], exact(norms[1]), case.dtype)
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
        for spec in case.specs:
            assert_close(sharded.full_weight(spec.name), exact(plain.table(spec.name)), case.dtype)

    for spec in case.specs:
        shard = sharded.shard(spec.name)
        assert sharded.table(spec.name).shape == (shard.rows, shard.dim)
        state, expected = (
            optimizers[0].state[sharded.table(spec.name)],
            optimizers[1].state[plain.table(spec.name)],
        )
        for name, value in expected.items() if shard.rows else ():
            assert_close(state[name], exact(value)[shard.region[: value.dim()]], case.dtype)
