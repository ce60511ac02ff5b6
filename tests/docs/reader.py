"""Following a page's examples as a reader would, but in this process and on small generated files."""

import re
import shlex
import sys
import tomllib
from contextlib import ExitStack, chdir
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from runpy import run_path
from types import ModuleType

import numpy as np
import pandas as pd
import pytest
import torch.distributed as dist

from tests.docs.pages import ROOT
from tests.serving.servers import serving

INSTALLED = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["scripts"]
ADDRESS = "127.0.0.1:8000"


def write_files(folder):
    """The files that the manual supposes. Shoes are mostly clicked, and hats mostly not."""
    draw = np.random.default_rng(0)
    for name, count in {"clicks": 3000, "monday": 1000, "tuesday": 1000}.items():
        shoes = draw.random(count) < 0.5
        rows = {
            "clicked": (shoes ^ (draw.random(count) < 0.1)).astype(int),
            "user": [f"u{user}" for user in draw.integers(60, size=count)],
            "item": np.where(shoes, "shoes", "hat"),
            "price": draw.uniform(5, 60, count).round(2),
            "age": draw.integers(18, 70, count),
            "tags": draw.choice(["sale", "new", "sale|new"], count),
        }
        pd.DataFrame(rows).to_csv(folder / f"{name}.csv", index=False)
    (folder / "today.csv").write_text("item,user,price,age,tags\nshoes,new,9.5,20,sale\nhat,u1,9.5,,\n")

    users, videos, count = np.arange(20), np.arange(50), 1500
    tabs = draw.integers(2, size=count)
    log = {
        "user_id": draw.choice(users, count),
        "video_id": draw.choice(videos, count),
        "time_ms": 1651000000000 + draw.integers(7 * 86_400_000, size=count),
        "tab": tabs,
        "is_click": tabs ^ (draw.random(count) < 0.2),
        "is_like": draw.integers(2, size=count),
        "play_time_ms": draw.integers(60_000, size=count),
    }
    later = pd.DataFrame(log).sample(400, random_state=0)
    for name, rows in {
        "log": log,
        "next_log": later[:200].assign(time_ms=later["time_ms"] + 7 * 86_400_000),
        "latest_log": later[200:].assign(time_ms=later["time_ms"] + 14 * 86_400_000),
        "users": {"user_id": users, "country": users % 3, "register_days": users * 30},
        "videos": {"video_id": videos, "author_id": videos % 7, "tag": videos % 4},
    }.items():
        pd.DataFrame(rows).to_csv(folder / f"{name}.csv", index=False)


class Reader(ExitStack):
    """A page's Python blocks share `names`. `answers` has what each `curl` got."""

    def __init__(self, folder):
        super().__init__()
        self.answers, self._client = [], None
        self.enter_context(chdir(folder))
        self._patch = patch = self.enter_context(pytest.MonkeyPatch.context())
        notebook = ModuleType("notebook")
        self.names = vars(notebook)
        patch.setitem(sys.modules, "notebook", notebook)
        patch.setattr("recsys.serving.server.serve", self._serve)
        # What torchrun would arrange, for a world of one.
        patch.setenv("LOCAL_RANK", "0")
        patch.setenv("GLOO_SOCKET_IFNAME", "lo")
        patch.setenv("NCCL_SOCKET_IFNAME", "lo")
        alone = partial(dist.init_process_group, store=dist.HashStore(), rank=0, world_size=1)
        patch.setattr(dist, "init_process_group", alone)
        self.callback(lambda: dist.is_initialized() and dist.destroy_process_group())

    def follow(self, block):
        """A block that needs something is only parsed."""
        if block.language == "python":
            self._python(block)
        elif block.language == "sh":
            for line in block.code.replace("\\\n", "").splitlines():
                words = shlex.split(line, comments=True)
                if words and not block.needs:
                    self._command(*words)

    def _python(self, block):
        source = block.code
        if self._client:
            source = source.replace(ADDRESS, f"127.0.0.1:{self._client.port}")
        code = compile(source, "<example>", "exec")
        if module := re.match(r"# (\w+)\.py\n", source):
            Path(f"{module[1]}.py").write_text(source)
            self.callback(sys.modules.pop, module[1], None)
        if "import tritonclient" in source:
            pytest.importorskip("tritonclient.http")
        if not block.needs:
            exec(code, self.names)

    def _command(self, *words):
        match words:
            case ["PYTHONPATH=.", *rest]:
                self._patch.syspath_prepend(Path.cwd())
                self._command(*rest)
            case [*rest, "&"]:
                self._command(*rest)
            case ["torchrun", "--nproc-per-node", _, *rest]:
                self._command("python", *rest)
            case ["pip", "install", *_]:
                pass
            case ["make", *targets]:
                assert all(f"\n{target}:" in (ROOT / "Makefile").read_text() for target in targets)
            case ["python", "-m", benchmark, *_]:  # tests/test_benchmarks.py runs these.
                assert find_spec(benchmark)
            case ["python", script, *arguments]:
                self._call(run_path(str(ROOT / script))["main"], script, arguments)
            case [program, *arguments] if program in INSTALLED:
                module, function = INSTALLED[program].split(":")
                self._call(getattr(import_module(module), function), program, arguments)
            case ["curl", url, "-d", body]:
                status, answer = self._client.call(url.removeprefix(ADDRESS), body)
                assert status == 200, answer
                self.answers.append(answer)
            case _:
                pytest.fail(f"no way to run {shlex.join(words)}; add one, or mark the block with needs=")

    def _call(self, main, program, arguments):
        if "dataset=criteo_small" in arguments:
            arguments = [*arguments, "dataset.synthetic_rows=1000", "trainer.epochs=1"]
        self._patch.setattr(sys, "argv", [program, *arguments])
        main()

    def _serve(self, folder, settings):
        self._client = self.enter_context(
            serving(folder.absolute(), state=settings.state, retriever=settings.retriever)
        )
