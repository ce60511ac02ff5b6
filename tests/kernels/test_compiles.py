import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


@pytest.mark.parametrize("architecture", [80, 90])
def test_every_kernel_compiles(architecture):
    """The interpreter accepts code that the compiler rejects."""
    pytest.importorskip("triton")
    quick = {"CUDA_VISIBLE_DEVICES": "", "DISABLE_PTXAS_OPT": "1", "TRITON_DISABLE_LINE_INFO": "1"}
    result = subprocess.run(
        [sys.executable, Path(__file__).with_name("compile_kernels.py"), str(architecture)],
        env={**os.environ, "PYTHONPATH": os.pathsep.join([str(ROOT), *sys.path]), **quick},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr[-4000:]
    sources = "".join(path.read_text() for path in (ROOT / "kernels").rglob("*.py"))
    assert set(result.stdout.split()) == set(re.findall(r"^def (\w+_kernel)\(", sources, re.MULTILINE))
