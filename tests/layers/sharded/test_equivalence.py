"""N ranks give what one process gives on the joined batch."""

import os
import random
from dataclasses import replace
from unittest import mock

import pytest
import torch

from recsys import TableSpec
from recsys.layers.sharded.router import IdRouter
from recsys.ops.backends import backend_name
from tests.conftest import HAS_GPU, HAS_TRITON
from tests.layers.sharded.equivalence import OPTIMIZERS, SHARDINGS, Case, compare
from tests.reference import draw_specs

EVERY_MODE = [
    TableSpec("max", num_embeddings=7, embedding_dim=4, mode="max", features=["a", "b"], padding_idx=5),
    TableSpec("sum", num_embeddings=2, embedding_dim=1, scale_grad_by_freq=True),
    TableSpec(
        "mean", num_embeddings=20, embedding_dim=5, mode="mean", padding_idx=1, scale_grad_by_freq=True
    ),
]
# On two ranks, rank 1 has a row shard with no rows and nothing but column shards with no columns.
WITH_EMPTY_SHARDS = [
    TableSpec("row", num_embeddings=9, embedding_dim=4, mode="max", padding_idx=5),
    TableSpec("short", num_embeddings=1, embedding_dim=4, mode="mean"),
    TableSpec("column", num_embeddings=5, embedding_dim=1, scale_grad_by_freq=True),
    TableSpec("interleaved", num_embeddings=5, embedding_dim=8, padding_idx=3),
    TableSpec("table", num_embeddings=6, embedding_dim=4, mode="mean"),
    TableSpec("replicated", num_embeddings=3, embedding_dim=4, scale_grad_by_freq=True),
]
# One case, because each variant of a kernel takes a second to compile.
ON_KERNELS = Case(
    WITH_EMPTY_SHARDS,
    {"short": "row", **{sharding: sharding for sharding in SHARDINGS}},
    "RowWiseAdagrad",
    dtype=torch.float32,
    weighted=True,
    clip=True,
    sizes=(0, 3, 4),
    seed=3,
)


@pytest.mark.parametrize("sharding", SHARDINGS)
@pytest.mark.parametrize("size", [2, 3])  # the random plans cover one rank, where the shardings differ little
def test_every_sharding_mode_and_optimizer(worlds, size, sharding):
    for seed, optimizer in enumerate(OPTIMIZERS):
        worlds(size).run(compare, Case(EVERY_MODE, sharding, optimizer, seed=seed, weighted=seed % 2 == 1))


def draw_case(seed):
    draw = random.Random(seed)
    specs = draw_specs(draw, dims=(1, 2, 3, 8))
    specs += [
        replace(spec, name=f"other_{spec.name}", features=[f"other_{name}" for name in spec.features])
        for spec in draw_specs(draw, dims=(1, 4, 5))
    ]
    return Case(
        specs,
        {spec.name: draw.choice(SHARDINGS) for spec in specs if draw.random() < 0.9},
        draw.choice(OPTIMIZERS),
        seed=seed,
        weighted=draw.random() < 0.4,
        bad_ids=draw.random() < 0.3,
        clip=draw.random() < 0.5,
        frozen=tuple(spec.name for spec in specs if draw.random() < 0.2),
        calls=draw.choice([1, 1, 2]),
    )


@pytest.mark.parametrize("size", [1, 2, 3])
def test_random_mixed_plans(worlds, size):
    for seed in range(100 * size, 100 * size + 10):
        worlds(size).run(compare, draw_case(seed))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_narrow_tables(worlds, dtype):
    for sharding in SHARDINGS:
        worlds(2).run(compare, Case(EVERY_MODE, sharding, "RowWiseAdagrad", dtype=dtype, clip=True))


def compare_in_the_interpreter(case):
    with mock.patch.dict(os.environ, TRITON_INTERPRET="1"):
        assert backend_name("cpu") == "triton"
        compare(case)


@pytest.mark.skipif(HAS_GPU or not HAS_TRITON, reason="needs Triton's interpreter")
def test_kernels_in_the_interpreter(worlds):
    worlds(2).run(compare_in_the_interpreter, ON_KERNELS)


@pytest.mark.parametrize(("size", "backend"), [(1, "nccl"), (2, "gloo")])
def test_on_a_gpu(worlds, gpu, size, backend):
    worlds(size, backend).run(compare, replace(ON_KERNELS, device=gpu, steps=3))


def compare_with_the_sizes_of_a_graph(case):
    """Gloo cannot be captured, and one NCCL rank has no other ranks' room to get wrong."""
    route = IdRouter.route

    def send_again(router, input):
        return router._send(router._pack(route(router, input).bags, len(input.trained), is_captured=True))

    with mock.patch.object(IdRouter, "route", send_again):
        compare(case)


def test_the_messages_of_a_graph_between_two_ranks(worlds, gpu):
    for weighted in (True, False):
        case = replace(ON_KERNELS, device=gpu, steps=4, weighted=weighted)
        worlds(2, "gloo").run(compare_with_the_sizes_of_a_graph, case)


def test_many_ids_on_a_gpu(worlds, gpu):
    """Several programs to a feature, rows that are shared and rows that are summed, and mixed dims."""
    specs = [
        TableSpec(name, num_embeddings=3000, embedding_dim=dim, mode=mode, features=[name, f"{name}2"])
        for name, dim, mode in zip(SHARDINGS, (136, 24, 8, 16, 40), ["mean", "sum"] * 3, strict=False)
    ]
    case = Case(
        specs,
        dict(zip(SHARDINGS, SHARDINGS, strict=True)),
        "SparseSGD",
        dtype=torch.float32,
        sizes=(700, 1500),
    )
    worlds(2, "gloo").run(compare, replace(case, device=gpu, steps=4))
