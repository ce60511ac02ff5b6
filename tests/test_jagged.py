from types import SimpleNamespace

import pytest
import torch

from recsys import JaggedBatch

VALUES, LENGTHS = torch.tensor([5, 6, 7]), torch.tensor([[2, 0], [0, 1]])


def test_the_constructors_agree():
    keyed = SimpleNamespace(
        keys=lambda: ["a", "b"],
        values=lambda: VALUES,
        offsets=lambda: torch.tensor([0, 2, 2, 2, 3]),
        weights_or_none=lambda: torch.tensor([1, 1, 0.5]),
        variable_stride_per_key=lambda: False,
    )
    for batch in (
        JaggedBatch.from_lengths(VALUES, LENGTHS, torch.tensor([1, 1, 0.5]), keys=["a", "b"]),
        JaggedBatch.from_lists({"a": [[5, 6], []], "b": [[], [7]]}, {"b": [[], [0.5]]}),
        JaggedBatch.from_keyed_jagged_tensor(keyed),
    ):
        assert (batch.keys, batch.batch_size) == (("a", "b"), 2)
        assert batch.values.tolist() == [5, 6, 7]
        assert batch.weights.tolist() == [1, 1, 0.5]
        assert torch.equal(batch.lengths, LENGTHS)


def test_a_real_keyed_jagged_tensor():
    torchrec = pytest.importorskip("torchrec")
    keyed = torchrec.KeyedJaggedTensor(keys=["a", "b"], values=VALUES, lengths=LENGTHS.flatten())
    batch = JaggedBatch.from_keyed_jagged_tensor(keyed)
    assert (batch.keys, batch.weights) == (("a", "b"), None)
    assert torch.equal(batch.lengths, LENGTHS)


def test_a_buffer_keeps_its_shapes():
    buffer = JaggedBatch.from_lengths(VALUES, LENGTHS).with_capacity(4)
    buffer.copy_(JaggedBatch.from_lists([[[], []], [[9], []]]))
    assert (len(buffer.values), buffer.values[0], buffer.offsets.tolist()) == (4, 9, [0, 0, 0, 1, 1])
    with pytest.raises(ValueError, match="cannot copy 5 ids into a batch of 4"):
        buffer.copy_(JaggedBatch.from_lists([[[1] * 5, []], [[], []]]))
    with pytest.raises(ValueError, match="'batch_size': 1"):
        buffer.copy_(JaggedBatch.from_lists([[[1]], [[2]]]))


@pytest.mark.parametrize(
    ("build", "error", "message"),
    [
        (lambda: JaggedBatch.from_lengths(VALUES.float(), LENGTHS), TypeError, "values must be an int32"),
        (lambda: JaggedBatch.from_lengths(VALUES, LENGTHS[0]), ValueError, "lengths must be 2-D"),
        (lambda: JaggedBatch.from_lengths(VALUES, LENGTHS, torch.ones(2)), ValueError, "one entry per id"),
        (lambda: JaggedBatch.from_lengths(VALUES, LENGTHS, keys=["a"]), ValueError, "1 keys for 2 features"),
        (lambda: JaggedBatch.from_lengths(VALUES.to("meta"), LENGTHS), ValueError, "offsets are on cpu"),
        (
            lambda: JaggedBatch(VALUES, torch.arange(4), num_features=2),
            ValueError,
            "4 entries for 2 features",
        ),
        (lambda: JaggedBatch.from_lists([[[1]], [[1], [2]]]), ValueError, "equally many examples"),
        (lambda: JaggedBatch.from_lists([[[1.5]]]), TypeError, "got torch.float32"),
        (lambda: JaggedBatch.from_lists({"a": [[1]]}, {"a": [[1.0, 2.0]]}), ValueError, "feature 'a'"),
    ],
)
def test_bad_input_is_named(build, error, message):
    with pytest.raises(error, match=message):
        build()
