"""Prefetching, the room in messages, 16-bit messages and CUDA graphs. `check` functions run on every rank."""

import copy
from itertools import pairwise
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from recsys import JaggedBatch, TableSpec
from recsys.distributed.ranks import Ranks
from recsys.kernels.common.arguments import Bags
from recsys.kernels.sharding.messages import REQUESTS
from recsys.layers import ShardedEmbeddingBag, ShardedEmbeddingBagCollection
from recsys.layers.sharded.prefetch_graphs import GraphedRouting
from recsys.optim import RowWiseAdagrad
from tests.layers.sharded.equivalence import SHARDINGS
from tests.reference import assert_close

SPECS = [TableSpec(name, num_embeddings=300, embedding_dim=8) for name in SHARDINGS]


def make_tables(device="cpu", **options):
    torch.manual_seed(0)
    plan = {spec.name: spec.name for spec in SPECS}
    tables = ShardedEmbeddingBagCollection(
        SPECS, plan=plan, process_group=dist.group.WORLD, device=device, **options
    )
    torch.manual_seed(dist.get_rank())
    return tables


def draw(longest, size=16, device="cpu"):
    lengths = torch.randint(longest + 1, (len(SPECS), size))
    return JaggedBatch.from_lengths(torch.randint(300, (int(lengths.sum()),)), lengths).to(device)


def stepper(tables):
    optimizer = RowWiseAdagrad(tables.parameters(), lr=0.1)

    def step(batch):
        output = tables(batch)
        output.square().sum().backward()
        optimizer.step()
        return output.detach()

    return step


def counting_exchanges():
    return mock.patch.object(Ranks, "all_to_all", autospec=True, side_effect=Ranks.all_to_all)


def check_prefetching_changes_nothing(device="cpu"):
    tables = make_tables(device)
    twin = copy.deepcopy(tables)
    step, twin_step = stepper(tables), stepper(twin)
    # Bags that outgrow the room and then leave most of it empty, and another batch size.
    batches = [
        draw(*shape, device) for shape in [(2, 16), (2, 16), (30, 16), (1, 16), (1, 16), (2, 5), (2, 5)]
    ]
    for batch, upcoming in zip(batches, [*batches[1:], batches[0]], strict=True):
        tables.prefetch(upcoming)
        assert torch.equal(step(batch), twin_step(batch))
    torch.testing.assert_close(tables.state_dict(), twin.state_dict(), rtol=0, atol=0)


def check_a_prefetched_batch_is_sent_once_unless_it_changes():
    bag, ids = ShardedEmbeddingBag(10, 4, sharding="table"), torch.tensor([[1, 2]])
    expected = [bag(ids), bag(ids + 1)]
    for changed in (0, 1):
        bag.prefetch(ids)
        if changed:
            ids += 1
        with counting_exchanges() as exchange:
            assert torch.equal(bag(ids), expected[changed])
        assert exchange.call_count == 1 + changed


def check_a_batch_that_changes_under_inference_mode_gets_its_new_rows():
    bag = ShardedEmbeddingBag.from_pretrained(torch.arange(4.0)[:, None])
    with torch.inference_mode():
        bag(ids := torch.tensor([[1]]))
        bag.prefetch(ids)
        assert bag(ids.add_(2)).item() == 3


def check_a_bad_prefetched_batch_is_raised_in_its_call(device="cpu"):
    tables, good, bad = make_tables(device), draw(2, device=device), draw(2, device=device)
    expected, last = tables(good), dist.get_world_size() - 1
    bad.values[0] += 300 * (dist.get_rank() == last)
    tables.prefetch(bad)
    assert torch.equal(tables(good), expected)
    with pytest.raises(IndexError, match=f"^rank {last}: table 'row': id"):
        tables(bad)
    assert torch.equal(tables(good), expected)


def check_room_is_given_back_after_a_large_batch():
    tables, small, sizes = make_tables(), draw(2), []
    for batch in (small, draw(200), small, small):
        with counting_exchanges() as exchange:
            tables(batch)
        sizes.append(
            [len(call.args[1]) for call in exchange.call_args_list if call.args[1].dtype == torch.int32]
        )
    assert sizes[3] == sizes[0][1:] < sizes[2]


def check_an_id_past_32_bits_is_not_cut_to_a_row():
    for sharding in SHARDINGS:
        bag = ShardedEmbeddingBag(10, 4, sharding=sharding, out_of_range="ignore")
        assert not bag(torch.tensor([[2**32 + 1, 1 - 2**32]])).any()


def check_the_output_may_be_changed_in_place():
    for sharding in SHARDINGS:
        bag = ShardedEmbeddingBag.from_pretrained(torch.ones(2, 2), freeze=False, sharding=sharding)
        bag(torch.tensor([[0]])).mul_(3).sum().backward()
        assert dist.get_rank() or bag.weight.grad[0, 0] == 3


def check_sixteen_bit_messages(device="cpu"):
    exact, rounded = make_tables(device), make_tables(device, message_dtype=torch.bfloat16)
    batch = draw(3, device=device)
    with counting_exchanges() as exchange:
        output = stepper(rounded)(batch)
    assert {call.args[1].dtype for call in exchange.call_args_list} == {torch.int32, torch.bfloat16}
    assert output.dtype == torch.float32
    torch.testing.assert_close(output, stepper(exact)(batch), rtol=0.01, atol=1e-3)
    torch.testing.assert_close(rounded.state_dict(), exact.state_dict(), rtol=0, atol=0.01)
    with pytest.raises(TypeError, match="message_dtype must be one of"):
        make_tables(message_dtype=torch.int8)


def check_a_row_that_many_bags_share(device="cpu"):
    for sharding in ("row", "interleaved"):
        bag = ShardedEmbeddingBag.from_pretrained(
            torch.ones(4, 2), freeze=False, sharding=sharding, process_group=dist.group.WORLD, device=device
        )
        ids = torch.tensor([[0]] * 100 + [[3]] * 2, device=device)
        with counting_exchanges() as exchange:
            bag(ids).backward(torch.arange(102.0, device=device)[:, None].expand(-1, 2))
        assert dist.get_world_size() == 1 or len(exchange.call_args.args[1]) == 2 * (4 + 1)
        expected = torch.tensor([4950.0, 0, 0, 201])[:, None].expand(-1, 2)
        assert_close(bag.weight.grad, expected[bag.shard().region])


@pytest.mark.parametrize(
    "check", [value for name, value in dict(globals()).items() if name.startswith("check_")]
)
def test_on_two_ranks(worlds, check):
    worlds(2).run(check)


@pytest.mark.parametrize(("size", "backend"), [(1, "nccl"), (2, "gloo")])
def test_on_a_gpu(worlds, gpu, size, backend):
    for check in (
        check_prefetching_changes_nothing,
        check_a_bad_prefetched_batch_is_raised_in_its_call,
        check_sixteen_bit_messages,
        check_a_row_that_many_bags_share,
    ):
        worlds(size, backend).run(check, gpu)


class Mirror(Ranks):
    """Rank 0 of two, which also plays the other. Unlike one NCCL rank, it takes the way of row shards."""

    def __init__(self):
        self.rank, self.size = 0, 2

    def all_to_all(self, message, sent, received, into=None):
        assert sent == received
        return message.clone() if into is None else into.copy_(message)

    def gather_numbers(self, numbers, device):
        return [numbers] * 2


def mirrored_tables(device, specs=SPECS):
    with mock.patch.object(Ranks, "of", return_value=Mirror()):
        return ShardedEmbeddingBagCollection(specs, plan="interleaved", device=device)


@pytest.mark.parametrize(
    ("bag", "requests"),
    [
        (lambda at: [1, 3, 5, 7, 9, 11], 6),  # rows
        (lambda at: list(range(6 * at, 6 * at + 6)), 2 * 16),  # sums
        (lambda at: [2 * at, 2 * at + 100], 16),
    ],
)
def test_row_shards_send_rows_or_sums_whichever_are_fewer(on, bag, requests):
    router = mirrored_tables(on, SPECS[:2])._tables.router
    batch = JaggedBatch.from_lists([[[0]] * 16, [bag(at) for at in range(16)]]).to(on)
    for ids in (batch, batch.with_capacity(500)):
        routed = router._pack(Bags(ids.values, ids.offsets, None, 16, ids.padded), 0)
        assert routed.sent.headers[:, REQUESTS].sum() == 1 + requests


def prefetch_by_graphs(mirrored):
    """Two calls to a step, outputs that are held for long, ids that outgrow the room, and a bad one."""
    tables = mirrored_tables("cuda") if mirrored else make_tables("cuda")
    layers, held = (tables, copy.deepcopy(tables)), []
    optimizers = [RowWiseAdagrad(layer.parameters(), lr=0.1) for layer in layers]
    batches = [draw(2 if at < 45 else 9, 64, "cuda").with_capacity(2000) for at in range(70)]
    batches[-3].values[0] = 300 * (dist.get_rank() == 0 and not mirrored)
    with mock.patch.object(
        GraphedRouting, "replay", autospec=True, side_effect=GraphedRouting.replay
    ) as replay:
        for at, (batch, upcoming) in enumerate(pairwise(batches)):
            tables.prefetch(upcoming)
            if batch is batches[-3] and not mirrored:
                with pytest.raises(IndexError, match=r"^rank 0: "):
                    tables(batch)
                break
            outputs = [layer(batch) for layer in layers]
            assert torch.equal(*outputs)
            held = [*held, *outputs] if 30 < at < 38 else []
            for output, optimizer in zip(outputs, optimizers, strict=True):
                output.square().sum().backward()
                if at % 4 == 3:
                    optimizer.step()
    assert replay.call_count > 20
    torch.testing.assert_close(*(layer.state_dict() for layer in layers), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("size", "backend", "mirrored"), [(1, "nccl", False), (1, "nccl", True), (2, "gloo", False)]
)
def test_steady_batches_are_prefetched_by_graphs(worlds, gpu, size, backend, mirrored):
    worlds(size, backend).run(prefetch_by_graphs, mirrored)


def replay_graphs(mirrored):
    tables = mirrored_tables("cuda") if mirrored else make_tables("cuda")
    twin = copy.deepcopy(tables)
    step, twin_step = stepper(tables), stepper(twin)
    buffer, graph, captures = draw(2, 64, "cuda").with_capacity(10_000), None, 0
    with pytest.raises(RuntimeError, match="first call it eagerly"), torch.cuda.graph(torch.cuda.CUDAGraph()):
        tables(buffer)
    for longest in [2] * 4 + [20] * 4:
        batch = draw(longest, 64, "cuda")
        buffer.copy_(batch)
        if graph is not None:
            graph.replay()
        if graph is None or tables.replay_was_refused():
            assert torch.equal(step(buffer), twin_step(batch))
            graph, captures = torch.cuda.CUDAGraph(), captures + 1
            with torch.cuda.graph(graph):
                output = step(buffer)
        else:
            assert torch.equal(output, twin_step(batch))
    assert 2 <= captures <= 4
    buffer.values[0] = -1
    graph.replay()
    with pytest.raises(RuntimeError, match="run that batch eagerly"):
        tables.check_ids()
    torch.testing.assert_close(tables.state_dict(), twin.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("mirrored", [False, True])
def test_a_graph_that_overflows_loses_nothing(worlds, gpu, mirrored):
    worlds(1, "nccl").run(replay_graphs, mirrored)
