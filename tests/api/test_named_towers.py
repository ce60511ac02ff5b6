import random

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from torch import nn

import recsys
from recsys import JaggedBatch, TableSpec
from recsys.layers import EmbeddingBagCollection
from recsys.models import ClickModel, Features, NamedTower
from tests.inference.shop import shop_rows

SPECS = (
    TableSpec("user", num_embeddings=5, embedding_dim=2),
    TableSpec("item", num_embeddings=9, embedding_dim=3, features=("history", "item")),
)
FEATURES = Features(("age", "price"), {"user": 2, "history": 3, "item": 3})


class Keeper(NamedTower):
    def score(self, inputs):
        self.inputs = inputs
        return inputs.dense["price"]


@pytest.mark.parametrize("seed", range(5))
def test_inputs_come_by_name_pooled_or_as_their_last_ids(device, seed):
    draw, size, length = random.Random(seed), seed + 1, 3
    ids = {
        name: [draw.choices(range(5), k=draw.randrange(6)) for _ in range(size)] for name in FEATURES.widths
    }
    weights = {name: [[draw.uniform(1, 2) for _ in bag] for bag in bags] for name, bags in ids.items()}
    tower = Keeper(FEATURES, sequences={"history": length})
    model = ClickModel(EmbeddingBagCollection(tower.table_specs(SPECS)), tower).to(device)
    sparse, dense = JaggedBatch.from_lists(ids, weights).to(device), torch.randn(size, 2, device=device)
    assert torch.equal(model(dense, sparse.with_capacity(100) if seed % 2 else sparse), dense[:, 1])

    def vectors(table, name, row):
        scales = torch.tensor(weights[name][row], device=device)
        return model.tables.table(table)[ids[name][row]] * scales[:, None]

    for row in range(size):
        for name in ("user", "item"):
            torch.testing.assert_close(tower.inputs.pooled[name][row], vectors(name, name, row).sum(0))
        last = vectors("item", "history", row)[-length:]
        padded = nn.functional.pad(last, (0, 0, length - len(last), 0))
        torch.testing.assert_close(tower.inputs.sequences["history"][row], padded)
        assert tower.inputs.mask("history")[row].tolist() == [False] * (length - len(last)) + [True] * len(
            last
        )


def test_a_sequence_must_be_a_feature():
    with pytest.raises(ValueError, match="got 'histroy'"):
        Keeper(FEATURES, sequences={"histroy": 3})


class Attending(NamedTower):
    def __init__(self, features, length):
        super().__init__(features, sequences={"history": length})
        self.out = nn.Linear(2 * features.widths["item"] + 1, 1)

    def score(self, inputs):
        item, history = inputs.pooled["item"], inputs.sequences["history"]
        attention = (history * item[:, None]).sum(2).sigmoid() * inputs.mask("history")
        interest = (history * attention[:, :, None]).sum(1)
        return self.out(torch.cat([item, interest, inputs.dense["price"][:, None]], dim=1))[:, 0]


def test_a_named_tower_is_trained_exported_and_served(fit, rows):
    run = fit(
        shop_rows(600, seed=1),
        test=rows,
        model={"name": Attending, "args": {"length": 2}},
        optimizer={"dense_lr": 0.05},
    )
    assert run.metrics["test"]["auc"] > 0.7
    assert run.evaluate(rows) == pytest.approx(run.metrics["test"])
    artifact = run.export(bits="auto")
    predictor = recsys.load(artifact, device="cpu")
    stored = load_file(artifact / "weights.safetensors")
    tables = [stored[name] for name in predictor.model.tables.state_dict(prefix="tables.")]
    program = torch.export.load(artifact / "program.pt2").module()
    np.testing.assert_allclose(program(*predictor.encode(rows), tables).detach(), predictor(rows), atol=1e-6)
