import pytest
import torch

from recsys.ops.embedding import packing

PREPACK = {8: "embedding_bag_byte_prepack", 4: "embedding_bag_4bit_prepack", 2: "embedding_bag_2bit_prepack"}
each_width = pytest.mark.parametrize("bits", [8, 4, 2])


def rows_of(kind, dim, bits):
    noise = torch.randn(2000, dim)
    largest = 36 if bits == 8 else 4
    return {
        "random": noise,
        "constant": (noise[:, :1] * torch.logspace(-12, 4, 2000)[:, None]).expand(-1, dim).contiguous(),
        "zero": torch.zeros(3, dim),
        "tiny": noise * torch.logspace(-42, -3, 2000)[:, None],
        "huge": noise * torch.logspace(2, largest, 2000)[:, None],
        "narrow": 100 * noise[:, :1] + noise * torch.logspace(-6, 0, 2000)[:, None],
        "ties": torch.randint(31, (2000, dim)) / 2,
    }[kind]


def squared_errors(weight, bits, **options):
    decoded = packing.unpack(packing.pack("t", weight, bits, **options), weight.shape[1], bits)
    return (decoded.double() - weight).square().sum(1)


@each_width
@pytest.mark.parametrize("kind", ["random", "constant", "zero", "tiny", "huge", "narrow", "ties"])
def test_bytes_equal_pytorchs(device, kind, bits):
    for dim in (4, 16, 36, 256):
        weight = rows_of(kind, dim, bits)
        expected = getattr(torch.ops.quantized, PREPACK[bits])(weight)
        assert torch.equal(packing.pack("t", weight.to(device), bits).cpu(), expected)


@pytest.mark.parametrize(
    ("bits", "row", "expected"),
    [
        (8, [0, 0.5, 1.5, 255], "00 00 02 ff 00 00 80 3f 00 00 00 00"),
        (4, [0, 0.5, 1.5, 15], "00 f2 00 3c 00 00"),
        (2, [0, 1, 2, 3], "e4 00 3c 00 00"),
        (4, [0, 7, 15], "70 0f 00 3c 00 00"),
        (2, [3, 0, 1, 2, 3], "93 03 00 3c 00 00"),
    ],
)
def test_known_rows(device, bits, row, expected):
    packed = packing.pack("t", torch.tensor([row], dtype=torch.float32, device=device), bits)
    assert bytes(packed[0].tolist()).hex(" ") == expected
    assert packing.unpack(packed, len(row), bits).tolist() == [[round(value) for value in row]]


@each_width
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
def test_other_float_types_are_packed_as_their_fp32_values(bits, dtype):
    weight = torch.randn(50, 12).to(dtype)
    assert torch.equal(packing.pack("t", weight, bits), packing.pack("t", weight.float(), bits))


@pytest.mark.parametrize(
    ("bits", "values", "cause"),
    [
        (8, [float("nan")], "holds nan"),
        (2, [float("nan")], "holds nan"),
        (8, [float("inf")], "holds inf"),
        (4, [-float("inf")], "holds -inf"),
        (4, [-70000.0], "spans -70000 to 0, .*use 8 bits"),
        (2, [3e5], "spans 0 to 300000, .*use 8 bits"),
        (8, [-3e38, 3e38], "spans .* an fp32 scale"),
    ],
)
def test_a_row_that_cannot_be_stored_is_named(device, bits, values, cause):
    weight = torch.zeros(5000, 64, device=device)
    weight[4500, : len(values)] = torch.tensor(values)
    for keep in (None, torch.arange(5000, device=device) % 3 == 0):
        with pytest.raises(ValueError, match=f"table 'item': row 4500 {cause}"):
            packing.pack("item", weight, bits, keep=keep)


def test_kept_rows_are_packed_in_order(device):
    weight, keep = torch.randn(9000, 64, device=device), torch.rand(9000, device=device) < 0.3
    keep[:4200] = False
    packed, index_map = packing.pack("t", weight, 4, keep=keep), packing.index_map_of(keep)
    assert torch.equal(packed[index_map[keep]], packing.pack("t", weight, 4)[keep])
    assert len(packed) == keep.sum()
    assert index_map[~keep].eq(-1).all()


@pytest.mark.parametrize(("bits", "at_most"), [(8, 1), (4, 0.9), (2, 0.55)])
def test_the_range_search_lowers_the_error_and_never_raises_it(device, bits, at_most):
    weight = torch.randn(300, 64, device=device)
    weight[0], weight[1] = 0, 0.3
    plain, searched = squared_errors(weight, bits), squared_errors(weight, bits, search_range=True)
    assert (searched <= plain * (1 + 1e-4)).all()
    assert searched.sum() < at_most * plain.sum()
