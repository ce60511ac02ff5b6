import random
import re
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
import torch
from torch import nn

from recsys import JaggedBatch, TableSpec
from recsys.inference import load
from recsys.inference.export import save_program
from recsys.layers import EmbeddingBagCollection, QuantizedEmbeddingBagCollection
from recsys.models import ClickModel
from tests.inference.shop import shop_rows
from tests.reference import draw_batch

ROOT = Path(__file__).parents[2]
SERVER = """
import sys, torch
sys.modules["recsys"] = None  # Importing it is now an error.
results = []
for dense, ids, lengths, weights in torch.load("inputs.pt"):
    exec(sys.argv[1])
    results.append(probabilities)
torch.save(results, "results.pt")
"""


def test_the_documented_lines_run_without_recsys(artifact, tmp_path):
    section = (ROOT / "docs" / "inference.md").read_text().partition("### Serving without recsys")[2]
    lines = re.search(r"```python\n(.*?)```", section, re.DOTALL)[1]
    predictor, rows = load(artifact), shop_rows(1000, seed=4)
    batches = [rows.slice(rows["tags"].to_pylist().index([]), 1), rows]
    inputs = [predictor.encode(batch) for batch in batches]
    assert all((lengths == 0).any() for _, _, lengths, _ in inputs)
    torch.save(inputs, tmp_path / "inputs.pt")
    (tmp_path / "artifact").symlink_to(artifact)
    subprocess.run([sys.executable, "-c", SERVER, lines], cwd=tmp_path, check=True)
    for batch, result in zip(batches, torch.load(tmp_path / "results.pt"), strict=True):
        torch.testing.assert_close(result, torch.tensor(predictor(batch)))


def test_the_program_holds_no_table_and_no_path(artifact):
    with zipfile.ZipFile(artifact / "program.pt2") as archive:
        content = b"".join(map(archive.read, archive.namelist()))
    assert b".py" not in content
    assert load(artifact, device="cpu").model.tables.table("user").numpy().tobytes() not in content


class EveryColumn(nn.Module):
    def forward(self, dense, pooled):
        return pooled


def test_the_program_pools_as_the_layers_do(tmp_path):
    specs = [
        TableSpec("a", num_embeddings=9, embedding_dim=5, features=("a1", "a2"), padding_idx=0),
        TableSpec("b", num_embeddings=4, embedding_dim=5, padding_idx=0),
        TableSpec("c", num_embeddings=6, embedding_dim=3, mode="mean", padding_idx=1),
        TableSpec("d", num_embeddings=6, embedding_dim=1, mode="max"),
    ]
    keep = {name: torch.arange(6) % 3 > 0 for name in "cd"}
    bits = {"a": 4, "b": 4, "c": 2, "d": 8}
    tables = QuantizedEmbeddingBagCollection.from_float(EmbeddingBagCollection(specs), bits, keep=keep)
    save_program(ClickModel(tables, EveryColumn()), 0, tmp_path / "program.pt2")
    program = torch.export.load(tmp_path / "program.pt2").module()

    def run(batch):
        count = batch.offsets[-1]
        weights = torch.ones(count) if batch.weights is None else batch.weights[:count]
        inputs = (batch.values[:count].long(), batch.lengths.long(), weights)
        return program(torch.zeros(batch.batch_size, 0), *inputs, list(tables.state_dict().values()))

    draw = random.Random(0)
    batches = [draw_batch(draw, specs, weighted=size % 2, size=size) for size in (1, 1, 2, 3, 30, 31)]
    batches += [JaggedBatch.from_lists([[first], [[]], [[]], [[]], [[]]]) for first in ([], [1])]
    for batch in batches:
        torch.testing.assert_close(run(batch), tables(batch).sigmoid())
    for bad in (-1, 9):
        with pytest.raises((IndexError, RuntimeError), match="out of"):
            run(JaggedBatch.from_lists([[[bad]], [[]], [[]], [[]], [[]]]))
