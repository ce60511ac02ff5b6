import copy
import ctypes
import pickle
import platform
import random
from dataclasses import replace
from unittest import mock

import pytest
import torch

from recsys import JaggedBatch, TableSpec, optim
from recsys.layers import EmbeddingBagCollection, QuantizedEmbeddingBagCollection
from recsys.ops.backends import backend_name
from recsys.ops.id_map import host_memory
from tests.layers.id_mapping import OPTIMIZERS, ROWS, assert_same, bag, most_ids, small_batch, step


def cached(device, rows=2, **options):
    tables = EmbeddingBagCollection(
        [TableSpec("t", num_embeddings=4, embedding_dim=2, cache_rows=rows)], device=device, **options
    )
    tables.load_state_dict({"t": torch.tensor(ROWS)})
    return tables, optim.SparseSGD(tables.parameters(), lr=1)


def test_saving_sees_every_update_and_loading_replaces_the_cached_rows(on):
    tables, optimizer = cached(on)
    step(tables, optimizer, bag([0], on))
    assert tables.state_dict()["t"].tolist() == [[0, 9], *ROWS[1:]]
    tables.load_state_dict({"t": torch.tensor(ROWS)})
    assert tables(bag([0], on)).tolist() == [[1, 10]]
    assert tables.table("t").is_cpu
    assert tables.counters("t") == {"cached": 1, "fetches": 1, "write_backs": 0}


def test_a_batch_that_needs_more_rows_than_the_cache_has_changes_nothing(on):
    tables, optimizer = cached(on)
    step(tables, optimizer, bag([3], on))
    tables.prefetch(bag([0, 1, 2, 3, 0], on))
    with pytest.raises(RuntimeError, match=r"table 't'.* need 4 rows, but its cache has room for 2"):  # noqa: PT012
        step(tables, optimizer, bag([0, 1, 2, 3, 0], on))
        tables.check_ids()
    assert tables.table("t").tolist() == [*ROWS[:3], [7, 79]]
    assert step(tables, optimizer, bag([1, 2, 1], on)) == [[8, 80]]


def test_rows_stay_cached_until_their_step_or_until_it_is_called_off():
    tables, optimizer = cached("cpu")
    output = tables(bag([0, 1], "cpu"))
    for go_on in (
        lambda: output.sum().backward(retain_graph=True),
        optimizer.step,
        output.sum().backward,
        tables.zero_grad,
    ):
        tables.prefetch(bag([2, 3], "cpu"))
        with pytest.raises(RuntimeError, match="need 3 rows"), torch.no_grad():
            tables(bag([2], "cpu"))
        go_on()
    tables(bag([2, 3], "cpu"))  # Its output is dropped, and with it the claim.
    assert step(tables, optimizer, bag([0, 1], "cpu")) == [[1, 28]]


def test_a_prefetch_spares_the_call_its_fetches_in_either_order(on):
    tables, optimizer = cached(on)
    batches = [bag([row], on) for row in range(3)]
    tables.prefetch(batches[0])
    tables.prefetch(batches[1])
    output = tables(batches[0])
    assert tables.counters("t")["fetches"] == 2
    output.sum().backward()
    optimizer.step()
    output = tables(batches[1])
    tables.prefetch(batches[2])
    assert tables.counters("t") == {"cached": 2, "fetches": 3, "write_backs": 1}
    assert tables.vectors("t", [0, 2, 4])[0].tolist() == [[0, 9], [4, 40], [0, 0]]


def test_bad_input_is_reported_as_without_a_cache(on):
    tables, optimizer = cached(on)
    falling = JaggedBatch(torch.tensor([0, 1]), torch.tensor([0, 3, 2]), num_features=1).to(on)
    for batch, error, text in (
        (bag([1, 4], on), IndexError, r"id 4 .* \[0, 4\)"),
        (falling, ValueError, "offset"),
    ):
        with pytest.raises(error, match=text):  # noqa: PT012
            step(tables, optimizer, batch)
            tables.check_ids()
    assert tables.table("t").tolist() == ROWS
    assert cached(on, out_of_range="ignore")[0](bag([-1, 2, 2**40], on)).tolist() == [[4, 40]]


def test_a_write_to_the_table_reaches_the_cache(device):
    tables, optimizer = cached(device)
    step(tables, optimizer, bag([0], device))
    with torch.no_grad():
        weight = tables.table("t").mul_(2)
    assert step(tables, optimizer, bag([0], device)) == [[0, 18]]
    with torch.no_grad():
        weight.fill_(5)
        assert tables(bag([0], device)).tolist() == [[5, 5]]


EDITS = {
    "method": lambda weight, view: weight.clamp_(max=9.5),
    "function": lambda weight, view: torch.clamp(weight, max=9.5, out=weight),
    "foreach": lambda weight, view: torch._foreach_mul_([weight], 2),
    "data": lambda weight, view: weight.data.clamp_(max=9.5),
    "new data": lambda weight, view: setattr(weight, "data", weight.data.clamp(max=9.5)),
    "unrelated data": lambda weight, view: setattr(weight, "data", torch.ones(4, 2)),
    "item": lambda weight, view: weight.__setitem__((0, 0), 7),
    "earlier view": lambda weight, view: view.mul_(2),
}


@pytest.mark.parametrize("edit", EDITS)
def test_the_parameter_is_read_and_changed_as_that_of_a_plain_table(device, edit):
    results = []
    for tables, optimizer in (cached("cpu", None), cached(device)):
        weight, seen = next(tables.parameters()), []
        view = weight.detach()[:2]
        for row in (0, 1, 0):
            seen.append(step(tables, optimizer, bag([row], tables._device)))
            with torch.no_grad():
                EDITS[edit](weight, view)
            seen += [step(tables, optimizer, bag([row], tables._device)), weight.tolist()]
        results.append(seen)
    assert results[0] == results[1]


def test_an_average_of_the_parameters_sees_every_step(device):
    tables, optimizer = cached(device)
    averaged = torch.optim.swa_utils.AveragedModel(tables)
    for _ in range(3):
        step(tables, optimizer, bag([0], device))
        averaged.update_parameters(tables)
    assert averaged(bag([0], device)).tolist() == [[-1, 8]]


def test_a_step_intercepts_no_operation_on_the_parameter(device):
    tables, optimizer = cached(device)
    step(tables, optimizer, batch := bag([0], device))
    with mock.patch.object(host_memory.HostRows, "__torch_function__", side_effect=AssertionError):
        tables.prefetch(batch)
        tables(batch).sum().backward()
        optim.clip_grad_norm_(tables.parameters(), 9.0)
        optimizer.step()
        optimizer.zero_grad()
    assert tables.table("t")[0].tolist() == [-1, 8]


def test_a_write_that_the_cache_cannot_follow_is_refused_and_loses_no_step(device):
    tables, optimizer = cached(device)
    earlier = tables.state_dict()["t"]
    step(tables, optimizer, bag([0], device))
    earlier.clamp_(max=50)
    with pytest.raises(RuntimeError, match=r"table 't'.* lacked the latest steps"):
        tables(bag([0], device))
    assert tables(bag([0, 3], device)).tolist() == [[8, 59]]
    with pytest.raises(ValueError, match="read-only"):
        tables.table("t").detach().numpy()[0] = 1


def test_a_replayed_step_sees_a_change_to_the_parameter(gpu):
    (tables, optimizer), batch = cached(gpu), bag([0], gpu)
    weight = next(tables.parameters())
    step(tables, optimizer, batch)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        tables(batch).sum().backward()
        optimizer.step()
    for _ in range(2):
        graph.replay()
        weight.data.mul_(2)
    assert weight[0].tolist() == [-6, 30]


def test_a_gpu_that_reaches_registered_memory_at_another_address_gets_memory_from_cuda(device, monkeypatch):
    def answer_no(value, attribute, handle):
        assert attribute == 91
        value._obj.value = 0

    driver = mock.Mock(cuInit=lambda flags: 0, cuDeviceGet=lambda *_: 0, cuDeviceGetAttribute=answer_no)
    asks = host_memory._reaches_registered_memory.__wrapped__
    assert device == "cpu" or asks(torch.device(device)) or "microsoft" in platform.release()
    monkeypatch.setattr(host_memory, "ctypes", mock.Mock(wraps=ctypes, CDLL=lambda name: driver))
    monkeypatch.setattr(host_memory, "is_on_kernels", lambda device: True)
    monkeypatch.setattr(host_memory, "_reaches_registered_memory", asks)
    monkeypatch.setattr(host_memory, "_Pinned", None)
    with mock.patch.object(torch, "zeros") as zeros:
        assert host_memory.host_zeros((4, 2), torch.float32, torch.device("cuda:0")) is zeros.return_value
    assert zeros.call_args.kwargs["pin_memory"]
    tables, optimizer = cached(device)
    for row in range(4):
        step(tables, optimizer, bag([row], device))
    assert tables.table("t").tolist() == [[first - 1, second - 1] for first, second in ROWS]


def test_copies_and_moves_keep_every_update(device):
    tables, optimizer = cached(device)
    moves = [
        copy.deepcopy,
        lambda layer: pickle.loads(pickle.dumps(layer)),
        lambda layer: layer.cpu(),
        lambda layer: layer.to(device, torch.float64),
    ]
    for count, move in enumerate(moves, 1):
        step(tables, optimizer, bag([1], tables._device))
        moved = move(tables)
        assert moved(bag([1], moved._device)).tolist() == [[2 - count, 20 - count]]
    with torch.device("meta"):
        empty = EmbeddingBagCollection(tables.specs)
    empty.to_empty(device=device).load_state_dict(tables.state_dict())
    quantized = QuantizedEmbeddingBagCollection.from_float(tables)
    for other in (empty, quantized):
        assert other(bag([1], device))[0].tolist() == pytest.approx([-2, 16], abs=1e-4)


def test_a_copy_has_every_update_if_the_optimizer_comes_before_its_layer(device):
    for make_copy in (copy.deepcopy, lambda pair: pickle.loads(pickle.dumps(pair))):
        tables, optimizer = cached(device)
        step(tables, optimizer, bag([0], device))
        optimizer, tables = make_copy((optimizer, tables))
        step(tables, optimizer, bag([0], device))
        assert tables.table("t").tolist() == [[-1, 8], *ROWS[1:]]


def test_what_cannot_work_is_refused_by_name(monkeypatch):
    spec = TableSpec("t", num_embeddings=1000, embedding_dim=2, cache_rows=2)
    with pytest.raises(ValueError, match=r"table 't'.*sparse=True"):
        EmbeddingBagCollection([spec], sparse=True)
    with pytest.raises(ValueError, match=r"cached tables \['t'\] do not fit on the host"):
        EmbeddingBagCollection([replace(spec, num_embeddings=10**13)])
    with pytest.raises(ValueError, match="cache_rows must be at least 1"):
        replace(spec, cache_rows=0)
    tables = EmbeddingBagCollection([spec])
    with pytest.raises(RuntimeError, match=r"\['t'\].*recsys.optim"):
        tables(bag([0], "cpu")).sum().backward()
    monkeypatch.setattr("recsys.optim.fused.device_memory", lambda device: 20_000)
    with pytest.raises(ValueError, match=r"SparseAdam do not fit on the host: they need 24\.0 kB"):
        optim.SparseAdam(tables.parameters())


def pair_of(specs, rows, device, dtype, make_optimizer):
    for variant in (
        specs,
        [replace(spec, cache_rows=count) for spec, count in zip(specs, rows, strict=True)],
    ):
        torch.manual_seed(0)
        tables = EmbeddingBagCollection(variant, device=device, dtype=dtype)
        yield tables, make_optimizer(tables)


def train(tables, optimizer, batches, clip, ahead):
    seen = []
    for batch in batches:
        weights = None if batch.weights is None else batch.weights.clone().requires_grad_()
        output = tables(replace(batch, weights=weights))
        if ahead is not None:
            tables.prefetch(ahead)
        output.float().sin().sum().backward()
        seen += [output.detach(), None if weights is None else weights.grad]
    seen.append(optim.clip_grad_norm_(tables.parameters(), 0.5) if clip else None)
    optimizer.step()
    return seen


@pytest.mark.parametrize("seed", range(8))
def test_any_sequence_of_calls_gives_the_bits_of_a_plain_table(on, seed, monkeypatch):
    interpreted = on == "cpu" and backend_name(on) == "triton"
    if backend_name(on) == "triton" and seed not in ((3,) if interpreted else (1, 2, 3)):
        pytest.skip("slow to interpret, or to compile")
    if backend_name(on) == "triton" and seed % 3 == 0:
        monkeypatch.setattr("recsys.ops.id_map.triton.TRANSLATED_PAGES", 0)
    draw = random.Random(seed)
    specs = [
        TableSpec(
            name,
            num_embeddings=30,
            embedding_dim=draw.choice((3, 8, 16)),
            features=[f"{name}{at}" for at in range(1 + (name == "a"))],
            mode=draw.choice(("sum", "mean", "max")),
            padding_idx=draw.choice((None, 1)),
            scale_grad_by_freq=draw.random() < 0.5,
            raw_ids=name == "c" and seed % 2 == 1,
        )
        for name in "abc"
    ]
    dtype = (torch.float32, torch.float16, torch.float32, torch.bfloat16, torch.float64)[seed % 5]
    specs[2] = replace(specs[2], num_embeddings=12) if specs[2].raw_ids else specs[2]
    sizes = [2 * most_ids(specs[0]), None, 2 * most_ids(specs[2])]
    both = list(pair_of(specs, sizes, on, dtype, OPTIMIZERS[seed % 4]))
    universe = [replace(spec, num_embeddings=30) for spec in specs]
    saved, actions = None, ["step", "save", "step", "evaluate", "prefetch", "load", "step"]
    for action in actions if interpreted else draw.choices([*actions, "step"], k=30):
        batches = [small_batch(draw, universe, on, weighted=draw.random() < 0.5) for _ in range(3)]
        count, clip, ahead = draw.randint(1, 2), draw.random() < 0.5, draw.choice((None, batches[2]))
        results = []
        for at, (tables, optimizer) in enumerate(both):
            tables.train(action == "step")
            if action == "step":
                results.append(train(tables, optimizer, batches[:count], clip, ahead))
            elif action == "evaluate":
                with torch.no_grad():
                    results.append([tables(batches[0]), tables.vectors("c", torch.arange(-1, 31))])
            elif action == "save":
                results.append(saved := copy.deepcopy([tables.state_dict(), optimizer.state_dict()["state"]]))
                saved = saved[0], optimizer.state_dict() | {"state": saved[1]}
            elif action == "load" and saved:
                tables.load_state_dict(saved[0])
                optimizer.load_state_dict(saved[1])
            elif at:
                tables.prefetch(batches[0])
        assert_same(results[1:], results[:1])
    assert_same(*([tables.state_dict(), optimizer.state_dict()["state"]] for tables, optimizer in both))
    assert interpreted or both[1][0].counters("a")["write_backs"] > 0


def test_a_batch_that_changes_after_its_prefetch_gets_its_own_rows(device):
    tables, _ = cached(device)
    for change in (0, 1):
        tables.prefetch(batch := bag([2], device))
        tables.check_ids()
        if change:
            batch.values.add_(change)
        assert tables(batch).tolist() == [ROWS[2 + change]]


def test_hot_rows_are_summed_in_the_order_of_a_plain_table(device, monkeypatch):
    """On a GPU, a long run of one id is cut into pieces that depend on the ids before it."""
    rows, count = (3000, 2000) if device == "cpu" else (3_000_000, 300_000)
    specs = [TableSpec(name, num_embeddings=rows, embedding_dim=128) for name in "ab"]
    both = list(pair_of(specs, [count // 2] * 2, device, torch.float32, OPTIMIZERS[1]))
    lengths = torch.full((2, count // 10), 10)
    ids = [(rows ** torch.rand(2 * count) ** 1.5).long() * 7919 % rows for _ in range(16)]
    batches = [JaggedBatch.from_lengths(values, lengths).to(device) for values in ids]
    for at, batch in enumerate(batches[:-1]):
        ahead = batches[at + 1] if at % 4 else None
        assert_same(*(train(*pair, [batch], True, ahead) for pair in both))
    assert_same(*([tables.state_dict(), optimizer.state_dict()["state"]] for tables, optimizer in both))
    assert both[1][0].counters("b")["write_backs"] > 0


@pytest.mark.parametrize("raw_ids", [False, True])
def test_replays_give_the_bits_of_a_plain_table_whatever_is_prefetched(gpu, raw_ids, monkeypatch):
    """The host runs ahead, so each prefetch chooses its slots while the last one is moving rows."""
    monkeypatch.setattr("recsys.ops.id_map.triton.TRANSLATED_PAGES", 0)
    rows, count = 400_000, 40_000
    spec = TableSpec("t", num_embeddings=rows, embedding_dim=128, raw_ids=raw_ids)
    plain, (tables, optimizer) = pair_of([spec], [2 * count], gpu, torch.float32, OPTIMIZERS[1])
    lengths = torch.full((1, count // 10), 10)
    batches = [JaggedBatch.from_lengths(torch.randint(rows, (count,)), lengths).to(gpu) for _ in range(30)]
    for batch in batches:
        train(*plain, [batch], False, None)
    buffer, stream = batches[0].with_capacity(count), torch.cuda.Stream()
    train(tables, optimizer, [buffer], False, None)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        train(tables, optimizer, [buffer], False, None)
    for at, batch in enumerate(batches[1:], 1):
        with stream:
            for ahead in ([batch], [batch], [batches[at - 5]], [], [batches[at - 9], batch])[at % 5]:
                tables.prefetch(ahead)
        torch.cuda.current_stream().wait_stream(stream)
        buffer.copy_(batch)
        if at % 7:
            graph.replay()
        else:
            train(tables, optimizer, [buffer], False, None)
    assert_same(
        *([layer.state_dict(), of.state_dict()["state"]] for layer, of in (plain, (tables, optimizer)))
    )
    assert tables.counters("t")["write_backs"] > 0
