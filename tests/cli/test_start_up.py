"""How a command sets up a process of its own."""

import json
import os
import subprocess
import sys

import pytest

# Each takes from half a second to several to import.
SLOW = {"torch._dynamo", "sympy", "triton", "torchmetrics", "datasets", "mlflow", "matplotlib", "tensorboard"}
REPORT = """
import importlib, json, sys
importlib.import_module("recsys.cli." + sys.argv.pop(1)).main()
print(json.dumps(list(sys.modules)))
"""


def slow_imports(folder, *arguments):
    done = subprocess.run(
        [sys.executable, "-c", REPORT, *arguments], cwd=folder, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    assert "leaked" not in done.stderr
    return SLOW & {*json.loads(done.stdout.splitlines()[-1])}


@pytest.fixture
def folder(tmp_path):
    rows = (f"{row % 3 // 2},{row / 7},item{row % 11}\n" for row in range(300))
    (tmp_path / "rows.csv").write_text("click,price,item\n" + "".join(rows))
    return tmp_path


def test_the_commands_import_only_what_they_use(folder):
    rows = ("dataset=custom", "dataset.path=rows.csv", "dataset.label=click")
    trained = slow_imports(folder, "train", *rows, "trainer.epochs=1", "device=cpu", "output_dir=run")
    assert trained == {"matplotlib", "tensorboard"}
    for command in ("predict", "evaluate"):
        assert not slow_imports(folder, command, "run=run", "input=rows.csv", "device=cpu")
    # torch.export traces with these.
    assert slow_imports(folder, "quantize_export", "run=run") <= {"torch._dynamo", "sympy", "triton"}


@pytest.mark.skipif(sys.platform != "linux", reason="only there does torch use GNU's OpenMP")
@pytest.mark.parametrize(("chosen", "spins"), [({}, 1000), ({"OMP_WAIT_POLICY": "PASSIVE"}, 0)])
def test_threads_spin_briefly_unless_the_user_says_how_they_wait(tmp_path, chosen, spins):
    usual = {name: value for name, value in os.environ.items() if "OMP_" not in name}
    environment = usual | chosen | {"OMP_DISPLAY_ENV": "verbose"}
    command = [sys.executable, "-c", REPORT, "predict", "input=rows.csv"]
    done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert f"GOMP_SPINCOUNT = '{spins}'" in done.stderr
