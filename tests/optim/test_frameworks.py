import pytest
import torch

from recsys.layers import EmbeddingBag
from recsys.optim import SparseSGD
from tests.docs.pages import python_in

SHARED, *RECIPES = python_in("frameworks")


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


@pytest.mark.parametrize("algorithm", ["norm", "value"])
def test_lightnings_gradient_clip_val_clips_the_tables_or_is_refused(algorithm, tmp_path):
    lightning = pytest.importorskip("lightning")

    class Tables(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.bag = EmbeddingBag.from_pretrained(torch.zeros(2, 1), freeze=False, mode="sum")

        def configure_optimizers(self):
            return SparseSGD(self.parameters(), lr=1)

        def training_step(self, ids):
            return self.bag(ids).sum()

    model, ids = Tables(), torch.utils.data.DataLoader(torch.tensor([[0] * 3 + [1] * 4]))
    clipping = {"gradient_clip_val": 1.0, "gradient_clip_algorithm": algorithm}
    trainer = lightning.Trainer(max_steps=1, devices=1, barebones=True, default_root_dir=tmp_path, **clipping)
    if algorithm == "value":
        with pytest.raises(RuntimeError, match="clip_grad_value_ cannot clip tables"):
            trainer.fit(model, ids)
    else:
        trainer.fit(model, ids)
        assert model.bag.weight.flatten().tolist() == pytest.approx([-0.6, -0.8])
