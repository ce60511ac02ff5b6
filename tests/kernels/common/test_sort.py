import numpy as np
import pytest
import torch

triton = pytest.importorskip("triton")

import triton.language as tl  # noqa: E402
from triton.runtime.interpreter import TensorHandle  # noqa: E402

from recsys.kernels.common import ptx, sort  # noqa: E402


class InterpretedPtx:
    """What `ptx` does, for the interpreter, which runs no assembly."""

    SHARED_WORDS = ptx.SHARED_WORDS

    def shared_words(self):
        self.words = np.full(self.SHARED_WORDS.value, -12345, np.int32)
        return 0

    def load(self, _, index):
        return self._tensor(self.words[index.handle.data])

    def load_half(self, _, offset):
        return self._tensor(self.words.view(np.uint16)[offset.handle.data // 2])

    def join(self, low, high):
        return self._tensor(low.handle.data + (high.handle.data << 16))

    def store(self, _, index, value):
        self.words[index.handle.data] = value.handle.data

    def increment(self, _, index):
        np.add.at(self.words, index.handle.data, 1)

    def lanes_agreeing(self, digit):
        warps = digit.handle.data.reshape(-1, 32)
        return self._tensor(
            np.packbits(warps[:, :, None] == warps[:, None], bitorder="little").view(np.int32)
        )

    def take_turns(self, _, offset, peers):
        lanes = np.unpackbits(peers.handle.data.view(np.uint8), bitorder="little").reshape(-1, 32, 32)
        halves = self.words.view(np.uint16)
        held = halves[offset.handle.data // 2]
        halves[offset.handle.data // 2] = held + lanes.sum(2).ravel()
        return self._tensor(held + np.tril(lanes, -1).sum(2).ravel())

    def _tensor(self, array):
        return tl.tensor(
            TensorHandle(array.astype(np.int32), tl.int32), tl.block_type(tl.int32, [len(array)])
        )


def check(keys, largest):
    expected, before = keys.sort(stable=True), keys.clone()
    in_order, positions = sort.radix_sort(keys, largest)
    assert torch.equal(in_order, expected.values)
    assert torch.equal(positions.long(), expected.indices)
    assert torch.equal(keys, before)


def skewed_keys(count, largest, device):
    keys = (torch.rand(count, dtype=torch.float64, device=device) ** 8 * (largest + 1)).long()
    return (largest - keys * 2654435761 % (largest + 1)).int()


@pytest.mark.parametrize(
    ("count", "largest"), [(1, 0), (2048, 511), (2049, 512), (5000, 2**31 - 1), (70_001, 2**18 - 1)]
)
def test_it_equals_a_stable_sort(device, count, largest, monkeypatch):
    if device == "cpu":
        monkeypatch.setenv("TRITON_INTERPRET", "1")
        monkeypatch.setattr(sort, "ptx", InterpretedPtx())
    check(skewed_keys(count, largest, device), largest)


@pytest.mark.parametrize("count", [2**18, 2**18 + 1, 400_000, 2**20 + 77, 1_750_000, sort.MOST_KEYS])
@pytest.mark.parametrize("largest", [0, 1000, 2**27 - 1, 2**31 - 1])
def test_millions_of_keys(gpu, count, largest):
    check(skewed_keys(count, largest, gpu), largest)
    check(torch.randint(largest + 1, (count + 1,), device=gpu).int()[1:], largest)
