"""Saving and loading sharded tables and their optimizers."""

import pytest
import safetensors.torch
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

from recsys import JaggedBatch, TableSpec, optim
from recsys.distributed import data_parallel
from recsys.layers import EmbeddingBagCollection, ShardedEmbeddingBag, ShardedEmbeddingBagCollection
from tests.layers.id_mapping import assert_same

PLAN = {name: name for name in ("row", "column", "table", "replicated")}
PLAN |= {"second": "table", "tiny": "row", "narrow": "column", "raw": "row", "host": "row"}
OPTIONS = {
    "tiny": {"num_embeddings": 1},
    "narrow": {"embedding_dim": 1},
    "raw": {"raw_ids": True},
    "host": {"cache_rows": 7},
}
SPECS = [
    TableSpec(name, **{"num_embeddings": 7, "embedding_dim": 4} | OPTIONS.get(name, {})) for name in PLAN
]


def build(rule, plan, seed, device):
    torch.manual_seed(seed)
    if plan is None:
        tables = EmbeddingBagCollection(SPECS, device=device)
    else:
        tables = ShardedEmbeddingBagCollection(SPECS, plan=plan, device=device)
    return nn.Sequential(tables), getattr(optim, rule)(tables.parameters(), lr=0.1)


def train(model, optimizer, device):
    """All ranks have the same batch, so their number changes no gradient."""
    ids = [[[0, 6 % spec.num_embeddings], [3 % spec.num_embeddings]] for spec in SPECS]
    output = model(JaggedBatch.from_lists(ids).to(device))
    output.sin().sum().backward()
    optimizer.step()
    return output.detach()


def save_or_resume(rule, plan, folder, device, how):
    expected = build(rule, None, 0, device)
    train(*expected, device)
    model, optimizer = build(rule, plan, int(how == "resume"), device)
    if how != "resume":
        train(model, optimizer, device)
    state = dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))
    if how == "save":
        dcp.save(state, checkpoint_id=folder)
    elif how == "save later":
        dcp.async_save(state, checkpoint_id=folder).result()
    elif how == "save later by a writer":
        dcp.async_save(state, storage_writer=dcp.FileSystemWriter(folder)).result()
    else:
        dcp.load(state, checkpoint_id=folder)
        set_state_dict(model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"])
    for _ in range(2):
        torch.testing.assert_close(train(model, optimizer, device), train(*expected, device))


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize(
    ("rule", "how"),
    [("SparseAdam", "save"), ("RowWiseAdagrad", "save later"), ("SparseSGD", "save later by a writer")],
)
def test_a_distributed_checkpoint_resumes_under_other_plans_and_ranks(worlds, tmp_path, device, rule, how):
    worlds(2).run(save_or_resume, rule, PLAN, tmp_path, device, how)
    worlds(2).run(save_or_resume, rule, "table", tmp_path, device, "resume")
    worlds(3).run(save_or_resume, rule, "column", tmp_path, device, "resume")
    save_or_resume(rule, None, tmp_path, device, "resume")


def refuse_other_cuts(folder):
    with pytest.raises(dcp.CheckpointException, match="Size mismatch"):
        save_or_resume("SparseAdam", "row", folder, "cpu", "resume")


def test_interleaved_rows_resume_under_the_same_plan_only(worlds, tmp_path):
    for how in ("save", "resume"):
        worlds(3).run(save_or_resume, "SparseAdam", "interleaved", tmp_path, "cpu", how)
    worlds(3).run(refuse_other_cuts, tmp_path)


def resume_in_place(folder):
    """With the plain `state_dict`s, into an optimizer that has taken no step, and under DDP."""
    pairs = []
    for seed in range(2):
        torch.manual_seed(seed)
        bag = ShardedEmbeddingBag(6, 2)
        pairs.append((data_parallel(nn.Sequential(bag, nn.PReLU())), optim.SparseAdagrad(bag.parameters())))
    (model, optimizer), (other, its) = pairs
    model(torch.arange(6)[None]).sum().backward()
    optimizer.step()
    dcp.save({"model": model, "optimizer": optimizer}, checkpoint_id=folder)
    dcp.load({"model": other, "optimizer": its}, checkpoint_id=folder)
    assert_same(other.module[0].weight, model.module[0].weight)
    assert_same(*(list(each.state.values()) for each in (its, optimizer)))
    weights, moments = get_state_dict(model, optimizer)
    set_state_dict(other, its, model_state_dict=weights, optim_state_dict=moments)


def test_a_distributed_checkpoint_takes_the_model_and_optimizer_themselves(worlds, tmp_path):
    worlds(2).run(resume_in_place, tmp_path)


FORMATS = {
    "torch": (torch.save, torch.load),
    "copies": (
        lambda state, path: torch.save({k: v.cpu().clone() for k, v in state.items()}, path),
        torch.load,
    ),
    "safetensors": (safetensors.torch.save_file, safetensors.torch.load_file),
}


def load_rank_0s(folder, kind):
    (save, load), rank = FORMATS[kind], dist.get_rank()
    for sharding in ("row", "interleaved", "column"):
        saved, bag = (ShardedEmbeddingBag(4, 2, sharding=sharding) for _ in range(2))
        save(saved.state_dict(), folder / f"{sharding}{rank}")
        dist.barrier()
        before = bag.weight.clone()
        if rank or kind == "safetensors":
            with pytest.raises(
                ValueError, match=r"weight\[4 x 2\].*only the shards of the rank that made it"
            ):
                bag.load_state_dict(load(folder / f"{sharding}0"))
        assert_same(bag.weight, before)
        bag.load_state_dict(load(folder / f"{sharding}{rank}"))
        assert_same(bag.full_state_dict(), saved.full_state_dict())
    bag.load_state_dict({"weight": torch.zeros_like(bag.weight)})


@pytest.mark.parametrize("kind", FORMATS)
def test_another_ranks_shard_is_refused_and_its_own_is_loaded(worlds, tmp_path, kind):
    worlds(2).run(load_rank_0s, tmp_path, kind)


def load_other_state(folder):
    bag = ShardedEmbeddingBag(4, 2)
    with pytest.raises(ValueError, match=r"holds 2 rows from \d, 2 apart, and 2 columns from 0, but rank"):
        bag.load_state_dict(ShardedEmbeddingBag(4, 2, sharding="interleaved").state_dict())
    optimizer = optim.RowWiseAdagrad(bag.parameters())
    torch.save(state := optimizer.state_dict(), folder / str(dist.get_rank()))
    dist.barrier()
    with pytest.raises(ValueError, match=r"the state 'sum' of table .* holds 2 rows"):
        optimizer.load_state_dict(torch.load(folder / str(1 - dist.get_rank())))
    optimizer.load_state_dict({**state, "state": {0: {"sum": torch.arange(4.0)}}})
    assert optimizer.state[bag.weight]["sum"].tolist() == [[0, 1], [2, 3]][dist.get_rank()]


def test_the_state_of_another_plan_or_ranks_optimizer_is_refused(worlds, tmp_path):
    worlds(2).run(load_other_state, tmp_path)
