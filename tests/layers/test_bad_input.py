import contextlib
import gc
import pickle
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from recsys import JaggedBatch, TableSpec
from recsys.kernels.common.arguments import BAD_ID_REPORT
from recsys.layers import (
    Embedding,
    EmbeddingBag,
    EmbeddingBagCollection,
    MultiEmbedding,
    QuantizedEmbeddingBagCollection,
)
from recsys.ops.faults import fault_channel
from recsys.optim import SparseAdam


def call_and_check(layer, *arguments):
    layer(*arguments)
    layer.check_ids()


def two_tables(on):
    specs = [TableSpec(name, num_embeddings=2, embedding_dim=4) for name in ("user", "item")]
    return EmbeddingBagCollection(specs, device=on)


@pytest.mark.parametrize("layer", [Embedding, EmbeddingBag, MultiEmbedding])
@pytest.mark.parametrize("value", [4, -1, 2**32 + 1, -(2**63)])
def test_an_id_out_of_range_is_named(on, layer, value):
    table = layer(4, 2, max_norm=9.0, device=on)
    with pytest.raises(IndexError, match=rf"weight\[4 x 2\].*id {value} .*\[0, 4\)"):
        call_and_check(table, torch.tensor([[0, value]], device=on))
    call_and_check(table, torch.tensor([[0, 3]], device=on))


@pytest.mark.parametrize(
    ("num_ids", "offsets", "last", "message"),
    [
        (4, [0, 1, 3], True, "the last offset is 3"),
        (2, [0, 5], False, r"offset 5 is outside the valid range \[0, 2\]"),
        (2, [0, 2, 1], False, "fall from 2 to 1"),
        (2, [0, -1], False, "offset -1 is outside"),
        (2, [0, 2**32 + 1], False, "offset 4294967297 is outside"),
        (2, [1], False, "the first offset is 1"),
        (2, [], False, "2 ids, but offsets that describe no bag"),
        (0, [], True, "at least one entry"),
    ],
)
def test_bad_offsets_are_named(on, num_ids, offsets, last, message):
    bag = EmbeddingBag(4, 2, include_last_offset=last, out_of_range="ignore", device=on)
    with pytest.raises(ValueError, match=message) as caught:
        call_and_check(bag, torch.arange(num_ids, device=on), torch.tensor(offsets, device=on).long())
    assert isinstance(caught.value, RuntimeError)  # as in torch


def test_an_error_names_the_right_table(on):
    tables = two_tables(on)
    with pytest.raises(IndexError, match=r"'user': id 2 .*\[0, 2\)"):
        call_and_check(tables, JaggedBatch.from_lists([[[2]], [[0]]]).to(on))
    with pytest.raises(ValueError, match=r"'item': offsets fall from 2 to 1"):
        call_and_check(
            tables, JaggedBatch.from_lengths(torch.tensor([0, 1]), torch.tensor([[1, 1], [-1, 1]])).to(on)
        )


def test_a_bad_batch_changes_nothing_and_training_goes_on(on):
    tables = two_tables(on)
    optimizer, before = SparseAdam(tables.parameters()), tables.table("user").detach().clone()

    def train(item):
        tables(JaggedBatch.from_lists([[[1]], [[item]]]).to(on)).sum().backward()
        optimizer.step()
        tables.check_ids()

    with pytest.raises(IndexError, match="'item': id 7"):
        train(7)
    assert torch.equal(tables.table("user"), before)
    train(0)
    assert not torch.equal(tables.table("user"), before)
    assert optimizer.state[tables.table("user")]["step"] == 1


def test_updates_are_held_back_until_the_host_hears_of_a_bad_id(gpu):
    tables = two_tables(gpu)
    optimizer = SparseAdam(tables.parameters())
    good, bad = (JaggedBatch.from_lists([[[1]], [[item]]]).to(gpu) for item in (0, 7))

    def train(batch):
        tables(batch).sum().backward()
        optimizer.step()

    train(good)
    before = tables.table("user").detach().clone()
    torch.cuda._sleep(2_000_000_000)  # the host runs ahead of the report
    with contextlib.suppress(IndexError):
        train(bad)
        train(good)
        torch.cuda.synchronize()
        with pytest.raises(IndexError, match="id 7"):
            tables(good)
    assert torch.equal(tables.table("user"), before)


def test_a_report_outlives_its_layer(gpu):
    bag, other, ids = EmbeddingBag(41, 2, device=gpu), two_tables(gpu), torch.tensor([[77]], device=gpu)
    bag(ids)
    del bag
    gc.collect()
    with pytest.raises(IndexError, match="since been deleted met the bad id 77"):
        other.check_ids()


def report_unseen(tables):
    """A bad id that the host has not heard of. Without a GPU, its report is filed as a kernel would."""
    if tables._device.type == "cuda":
        good, bad = (JaggedBatch.from_lists([[[1]], [[item]]]).to(tables._device) for item in (0, 7))
        tables(good)
        torch.cuda._sleep(100_000_000)
        tables(bad)
    else:
        flag, mailbox, sender, _ = fault_channel(tables._tables.layout, tables._device)
        flag.fill_(1)
        mailbox.copy_(torch.tensor([BAD_ID_REPORT, sender, 1, 7, 0, 0]))


def test_a_bad_id_in_the_last_call_is_raised_when_the_tables_are_read_or_saved(device):
    tables = two_tables(device)
    optimizer = SparseAdam(tables.parameters())
    for read in (
        torch.nn.Sequential(tables).state_dict,
        optimizer.state_dict,
        lambda: tables.table("user"),
        lambda: tables.vectors("user", [0]),
        lambda: pickle.dumps(tables),
        lambda: QuantizedEmbeddingBagCollection.from_float(tables),
        tables.cpu,
    ):
        report_unseen(tables)
        with pytest.raises(IndexError, match="'item': id 7"):
            read()
        read()


def test_a_bad_id_in_the_last_call_fails_the_process(device, tmp_path):
    program = (
        "from tests.layers.test_bad_input import report_unseen, two_tables\n"
        f"unclosed = open({str(tmp_path / 'file')!r}, 'w')\n"
        "unclosed.write('kept')\n"
        f"report_unseen(tables := two_tables({device!r}))\n"
    )
    root = Path(__file__).parents[2]
    ended = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, cwd=root)
    assert "IndexError: table 'item': id 7 is outside" in ended.stderr
    assert ended.returncode == 120
    assert (tmp_path / "file").read_text() == "kept"


IDS = torch.tensor([0, 1])


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ((IDS.float(), IDS), TypeError, "input must be an int32 or int64 tensor, got torch.float32"),
        (([0, 1], IDS), TypeError, "got list"),
        ((IDS, IDS.float()), TypeError, "offsets must be an int32"),
        ((IDS,), ValueError, "needs offsets"),
        ((IDS[None], IDS), ValueError, "offsets must be None"),
        ((IDS[None, None],), ValueError, "1-D or 2-D"),
        ((IDS, IDS[None]), ValueError, "offsets must be 1-D"),
        ((IDS, IDS, torch.ones(3)), ValueError, r"shape \(3,\), but the input has shape \(2,\)"),
        ((IDS, IDS, IDS), TypeError, "per_sample_weights must be a float"),
        ((IDS, IDS.to("meta")), ValueError, "offsets are on meta"),
        ((IDS[None].to("meta"),), ValueError, "is on cpu, but the ids are on meta"),
    ],
)
def test_bad_arguments(arguments, error, message):
    with pytest.raises(error, match=rf"weight\[4 x 2\].*{message}"):
        EmbeddingBag(4, 2, mode="sum")(*arguments)


def test_bad_settings():
    with pytest.raises(ValueError, match="need mode='sum'"):
        EmbeddingBag(4, 2)(IDS, IDS, torch.ones(2))
    with pytest.raises(ValueError, match="mode must be one of"):
        EmbeddingBag(4, 2, mode="median")
    with pytest.raises(ValueError, match="out_of_range must be one of"):
        Embedding(4, 2, out_of_range="clamp")
    with pytest.raises(ValueError, match="last dimension of 3"):
        MultiEmbedding(4, 3)(IDS)
    with pytest.raises(TypeError, match="dtype must be one of"):
        EmbeddingBagCollection([TableSpec("t", num_embeddings=1, embedding_dim=1)], dtype=torch.int8)


def test_a_batch_or_table_that_does_not_fit_the_collection():
    tables, batch = two_tables("cpu"), JaggedBatch.from_lists([[[0]], [[0]]])
    with pytest.raises(ValueError, match=r"\('item', 'user'\), but the tables expect \('user', 'item'\)"):
        tables(JaggedBatch.from_lists({"item": [[0]], "user": [[0]]}))
    with pytest.raises(ValueError, match="1 features, but the tables have 2"):
        tables(JaggedBatch.from_lists([[[0]]]))
    with pytest.raises(TypeError, match="takes a JaggedBatch"):
        tables(IDS)
    tables.table("item").data = torch.zeros(1, 4)
    with pytest.raises(ValueError, match=r"'item' must be a contiguous tensor of shape \(2, 4\)"):
        tables(batch)
    tables.table("item").data = torch.zeros(2, 4).half()
    with pytest.raises(TypeError, match=r"'item' is torch\.float16"):
        tables(batch)
