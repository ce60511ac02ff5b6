import pytest
from torch import nn

import recsys
from recsys.storage import StorageError
from tests.inference.shop import shop_rows


class Tower(nn.Module):
    def __init__(self, num_dense, num_sparse, embedding_dim):
        super().__init__()
        self.head = nn.Linear(num_sparse * embedding_dim, 1)

    def forward(self, dense, pooled):
        return self.head(pooled)[:, 0]


def test_a_tower_whose_outputs_have_changed_is_refused_until_it_is_restored(tmp_path, monkeypatch):
    rows = shop_rows(200).select(["clicked", "user", "item"])
    keys = {"trainer": {"epochs": 1}, "output_dir": tmp_path / "run", "device": "cpu", "verbose": False}
    run, forward = recsys.fit(rows, "clicked", model=Tower, **keys), Tower.forward
    for change in (lambda logits: logits + 0.1, lambda logits: logits.repeat(2)):
        monkeypatch.setattr(Tower, "forward", lambda *inputs, change=change: change(forward(*inputs)))
        for use in (recsys.load, recsys.Run.export):
            with pytest.raises(
                StorageError, match=r"Tower does not compute what it did .* restore the class"
            ):
                use(run)
    monkeypatch.undo()
    assert run.predict(rows).shape == (200,)
