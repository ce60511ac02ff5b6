"""The sharded layers' own interface. A function whose name starts with `check` runs on every rank."""

import copy
import io
from contextlib import nullcontext
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from recsys import JaggedBatch, TableSpec
from recsys.distributed import plan_sharding
from recsys.layers import (
    EmbeddingBag,
    EmbeddingBagCollection,
    ShardedEmbeddingBag,
    ShardedEmbeddingBagCollection,
)
from recsys.optim import SparseSGD
from tests.layers.sharded.equivalence import SHARDINGS
from tests.reference import SMALL_TABLE, assert_close

SPECS = [TableSpec(name, num_embeddings=10, embedding_dim=4, padding_idx=7) for name in SHARDINGS]
PLAN = dict(zip(SHARDINGS, SHARDINGS, strict=True))


def small_bag(**options):
    return ShardedEmbeddingBag.from_pretrained(torch.tensor(SMALL_TABLE), freeze=False, **options)


def batch_of(*bags):
    return JaggedBatch.from_lists({spec.name: bags for spec in SPECS})


def check_mean_is_over_the_whole_bag():
    bag = small_bag(mode="mean")
    assert bag.weight.tolist() == SMALL_TABLE[2 * dist.get_rank() :][:2]
    assert_close(bag(torch.tensor([[0, 1, 3]])), [[11 / 3, 110 / 3]])


def check_gradients_are_averaged():
    for sharding in SHARDINGS:
        bag = ShardedEmbeddingBag.from_pretrained(torch.zeros(2, 1), freeze=False, sharding=sharding)
        optimizer = SparseSGD(bag.parameters(), lr=1)
        bag(torch.tensor([[dist.get_rank()]])).mean().backward()
        optimizer.step()
        assert bag.full_weight().tolist() == [[-0.5], [-0.5]]


def check_a_tie_goes_to_the_first_position():
    bag = ShardedEmbeddingBag.from_pretrained(torch.full((4, 1), -torch.inf), freeze=False, mode="max")
    output = bag(torch.tensor([3, 0, 3]), torch.tensor([0, 0]))
    assert output.tolist() == [[0], [-torch.inf]]
    output.sum().backward()
    assert bag.weight.grad.flatten().tolist() == [[0, 0], [0, 1]][dist.get_rank()]


def check_nan_wins_a_maximum():
    bag = ShardedEmbeddingBag.from_pretrained(torch.tensor([[5.0], [torch.nan]]), mode="max")
    assert bag(torch.tensor([[0, 1]])).isnan().all()


def check_every_form_of_input():
    ids, offsets = torch.tensor([0, 3, 2, 1, 1, 3]), torch.tensor([0, 1, 1, 6])
    for sharding in SHARDINGS:
        for closed, arguments in [
            (False, (ids.view(2, 3).T.int(),)),
            (False, (ids.view(2, 3)[:, :0],)),
            (False, (ids, offsets[:-1], torch.arange(6.0))),
            (True, (ids, offsets.int())),
            (True, (ids[:0], offsets[:1])),
        ]:
            options = {"mode": "sum", "include_last_offset": closed, "padding_idx": -2}
            expected = EmbeddingBag.from_pretrained(torch.tensor(SMALL_TABLE), **options)(*arguments)
            bag = small_bag(sharding=sharding, **options)
            with torch.inference_mode():
                assert torch.equal(bag(*arguments), expected)
            bag(*arguments).sum().backward()


def check_weights_of_one_rank_get_a_gradient_from_a_frozen_table():
    weights = torch.ones(1, 2, requires_grad=True) if dist.get_rank() else None
    bag = small_bag(mode="sum").requires_grad_(False)
    bag(torch.tensor([[0, 3]]), per_sample_weights=weights).sum().backward()
    assert weights is None or weights.grad.tolist() == [[11, 88]]


def check_autograd_grad_of_the_weights_leaves_the_table_alone():
    bag, weights = small_bag(mode="sum"), torch.ones(1, 2, requires_grad=True)
    optimizer = SparseSGD(bag.parameters(), lr=1)
    torch.autograd.grad(bag(torch.tensor([[0, 3]]), None, weights).sum(), weights)
    optimizer.step()
    bag(torch.tensor([[0, 3]])).sum().backward()
    bag.zero_grad()
    optimizer.step()
    assert bag.full_weight().tolist() == SMALL_TABLE


def check_max_norm():
    ids = torch.tensor([[0, 1], [1, 3]])
    plain = EmbeddingBag.from_pretrained(torch.tensor(SMALL_TABLE), max_norm=15, padding_idx=3)
    expected = plain(ids)[dist.get_rank(), None]
    for sharding in ("row", "table"):
        bag = small_bag(max_norm=15, padding_idx=3, sharding=sharding)
        assert_close(bag(ids[dist.get_rank(), None]), expected)
        assert_close(bag.full_weight(), plain.weight)
    for sharding in ("column", "replicated"):
        with pytest.raises(ValueError, match=f"max_norm needs.*{sharding}"):
            small_bag(max_norm=1, sharding=sharding)


def check_rounding_is_that_of_one_process():
    for sharding in SHARDINGS:
        torch.manual_seed(dist.get_rank())
        ones, ids = torch.ones(6, 8, dtype=torch.bfloat16), torch.arange(6)[:, None]
        bag = ShardedEmbeddingBag.from_pretrained(ones, freeze=False, sharding=sharding)
        plain = EmbeddingBag.from_pretrained(ones.clone(), freeze=False)
        for layer, seed in ((bag, None), (plain, 0)):
            optimizer = SparseSGD(layer.parameters(), lr=2**-9, seed=seed)
            layer(ids).sum().backward()
            optimizer.step()
        assert torch.equal(bag.full_weight(), plain.weight)
        assert len(plain.weight.unique()) == 2


def check_initial_values_do_not_depend_on_the_plan():
    with mock.patch.object(dist, "is_initialized", return_value=False):
        alone = ShardedEmbeddingBag(9, 5, padding_idx=4)
    assert not alone.weight[4].any()
    for sharding in SHARDINGS:
        torch.manual_seed(dist.get_rank())
        assert torch.equal(
            ShardedEmbeddingBag(9, 5, padding_idx=4, sharding=sharding).full_weight(), alone.weight
        )


def check_state_dicts_and_copies():
    plain, batch = EmbeddingBagCollection(SPECS), batch_of([1, 9], [dist.get_rank()])
    first, second = (ShardedEmbeddingBagCollection(SPECS, plan=PLAN) for _ in range(2))
    assigned = ShardedEmbeddingBagCollection(SPECS, plan=first.plan, device="meta")
    first.load_state_dict(plain.state_dict())
    second.load_state_dict(first.state_dict())
    assigned.load_state_dict(plain.state_dict(), assign=True)
    for layer in (first, second, assigned, copy.deepcopy(first), copy.deepcopy(first).double()):
        assert_close(layer(batch), plain(batch))
    assert assigned.table("row").untyped_storage().nbytes() == 5 * 4 * 4
    with pytest.raises(RuntimeError, match="size mismatch for row"):
        first.load_state_dict({**plain.state_dict(), "row": torch.zeros(3, 4)})
    with pytest.raises(TypeError, match="cannot be pickled"):
        torch.save(first, io.BytesIO())


def check_an_error_on_one_rank_is_raised_on_all():
    good, wrong_order = batch_of([1], [2]), JaggedBatch.from_lists({name: [[1]] for name in SHARDINGS[::-1]})
    falling = JaggedBatch(good.values, good.offsets.flip(0), num_features=5)
    for plan in (PLAN, "replicated"):
        tables = ShardedEmbeddingBagCollection(SPECS, plan=plan)
        expected = tables(good)
        for bad, kind, message in [
            (batch_of([10]), IndexError, r"table 'row': id 10 is outside the valid range \[0, 10\)"),
            (batch_of([-1]), IndexError, "table 'row': id -1 is outside"),
            (falling, ValueError, "table 'row': the first offset is 10, not 0"),
            (wrong_order, ValueError, "the batch has the features"),
            (good.to("meta"), ValueError, "table 'row' is on cpu, but the ids are on meta"),
            (None, TypeError, "a collection takes a JaggedBatch"),
        ]:
            with pytest.raises(kind, match=f"^rank 1: {message}"):
                tables(bad if dist.get_rank() == 1 else good)
        assert torch.equal(tables(good), expected)


def check_ranks_that_disagree_are_refused():
    with pytest.raises(ValueError, match=r"ranks \[1\] were given other tables"):
        ShardedEmbeddingBag(4 + dist.get_rank(), 2)
    with pytest.raises(ValueError, match=r"ranks \[1\] were given other tables"):
        ShardedEmbeddingBagCollection(SPECS, plan=SHARDINGS[dist.get_rank()])
    bag = small_bag()
    with (
        torch.no_grad() if dist.get_rank() else nullcontext(),
        pytest.raises(RuntimeError, match="would hang"),
    ):
        bag(torch.tensor([[0]]))


def check_torchs_clipping_sees_all_shards():
    bag = ShardedEmbeddingBag.from_pretrained(torch.zeros(2, 1), freeze=False, mode="sum")
    bag(torch.tensor([[0] * 3 + [1] * 4])).sum().backward()
    assert_close(torch.nn.utils.clip_grad_norm_(bag.parameters(), 1.0), 5)
    assert_close(bag.weight.grad, [[(0.6, 0.8)[dist.get_rank()]]])


def check_a_compiled_model():
    bag = small_bag(mode="sum")
    optimizer = SparseSGD(bag.parameters(), lr=1)
    torch.compile(lambda ids: 2 * bag(ids), backend="eager")(torch.tensor([[0]])).sum().backward()
    optimizer.step()
    assert bag.full_weight()[0].tolist() == [-1, 8]


CHECKS = [value for name, value in dict(globals()).items() if name.startswith("check_")]


@pytest.mark.parametrize("check", CHECKS)
def test_on_two_ranks(worlds, check):
    worlds(2).run(check)


def use_a_subgroup():
    group = dist.new_group([1, 2])
    if dist.get_rank() == 0:
        with pytest.raises(ValueError, match="rank 0 is not a member"):
            small_bag(process_group=group)
    else:
        bag = small_bag(process_group=group, mode="sum")
        assert bag.shard().first_row == 2 * (dist.get_rank() - 1)
        assert bag(torch.tensor([[0, 3]])).tolist() == [[9, 90]]
        assert bag.full_weight().tolist() == SMALL_TABLE


def test_a_subgroup(worlds):
    worlds(3).run(use_a_subgroup)


@pytest.mark.parametrize("sharding", SHARDINGS)
def test_with_no_group_they_are_the_plain_layers(sharding):
    tables = ShardedEmbeddingBagCollection(SPECS, plan=sharding)
    torch.manual_seed(0)
    plain, batch = EmbeddingBagCollection(SPECS), batch_of([1, 7], [])
    assert torch.equal(tables(batch), plain(batch))
    assert tables.shard("row")[:4] == (0, 10, 0, 4)
    bag = small_bag(sharding=sharding)
    optimizer = SparseSGD(bag.parameters(), lr=1)
    bag(torch.tensor([[0, 1]])).sum().backward()
    optimizer.step()
    assert bag.full_weight()[:2].tolist() == [[0.5, 9.5], [1.5, 19.5]]


@pytest.mark.parametrize(
    ("plan", "message"),
    [
        ("rows", "sharding must be one of"),
        ({"item": "row"}, r"names \['item'\], but the tables are"),
        (plan_sharding(SPECS, world_size=2), "for a world size of 2, but the layer's is 1"),
        (plan_sharding(SPECS[:1], world_size=1), "for other tables"),
    ],
    ids=range(4),
)
def test_a_wrong_plan_is_refused(plan, message):
    with pytest.raises(ValueError, match=message):
        ShardedEmbeddingBagCollection(SPECS, plan=plan)


@pytest.mark.parametrize("layer", [EmbeddingBagCollection, ShardedEmbeddingBagCollection])
def test_tables_that_cannot_fit_are_refused_before_allocation(layer):
    huge = [TableSpec("huge", num_embeddings=10**12, embedding_dim=250)]
    with pytest.raises(ValueError, match=r"need 1,000.0 TB on the device.*'huge'"):
        layer(huge)
    assert layer(huge, device="meta").table("huge").shape == (10**12, 250)
