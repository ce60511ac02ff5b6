import re
from pathlib import Path

import pytest
import torch

SHARED, *RECIPES = re.findall(
    r"```python\n(.*?)```", (Path(__file__).parents[2] / "docs/frameworks.md").read_text(), re.DOTALL
)


def run(code):
    torch.manual_seed(0)
    exec(code, names := {})
    return names


@pytest.mark.filterwarnings("error::UserWarning:recsys")
@pytest.mark.parametrize(("package", "recipe", "parts"), [("lightning", 0, 1), ("accelerate", 1, 2)])
def test_a_recipe_trains_as_a_plain_loop_does(package, recipe, parts, tmp_path, monkeypatch):
    pytest.importorskip(package)
    monkeypatch.chdir(tmp_path)
    plain = run(SHARED)
    model, optimizers = plain["model"], plain["model"].optimizers()
    for index, batch in enumerate(plain["loader"], 1):
        (model(*batch) / parts).backward()
        if index % parts == 0:
            assert plain["clip_grad_norm_"](model.parameters(), 0.1) > 0.1
            for optimizer in optimizers:
                optimizer.step()
            model.zero_grad()
    trained = run(SHARED + RECIPES[recipe])["model"]
    torch.testing.assert_close(trained.state_dict(), model.state_dict(), check_device=False)
