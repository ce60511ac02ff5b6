import pytest
import torch
from torch import nn

from recsys.models.dropout import KeyedDropout, keyed_dropout


def mask(device, *, seed=0, step=0, first_row=0, shape=(512, 256), p=0.3):
    layer = KeyedDropout(p)
    with keyed_dropout(layer, seed=seed, step=torch.tensor(step, device=device), first_row=first_row):
        return layer(torch.ones(shape, device=device))


@pytest.mark.parametrize("p", [0.0, 0.1, 0.5, 0.9])
def test_drops_the_given_share_and_keeps_the_mean(device, p):
    output = mask(device, p=p)
    assert (output == 0).float().mean().item() == pytest.approx(p, abs=0.005)
    assert output[output != 0].unique().tolist() == pytest.approx([1 / (1 - p)])


def test_a_row_gets_its_mask_however_the_batch_is_split(device):
    parts = [
        mask(device, first_row=first, shape=(rows, 256)) for first, rows in [(0, 100), (100, 0), (100, 412)]
    ]
    assert torch.equal(torch.cat(parts), mask(device))


def test_masks_are_the_same_on_every_device_and_release(device):
    kept = mask(device, seed=3, step=5, first_row=7, shape=(2, 8), p=0.5) != 0
    assert kept.int().tolist() == [[0, 0, 1, 1, 0, 1, 1, 1], [0, 0, 0, 0, 1, 0, 1, 1]]


@pytest.mark.parametrize("change", [{"seed": 1}, {"seed": 2**32}, {"step": 1}, {"first_row": 1}])
def test_masks_of_other_keys_are_independent(device, change):
    agreement = (mask(device, p=0.5) == mask(device, p=0.5, **change)).float().mean()
    assert agreement.item() == pytest.approx(0.5, abs=0.01)


def test_layers_and_columns_are_independent(device):
    layers = nn.Sequential(KeyedDropout(0.5), KeyedDropout(0.5))
    with keyed_dropout(layers, seed=0, step=torch.tensor(0, device=device), first_row=0):
        kept = (layers(torch.ones(8192, 32, device=device)) != 0).float()
    assert kept.mean().item() == pytest.approx(0.25, abs=0.005)
    assert kept.T.corrcoef().fill_diagonal_(0).abs().max() < 0.06


def test_without_a_key_it_is_ordinary_dropout(device):
    layer, ones = KeyedDropout(0.5), torch.ones(64, 64, device=device)
    with keyed_dropout(layer, seed=0, step=torch.tensor(0, device=device), first_row=0):
        assert torch.equal(layer.eval()(ones), ones)
    assert not torch.equal(layer.train()(ones), layer(ones))


def test_masks_advance_under_graph_replay(gpu):
    layer, ones = KeyedDropout(0.3), torch.ones(512, 256, device=gpu)
    step = torch.tensor(0, device=gpu)
    expected = [mask(gpu, step=index) for index in range(3)]
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph), keyed_dropout(layer, seed=0, step=step, first_row=0):
        output = layer(ones)
        step += 1
    for wanted in expected:
        graph.replay()
        assert torch.equal(output, wanted)
