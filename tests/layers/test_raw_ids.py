import copy
import math
import random
from collections import Counter
from dataclasses import replace

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from recsys import JaggedBatch, TableSpec, optim
from recsys.layers import EmbeddingBagCollection, QuantizedEmbeddingBagCollection
from recsys.ops.backends import backend_name
from tests.layers.id_mapping import OPTIMIZERS, ROWS, assert_same, bag, small_batch, step


def raw(device, room, dim=1, rule=optim.SparseSGD, init=lambda block, spec: block.zero_(), **options):
    spec = TableSpec("t", num_embeddings=room, embedding_dim=dim, raw_ids=True, **options)
    tables = EmbeddingBagCollection([spec], device=device, init=init)
    return tables, rule(tables.parameters(), lr=1)


def values(tables, ids):
    """None for an id with no row."""
    vectors, found = tables.vectors("t", ids)
    return [value if has_row else None for value, has_row in zip(vectors[:, 0].tolist(), found, strict=True)]


def test_no_id_is_kept_back_as_a_marker(on):
    ids = [-1, -2, 0, -(2**63), 2**63 - 1]
    tables, optimizer = raw(on, 5)
    step(tables, optimizer, bag([id for count, id in enumerate(ids, 1) for _ in range(count)], on))
    assert values(tables, [*ids, 1]) == [-1, -2, -3, -4, -5, None]
    assert tables.known_ids("t").tolist() == ids


def test_an_evicted_row_passes_on_no_state(on):
    tables, optimizer = raw(on, 1, rule=optim.RowWiseAdagrad)
    step(tables, optimizer, bag([7], on), 3)
    step(tables, optimizer, bag([8], on), 4)
    assert values(tables, [7, 8]) == [None, -1]
    assert tables.counters("t") == {"occupancy": 1, "admissions": 2, "evictions": 1}


def test_an_id_trains_the_cold_row_until_it_is_admitted_and_counts_anew_after_eviction(on):
    tables, optimizer = raw(on, 1, admit_after=2)
    read = [step(tables, optimizer, bag(ids, on))[0][0] for ids in ([7], [7], [7], [8, 8], [7])]
    assert read == [0, 0, -1, 0, -1]
    assert values(tables, [7, 8]) == [None, -2]
    assert tables.eval()(bag([9], on)).item() == -2


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_call_that_is_repeated_in_backward_counts_once(reentrant):
    tables, optimizer = raw("cpu", 2, admit_after=2)
    scale = torch.ones(1, requires_grad=True)
    for expected in ([None, -2], [-1, -4]):
        output = checkpoint(lambda by: tables(bag([7, 8, 8], "cpu")) * by, scale, use_reentrant=reentrant)
        output.sum().backward()
        optimizer.step()
        assert values(tables, [7, 8]) == expected


def test_a_cached_table_from_the_meta_device_is_assigned_its_ids():
    tables, optimizer = raw("cpu", 4, cache_rows=2)
    step(tables, optimizer, bag([7, 8, 8], "cpu"))
    loaded = EmbeddingBagCollection(tables.specs, device="meta")
    loaded.load_state_dict(tables.state_dict(), assign=True)
    assert values(loaded, [7, 8, 9]) == [-1, -2, None]
    assert loaded(bag([7, 8], "cpu")).item() == -3


def test_eval_mode_changes_nothing(on):
    tables, optimizer = raw(on, 2, admit_after=2)
    step(tables, optimizer, bag([1, 1, 2, 2], on))
    before = copy.deepcopy(tables.state_dict())
    for _ in range(5):
        tables.eval()(bag([26, 1], on))
        tables.train().prefetch(bag([26], on))
    assert_same(tables.state_dict(), before)
    assert values(tables, [1, 2, 26]) == [-2, -2, None]


@pytest.mark.parametrize("how", ["no_grad", "inference_mode", "frozen", "checkpoint under no_grad"])
def test_a_call_that_trains_nothing_changes_nothing(device, how):
    tables, optimizer = raw(device, 2)
    step(tables, optimizer, bag([1, 2, 2], device))
    before, scale = copy.deepcopy(tables.state_dict()), torch.ones(1, device=device, requires_grad=True)

    def call(by):
        return tables(bag([7, 8, 2], device)) * by

    tables.requires_grad_(how != "frozen")
    with {"inference_mode": torch.inference_mode, "frozen": torch.enable_grad}.get(how, torch.no_grad)():
        output = checkpoint(call, scale, use_reentrant=True) if "checkpoint" in how else call(1)
    assert output.item() == -2
    assert_same(tables.state_dict(), before)


def test_reentrant_checkpointing_keeps_its_rows_until_backward():
    tables, optimizer = raw("cpu", 2)
    scale = torch.ones(1, requires_grad=True)
    outputs = [
        checkpoint(lambda by, id=id: tables(bag([id], "cpu")) * by, scale, use_reentrant=True)
        for id in (7, 8)
    ]
    with pytest.raises(RuntimeError, match="need 3 rows"):
        tables(bag([9], "cpu"))
    sum(outputs).backward()
    optimizer.step()
    step(tables, optimizer, bag([9, 8], "cpu"))
    assert values(tables, [7, 8, 9]) == [None, -2, -1]


def beside(device, **options):
    """A full raw-id table `t`, in which the ids 1 and 2 are trained, beside another table."""
    specs = [
        TableSpec("t", num_embeddings=2, embedding_dim=1, raw_ids=True, admit_after=2),
        TableSpec("other", num_embeddings=3, embedding_dim=1, **options),
    ]
    tables = EmbeddingBagCollection(specs, device=device, init=lambda block, spec: block.zero_())
    optimizer = optim.SparseSGD(tables.parameters(), lr=1)
    step(tables, optimizer, JaggedBatch.from_lists([[[1, 1, 2, 2, 2]], [[0]]]).to(device))
    return tables, optimizer


def state_of_t(tables):
    return {key: part.clone() for key, part in tables.state_dict().items() if key.split("_")[-1] == "t"}


def test_a_frozen_table_stays_as_it_is_beside_one_that_trains(on):
    tables, optimizer = beside(on, raw_ids=True)
    before = state_of_t(tables)
    tables.table("t").requires_grad_(False)
    batch = JaggedBatch.from_lists([[[7, 7, 8, 8, 2]], [[5]]]).to(on)
    assert [step(tables, optimizer, batch) for _ in range(2)] == [[[-3, 0]], [[-3, -1]]]
    assert_same(state_of_t(tables), before)


@pytest.mark.parametrize(
    ("others", "offsets", "message"),
    [
        ([0, 3], [0, 2, 4, 5, 6], "id 3 is outside"),
        ([-1, 0], [0, 2, 4, 5, 6], "id -1 is outside"),
        ([0, 0], [0, 5, 4, 5, 6], "offsets fall"),
        ([0, 0], [0, 2, 4, 5, 5], "the last offset"),
    ],
)
def test_a_call_with_bad_input_evicts_no_id(on, others, offsets, message, monkeypatch):
    if backend_name(on) == "triton":  # As on a GPU, where the host checks no offset.
        monkeypatch.setattr("recsys.layers.local_tables.checked_offsets", lambda *_: None)
    tables, optimizer = beside(on)
    before, ids = state_of_t(tables), torch.tensor([7, 7, 8, 8, *others])
    with pytest.raises((IndexError, ValueError), match=message):  # noqa: PT012
        step(tables, optimizer, JaggedBatch(ids, torch.tensor(offsets), num_features=2).to(on))
        tables.check_ids()
    assert_same(state_of_t(tables), before)
    step(tables, optimizer, JaggedBatch.from_lists([[[7, 7, 2]], [[2]]]).to(on))
    assert values(tables, [1, 2, 7, 8]) == [None, -4, -2, None]


def test_a_bad_id_is_found_anywhere_in_a_large_call(gpu):
    specs = [TableSpec(name, num_embeddings=9, embedding_dim=1, raw_ids=name == "t") for name in "atb"]
    tables = EmbeddingBagCollection(specs, device=gpu)
    for position in (0, 123_456, 499_999, 1_000_000, 1_499_999):
        ids = torch.zeros(1_500_000, dtype=torch.int32, device=gpu)
        ids[position] = 9
        with pytest.raises(IndexError, match="id 9"):  # noqa: PT012
            tables(JaggedBatch.from_lengths(ids, torch.full((3, 50_000), 10, device=gpu)))
            tables.check_ids()
    assert tables.counters("t")["admissions"] == 0


def test_a_call_that_overflows_a_cache_on_the_cpu_evicts_no_id():
    tables, optimizer = beside("cpu", cache_rows=2)
    before = state_of_t(tables)
    with pytest.raises(RuntimeError, match="its cache has room for 2"):
        step(tables, optimizer, JaggedBatch.from_lists([[[7, 7, 8, 8]], [[0, 1, 2]]]))
    assert_same(state_of_t(tables), before)


def test_a_row_that_a_pending_step_uses_is_not_given_up(on):
    tables, optimizer = raw(on, 2, admit_after=2)
    tables(bag([1, 1], on)).sum().backward()
    tables(bag([2, 2], on)).sum().backward()
    with pytest.raises(RuntimeError, match=r"table 't'.* need 3 rows, but it has room for 2.*num_embeddings"):  # noqa: PT012
        tables(bag([3, 3], on))
        tables.check_ids()
    optimizer.step()
    step(tables, optimizer, bag([3], on))
    assert values(tables, [1, 2, 3]) == [-2, -2, None]


@pytest.mark.parametrize("how", ["load", "reset"])
def test_an_earlier_calls_gradient_never_reaches_the_next_owner_of_its_row(how):
    (tables, optimizer), (other, _) = raw("cpu", 1), raw("cpu", 1)
    other(bag([8], "cpu"))
    change = tables.reset_parameters if how == "reset" else lambda: tables.load_state_dict(other.state_dict())
    tables(bag([7], "cpu")).sum().backward()
    with pytest.raises(RuntimeError, match="while a gradient awaits its step"):
        change()
    optimizer.step()
    assert values(tables, [7, 8]) == [-1, None]

    output = tables(bag([7], "cpu"))
    change()
    with pytest.raises(RuntimeError, match="between a call and its backward"):
        output.sum().backward()
    step(tables, optimizer, bag([8], "cpu"), 3)
    assert values(tables, [7, 8]) == [None, -3]


def test_padding_is_a_raw_id_that_takes_no_room(on):
    tables, optimizer = raw(on, 1, init=lambda block, spec: block.fill_(4), padding_idx=-1, mode="mean")
    assert step(tables, optimizer, bag([-1, 0, -1], on)) == [[4]]
    assert values(tables, [0, -1]) == [3, None]
    assert tables.vectors("t", [-1, 5])[0].tolist() == [[0], [4]]


def test_a_state_loads_into_any_room_that_holds_its_ids(device):
    tables, optimizer = raw(device, 5, 2, optim.SparseAdagrad, admit_after=2)
    step(tables, optimizer, bag([10, 11, 12, 13] * 2 + [14], device))
    with torch.no_grad():
        tables.table("t")[1:5] = torch.tensor(ROWS)
    for room in (4, 8):
        other, its = raw(device, room, 2, optim.SparseAdagrad, admit_after=2)
        other.load_state_dict(tables.state_dict())
        its.load_state_dict(optimizer.state_dict())
        assert step(other, its, bag([10, 13, 14], device)) == [[9, 90]]
        assert values(other, [10, 14]) == pytest.approx([1 - 5**-0.5, -1])
    small, _ = raw(device, 3, 2)
    with pytest.raises(ValueError, match="room for 3 ids, but the state holds 4"):
        small.load_state_dict(tables.state_dict())
    with pytest.raises(ValueError, match="without their ids"):
        small.load_state_dict({"t": torch.ones(4, 2)}, strict=False)
    assert not small.table("t").any()


def test_a_quantized_table_keeps_the_ids(on):
    tables, optimizer = raw(on, 5, 2, admit_after=2)
    step(tables, optimizer, bag([-7, -7, 2**50, 2**50, 2**50, 3], on))
    packed = QuantizedEmbeddingBagCollection.from_float(tables)
    loaded = QuantizedEmbeddingBagCollection(tables.specs, device="meta")
    loaded.load_state_dict(packed.state_dict(), assign=True)
    assert loaded(bag([-7, 2**50, 99], on)).tolist() == [[-6, -6]]
    assert values(loaded, [2**50, 3]) == [-3, None]


def test_raw_ids_work_beside_plain_and_unpooled_ones_and_under_compile(device):
    specs = [
        TableSpec("plain", num_embeddings=3, embedding_dim=1),
        TableSpec(
            "t",
            num_embeddings=4,
            embedding_dim=1,
            features=("a", "b"),
            unpooled=("b",),
            raw_ids=True,
            cache_rows=3,
        ),
    ]
    tables = EmbeddingBagCollection(specs, device=device, init=lambda block, spec: block.fill_(1))
    optimizer, compiled = optim.SparseSGD(tables.parameters(), lr=1), torch.compile(tables, backend="eager")
    for expected in ([1, 1], [-1, 0]):
        pooled, unpooled = compiled(JaggedBatch.from_lists([[[2]], [[-5]], [[-5, 2**40]]]).to(device))
        assert unpooled["b"].values.flatten().tolist() == expected
        (pooled.sum() + unpooled["b"].values.sum()).backward()
        optimizer.step()
    with pytest.raises(IndexError, match=f"table 'plain': id {2**32} "):  # noqa: PT012
        tables(JaggedBatch.from_lists([[[2**32]], [[]], [[]]]).to(device))
        tables.check_ids()


def test_averaging_rows_that_change_hands_is_refused():
    model = torch.nn.Sequential(raw("cpu", 2)[0])
    with pytest.raises(ValueError, match="AveragedModel cannot follow a table with raw ids"):
        torch.optim.swa_utils.AveragedModel(model)
    torch.optim.swa_utils.AveragedModel(model.requires_grad_(False))


def test_admission_needs_raw_ids():
    with pytest.raises(ValueError, match="table 't': admit_after needs raw_ids=True"):
        TableSpec("t", num_embeddings=1, embedding_dim=1, admit_after=2)


def raw_id(number):
    return (number * 0x9E3779B97F4A7C15 % 2**64) - 2**63


def age_class(age):
    return age if age < 8 else 4 * int(math.log2(age)) - 8 + (age >> int(math.log2(age)) - 2)


class Dictionary:
    """A plain table in which id number `n` has row `n + 1`, while `used` holds it, and else row 0."""

    def __init__(self, spec, first_values, cold, make_optimizer):
        padding = None if spec.padding_idx is None else 2
        plain = replace(spec, num_embeddings=31, raw_ids=False, admit_after=1, padding_idx=padding)
        self.spec, self.first_values, self.tables = spec, first_values, EmbeddingBagCollection([plain])
        self.optimizer = make_optimizer(self.tables)
        self.tables.table("t").data[0] = cold
        self.used, self.counts, self.clock, self.pending = {}, Counter(), 0, set()

    def admit(self, numbers, kept):
        """Of equally old ids any may go, so it is told which were `kept`, and checks that."""
        self.clock += 1
        numbers = [number for number in numbers if raw_id(number) != self.spec.padding_idx]
        self.counts.update(number for number in numbers if number not in self.used)
        new = {number for number, count in self.counts.items() if count >= self.spec.admit_after}
        self.pending |= new | (self.used.keys() & set(numbers))
        self.used |= dict.fromkeys(self.pending, self.clock)
        ages = {number: age_class(self.clock - last) for number, last in self.used.items()}
        evicted = {number for number in ages if raw_id(number) not in kept}
        assert len(evicted) == max(len(ages) - self.spec.num_embeddings, 0)
        assert all(ages[gone] >= max(ages[other], 1) for gone in evicted for other in ages.keys() - evicted)
        self.used = {number: last for number, last in self.used.items() if number not in evicted}
        weight, initial = self.tables.table("t"), self.optimizer.defaults.get("initial_accumulator_value", 0)
        for number in new:
            del self.counts[number]
            weight.data[number + 1] = self.first_values[number]
            for moment in self.optimizer.state[weight].values():
                if moment.dim():
                    moment[number + 1] = initial

    def __call__(self, batch):
        has_row = [
            number in self.used or raw_id(number) == self.spec.padding_idx for number in batch.values.tolist()
        ]
        return self.tables(
            replace(batch, values=(batch.values + 1) * torch.tensor(has_row, dtype=torch.bool))
        )


@pytest.mark.parametrize("seed", range(8))
def test_any_sequence_of_calls_gives_what_a_dictionary_gives(on, seed):
    interpreted = on == "cpu" and backend_name(on) == "triton"
    if backend_name(on) == "triton" and seed not in ((1,) if interpreted else (1, 2, 3)):
        pytest.skip("slow to interpret, or to compile")
    draw, ids = random.Random(seed), torch.tensor(list(map(raw_id, range(30))))
    spec = TableSpec(
        "t",
        num_embeddings=9 if interpreted else 16,
        embedding_dim=draw.choice((3, 8)),
        features=("a", "b"),
        mode=("sum", "mean", "max")[seed % 3],
        padding_idx=draw.choice((None, raw_id(1))),
        scale_grad_by_freq=draw.random() < 0.5,
        raw_ids=True,
        admit_after=1 + seed % 3,
    )

    def build(table, device, seed):
        torch.manual_seed(seed)
        tables = EmbeddingBagCollection([table], device=device, init=lambda block, spec: block.normal_())
        return tables, OPTIMIZERS[draw_rule](tables)

    # First values depend on neither the room, the device nor the order of arrival.
    draw_rule = seed % 4
    roomy, _ = build(replace(spec, num_embeddings=99, admit_after=1, features=("t",)), "cpu", 0)
    roomy(bag(ids.flip(0).tolist(), "cpu"))
    first_values, cold = roomy.vectors("t", ids)[0], roomy.vectors("t", [5])[0][0]
    assert len(first_values.unique(dim=0)) > 25
    (tables, optimizer), reference = (
        build(spec, on, 0),
        Dictionary(spec, first_values, cold, OPTIMIZERS[draw_rule]),
    )
    actions = ["step", "step", "reload", "evaluate", "step", "step"]
    for action in actions if interpreted else draw.choices(actions, k=30):
        if action == "reload":
            states = tables.state_dict(), optimizer.state_dict()
            tables, optimizer = build(spec, on, 1)
            tables.load_state_dict(states[0])
            optimizer.load_state_dict(states[1])
            continue
        for _ in range(1 if interpreted else draw.randint(1, 2)):
            batch = small_batch(draw, [replace(spec, num_embeddings=30)], "cpu", weighted=draw.random() < 0.5)
            output = tables.train(action == "step")(replace(batch, values=ids[batch.values]).to(on))
            if action == "step":
                reference.admit(batch.values.tolist(), set(tables.known_ids("t").tolist()))
            torch.testing.assert_close(output.cpu(), expected := reference(batch), rtol=1e-3, atol=1e-4)
            if action == "step":
                (output.sin().sum().cpu() + expected.sin().sum()).backward()
            del output
        for layer, its in ((tables, optimizer), (reference.tables, reference.optimizer)):
            optim.clip_grad_norm_(layer.parameters(), 1.0)
            its.step()
        reference.pending.clear()
    vectors, found = tables.vectors("t", ids)
    assert found.tolist() == [number in reference.used for number in range(30)]
    torch.testing.assert_close(
        vectors[found].cpu(), reference.tables.table("t")[1:][found.cpu()], rtol=1e-3, atol=1e-4
    )
    assert interpreted or tables.counters("t")["evictions"] > 0


@pytest.mark.parametrize(
    "options",
    [{"raw_ids": True, "admit_after": 2}, {"cache_rows": 700}, {"raw_ids": True, "cache_rows": 700}],
)
def test_a_captured_step_has_no_sync_and_gives_what_eager_ones_give(gpu, options):
    spec = TableSpec("t", num_embeddings=1000 if "raw_ids" in options else 5000, embedding_dim=16, **options)
    batches = [
        JaggedBatch.from_lengths(torch.randint(5000, (600,)), torch.full((1, 200), 3)).to(gpu)
        for _ in range(30)
    ]
    results = []
    for captured in (False, True):
        torch.manual_seed(0)
        tables = EmbeddingBagCollection([spec], device=gpu)
        optimizer, buffer = optim.SparseAdam(tables.parameters()), batches[0].with_capacity(650)

        def run(tables=tables, optimizer=optimizer, buffer=buffer):
            tables(buffer).sin().sum().backward()
            optimizer.step()

        run()
        if captured:
            with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
                run()
        for at, batch in enumerate(batches):
            if at == 10:
                saved = copy.deepcopy(tables.state_dict())
            elif at == 20:
                tables.load_state_dict(saved)
            torch.cuda.set_sync_debug_mode("error" if at else "default")
            try:
                tables.prefetch(buffer.copy_(batch))
                graph.replay() if captured else run()
            finally:
                torch.cuda.set_sync_debug_mode("default")
        results.append([tables.state_dict(), optimizer.state_dict()["state"]])
    assert_same(*results)
