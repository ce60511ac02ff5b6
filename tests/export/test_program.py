import random
import subprocess
import sys
import zipfile
from types import SimpleNamespace

import onnxruntime
import pytest
import safetensors.torch
import torch
from torch import nn

from recsys import JaggedBatch, TableSpec
from recsys.export.onnx_model import save_onnx
from recsys.export.program import _Decoder, save_program
from recsys.inference import load
from recsys.layers import EmbeddingBagCollection, QuantizedEmbeddingBagCollection
from recsys.models import DLRM, ClickModel, DCNv2, DeepFM
from recsys.models.towers import PLE
from recsys.ops.embedding.packing import row_bytes, unpack
from tests.docs.pages import python_in
from tests.inference.shop import shop_rows
from tests.reference import draw_batch

QUICK_TO_COMPILE = {
    "aot_inductor.precompile_headers": False,
    "aot_inductor.compile_wrapper_opt_level": "O0",
    "cpp.vec_isa_ok": False,
    # Even its small loops run on threads, where a failed check of an index would abort the process.
    "cpp.dynamic_threads": True,
    "cpp.threads": 2,
    "cpp.min_chunk_size": 1,
}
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
    (lines,) = python_in("inference", containing="manifest.json")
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


class Outputs(nn.Module):
    """The pooled vectors as they are, a list's sum with a weight for each place, and the towers' logits."""

    def __init__(self, *towers):
        super().__init__()
        self.towers = nn.ModuleList(towers)

    def forward(self, dense, looked_up):
        if isinstance(looked_up, torch.Tensor):
            return looked_up
        values, offsets = looked_up.unpooled["a2"]
        running = nn.functional.pad(
            (values * torch.arange(values.shape[0]).cos()[:, None]).cumsum(0), (0, 0, 1, 0)
        )
        logits = (tower(dense, looked_up.pooled[:, :10]).reshape(dense.shape[0], -1) for tower in self.towers)
        return torch.cat([looked_up.pooled, running[offsets[1:]] - running[offsets[:-1]], *logits], 1)


def exported_forms(model, num_dense, folder):
    """Functions of a batch's four tensors: the saved program, and its ONNX."""
    tables = model.tables.state_dict(prefix="tables.")
    safetensors.torch.save_file(tables, folder / "weights.safetensors")
    traced = save_program(model.eval(), num_dense, folder / "program.pt2")
    save_onnx(traced, list(tables), folder / "weights.safetensors")
    program, session = (
        torch.export.load(folder / "program.pt2").module(),
        onnxruntime.InferenceSession(folder / "model.onnx"),
    )

    def in_onnx(*inputs):
        named = {
            declared.name: tensor.numpy()
            for declared, tensor in zip(session.get_inputs(), inputs, strict=True)
        }
        return torch.tensor(session.run(None, named)[0])

    return lambda *inputs: program(*inputs, list(tables.values())), in_onnx


def inputs_of(batch):
    count = batch.offsets[-1]
    weights = torch.ones(count) if batch.weights is None else batch.weights[:count]
    return batch.values[:count].long(), batch.lengths.long(), weights


def test_the_program_and_its_onnx_agree_with_the_model_for_every_width_mode_and_tower(tmp_path):
    specs = [
        TableSpec(
            "a", num_embeddings=9, embedding_dim=5, features=("a1", "a2"), unpooled=("a2",), padding_idx=0
        ),
        TableSpec("b", num_embeddings=4, embedding_dim=5, padding_idx=0),
        TableSpec("c", num_embeddings=6, embedding_dim=3, mode="mean", padding_idx=1),
        TableSpec("d", num_embeddings=6, embedding_dim=1, mode="max"),
    ]
    keep = {name: torch.arange(6) % 3 > 0 for name in "cd"}
    bits = {"a": 4, "b": 4, "c": 2, "d": 8}
    tables = QuantizedEmbeddingBagCollection.from_float(EmbeddingBagCollection(specs), bits, keep=keep)
    sizes = {"num_dense": 2, "num_sparse": 2, "embedding_dim": 5, "bottom_mlp": [], "top_mlp": []}
    towers = (
        DLRM(**sizes),
        DCNv2(**sizes, cross_layers=1),
        DeepFM(**sizes),
        PLE(**sizes, expert_mlp=[3], experts=2),
    )
    model = ClickModel(tables, Outputs(*towers))

    draw = random.Random(0)
    batches = [draw_batch(draw, specs, weighted=size % 2, size=size) for size in (1, 1, 2, 3, 30, 31)]
    batches += [JaggedBatch.from_lists([[first], [[]], [[]], [[]], [[]]]) for first in ([], [1])]
    for form in exported_forms(model, 2, tmp_path):
        for batch in batches:
            dense = torch.randn(batch.batch_size, 2)
            torch.testing.assert_close(
                form(dense, *inputs_of(batch)), model(dense, batch).sigmoid(), atol=1e-5, rtol=0
            )
        for bad in (-1, 9):
            with pytest.raises(Exception, match="out of"):
                form(torch.zeros(1, 2), *inputs_of(JaggedBatch.from_lists([[[bad]], [[]], [[]], [[]], [[]]])))
    content = (tmp_path / "model.onnx").read_bytes()
    assert b".py" not in content
    assert tables.table("a").numpy().tobytes() not in content


# The ids, the bags' lengths and the table's rows.
BAD_INPUTS = [
    ([0, 4], [1, 1], 4),
    ([-1, 0], [1, 1], 4),
    ([0, 1], [1, 2], 4),
    ([0, 1], [-1, 2], 4),
    ([0, 1], [1, 1], 3),
]


def test_every_exported_form_refuses_bad_ids_and_pools_weighted_and_empty_bags(tmp_path, capfd):
    tables = EmbeddingBagCollection([TableSpec("a", num_embeddings=4, embedding_dim=2)])
    tables.load_state_dict({"a": torch.tensor([[1.0, 10], [2, 20], [4, 40], [8, 80]])})
    tables = QuantizedEmbeddingBagCollection.from_float(tables)
    model = ClickModel(tables, Outputs(), SimpleNamespace(predict=lambda outputs: outputs))
    forms = exported_forms(model, 0, tmp_path)
    package = torch._inductor.aoti_compile_and_package(
        torch.export.load(tmp_path / "program.pt2"),
        package_path=str(tmp_path / "compiled.pt2"),
        inductor_configs=QUICK_TO_COMPILE,
    )
    compiled = torch._inductor.aoti_load_package(package)
    for ids, lengths, rows in BAD_INPUTS:
        inputs = torch.zeros(2, 0), torch.tensor(ids), torch.tensor([lengths]), torch.ones(len(ids))
        for form in (
            *(forms if rows == 4 else ()),
            lambda *tensors, rows=rows: compiled(*tensors, [tables.table("a")[:rows]]),
        ):
            with pytest.raises(Exception, match=r"out of|API call failed") as raised:
                form(*inputs)
            # In torch 2.11, a compiled package prints the reason and does not raise it.
            reason = f"{raised.value} {capfd.readouterr().err}"
            assert "an id is out of its table" in reason or "out of data bounds" in reason
    for form in (*forms, lambda *inputs: compiled(*inputs, [tables.table("a")])):
        for batch, expected in (
            (JaggedBatch.from_lists([[[0, 2]]], [[[0.5, 3]]]), [[12.5, 125]]),
            (JaggedBatch.from_lists([[[1], [], [0, 2], []]]), [[2.0, 20], [0, 0], [5, 50], [0, 0]]),
        ):
            torch.testing.assert_close(
                form(torch.zeros(len(expected), 0), *inputs_of(batch)), torch.tensor(expected)
            )


@pytest.mark.parametrize("bits", [8, 4, 2])
def test_scales_of_any_size_are_decoded_exactly(bits):
    rows = torch.randint(256, (20_000, row_bytes(5, bits)), dtype=torch.uint8)
    expected = unpack(rows, 5, bits)
    finite = expected.isfinite().all(1)
    assert torch.equal(_Decoder(bits)(rows, 5)[finite], expected[finite])
