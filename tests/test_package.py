import re
import subprocess
import sys
from importlib import import_module
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


@pytest.mark.parametrize(
    ("module", "names"),
    [
        ("recsys", "JaggedBatch TableSpec fit load evaluate compare Run Callback ConfigError UserError"),
        (
            "recsys.layers",
            "Embedding MultiEmbedding EmbeddingBag EmbeddingBagCollection ShardedEmbeddingBag "
            "ShardedEmbeddingBagCollection QuantizedEmbeddingBag QuantizedEmbeddingBagCollection "
            "Embeddings JaggedVectors TorchRecCollection softmax_loss top_k",
        ),
        ("recsys.optim", "SparseSGD SparseAdagrad RowWiseAdagrad SparseAdam clip_grad_norm_"),
        ("recsys.distributed", "Plan data_parallel plan_sharding"),
        (
            "recsys.models",
            "DLRM DCNv2 DeepFM ClickModel load_model PLE Task Tasks NamedTower Features Inputs "
            "TargetAttention",
        ),
        ("recsys.inference", "Predictor Recommender load"),
    ],
)
def test_public_names(module, names):
    assert sorted(import_module(module).__all__) == sorted(names.split())


def test_the_tests_for_the_lowest_versions_exist():
    paths = re.findall(r"tests/[\w/.]+", (ROOT / "Makefile").read_text())
    assert paths
    assert [path for path in paths if not (ROOT / path).exists()] == []


def test_the_layers_need_neither_triton_nor_hydra_nor_datasets():
    program = (
        "import sys;"
        "sys.modules.update(triton=None, hydra=None, omegaconf=None, datasets=None, pyarrow=None);"
        "import torch; from recsys.layers import ShardedEmbeddingBag;"
        "bag = ShardedEmbeddingBag.from_pretrained(torch.ones(2, 1), mode='sum');"
        "print(bag(torch.tensor([[0, 1]])).item())"
    )
    result = subprocess.run([sys.executable, "-c", program], cwd=ROOT, capture_output=True, text=True)
    assert result.stdout == "2.0\n", result.stderr


def test_only_ops_imports_the_kernels_and_they_import_nothing_of_ours():
    """import-linter does not see `kernels/`, which has no `__init__.py`."""
    folders = [path for path in (ROOT / "recsys").iterdir() if path.name not in ("ops", "kernels")]
    above = "".join(path.read_text() for folder in folders for path in folder.rglob("*.py"))
    without_triton = {"recsys.kernels.common.arguments", "recsys.kernels.sharding.messages"}
    assert set(re.findall(r"recsys\.kernels[.\w]*", above)) == without_triton
    kernels = "".join(path.read_text() for path in (ROOT / "kernels").rglob("*.py"))
    assert not re.findall(r"^\s*(?:from|import) (?:recsys|\.\.\.)", kernels, re.MULTILINE)
